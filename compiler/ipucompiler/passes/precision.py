"""Converts a model's floats to the type that `precision=` asks for.

Constants are converted when they are first read. The host converts inputs, outputs and variables, so their users
see no change and the tiles run no Cast for them. What half cannot hold stays in float: see `float_islands`.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from ipucompiler.arithmetic import NEAREST
from ipucompiler.builder import Builder
from ipucompiler.formats import FLOAT, HALF, is_convertible
from ipucompiler.graph import Graph, Kind, Op, Tensor
from ipucompiler.options import Options
from ipucompiler.passes.float_islands import float_islands
from ipucompiler.passes.quarter import use_quarter_operands
from ipucompiler.passes.rewriting import graphs_within
from ipucompiler.passes.type_notes import note_foreign_types
from ipucompiler.target import Device

_GUARDS = ("Add", "Sub", "Max", "Clip", "Where")
"""Ops through which an epsilon keeps a divisor or a logarithm away from zero."""
_SMALLEST_HALF = np.finfo(HALF).smallest_subnormal.astype(FLOAT)


def convert_precision(graph: Graph, device: Device, options: Options) -> None:
    if options.precision:
        _Converter(FLOAT if options.precision == "fp32" else HALF).convert_model(graph)
    if options.precision == "fp8":
        use_quarter_operands(graph, device, options)
    note_foreign_types(graph, device)


class _Converter:
    def __init__(self, target: np.dtype) -> None:
        self.target = target
        self.constants: dict[tuple[Tensor, np.dtype, bool], Tensor] = {}
        self.stored_as: dict[Tensor, np.dtype] = {}

    def convert_model(self, model: Graph) -> None:
        for tensor in (*model.inputs.values(), *model.outputs.values(), *model.variables.values()):
            tensor.declared = tensor.dtype
        for variable in model.variables.values():
            if variable.load and is_convertible(variable.dtype):
                variable.load = partial(_load_as, variable.load, self.target)
                self._retype(variable, self.target)
        for graph in graphs_within(model):
            wide = float_islands(graph) if self.target == HALF else set()
            if kept := [op for op in graph.ops if op in wide]:
                model.note(
                    f"{len(kept)} op(s) stay in float, for values that half cannot hold. The first is {kept[0].origin}."
                )
            self._convert_graph(graph, wide, is_body=graph is not model)

    def _convert_graph(self, graph: Graph, wide: set[Op | Tensor], is_body: bool) -> None:
        builder, casts = Builder(graph), dict[tuple[Tensor, np.dtype], Tensor]()

        def converted(tensor: Tensor, dtype: np.dtype, is_guard: bool = False) -> Tensor:
            if tensor.dtype == dtype or not is_convertible(tensor.dtype):
                return tensor
            if tensor.kind is Kind.CONSTANT:
                return self._constant(tensor, dtype, is_guard and tensor.size == 1 and dtype == HALF)
            if (tensor, dtype) not in casts:
                casts[tensor, dtype] = builder.cast(tensor, dtype)
            return casts[tensor, dtype]

        for tensor in graph.inputs.values():
            self._retype(tensor, FLOAT if tensor in wide and not is_body else self.target)
        ops, graph.ops = graph.ops, []
        for op in ops:
            builder.follow(op)
            dtype = FLOAT if op in wide else self.target
            if op.origin.type == "BitCast":
                op.inputs = [converted(x, self.stored_as.get(x, x.dtype)) for x in op.inputs]
            else:
                # A cast or a sum reads any type, so nothing need be converted for it.
                if not (op.type in ("Cast", "ReduceSum", "ReduceSumSquare") and op.inputs[0].kind is not Kind.CONSTANT):
                    op.inputs = [converted(x, dtype, op.type in _GUARDS) for x in op.inputs]
                self._retype_results(op, dtype)
            graph.ops.append(op)
        if is_body:
            graph.outputs = {name: converted(tensor, self.target) for name, tensor in graph.outputs.items()}

    def _retype_results(self, op: Op, dtype: np.dtype) -> None:
        for index, tensor in enumerate(op.outputs):
            is_statistic = op.type == "Normalize" and index > 0
            self._retype(tensor, FLOAT if is_statistic else dtype)
        if "to" in op.attrs:
            op.attrs = op.attrs | {"to": op.output.dtype}
        if op.type == "Cast" and op.inputs[0].dtype == op.output.dtype:
            op.type, op.attrs = "Identity", {}

    def _retype(self, tensor: Tensor, dtype: np.dtype) -> None:
        if is_convertible(tensor.dtype):
            self.stored_as.setdefault(tensor, tensor.dtype)
            tensor.dtype = dtype

    def _constant(self, tensor: Tensor, dtype: np.dtype, is_guard: bool) -> Tensor:
        """A new tensor, since other constants may be computed from the old one at its full precision."""
        key = (tensor, dtype, is_guard)
        if key not in self.constants:
            assert tensor.load
            load = partial(_load_guard, tensor.load) if is_guard else partial(_load_as, tensor.load, dtype)
            self.constants[key] = Tensor(tensor.name, tensor.shape, dtype, Kind.CONSTANT, load)
            self.constants[key].declared = tensor.dtype
        return self.constants[key]


def _load_as(load: Callable[[], np.ndarray], dtype: np.dtype) -> np.ndarray:
    return NEAREST.settle(load(), dtype)


def _load_guard(load: Callable[[], np.ndarray]) -> np.ndarray:
    """An epsilon too small for half becomes the smallest half, not zero."""
    value = load()
    return NEAREST.settle(np.sign(value) * np.maximum(np.abs(value), _SMALLEST_HALF), HALF)
