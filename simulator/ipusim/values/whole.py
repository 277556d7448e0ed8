"""The fast path: each op's kernel is applied once, to whole tensors."""

from collections.abc import Callable
from weakref import WeakValueDictionary

import numpy as np

from ipucompiler.arithmetic import Arithmetic
from ipucompiler.graph import Graph, Kind, Op, Tensor
from ipucompiler.kernels import BodyRunner, apply, is_fresh
from ipucompiler.ops.registry import definition

ReadSource = Callable[[Tensor], np.ndarray]
"""Gives the value of a constant, a variable, a stream or the seed."""


def last_reads(graph: Graph) -> dict[Op, list[Tensor]]:
    """The intermediate results that can be dropped after each op."""
    last = {tensor: op for op in graph.ops for tensor in (*op.outputs, *op.inputs) if tensor.kind is Kind.INTERMEDIATE}
    kept = {*graph.outputs.values(), *(op.output for op in graph.ops if op.type == "Assign")}
    dropped: dict[Op, list[Tensor]] = {op: [] for op in graph.ops}
    for tensor, op in last.items():
        if tensor not in kept:
            dropped[op].append(tensor)
    return dropped


class WholeMachine:
    """One replica, for one micro-batch or update."""

    def __init__(self, read_source: ReadSource, arithmetic: Arithmetic, dropped: dict[Op, list[Tensor]]) -> None:
        self.read_source = read_source
        self.arithmetic = arithmetic
        self.dropped = dropped
        self.values: dict[Tensor, np.ndarray] = {}
        self.observe: Callable[[Tensor, np.ndarray], None] | None = None
        self._owned: WeakValueDictionary[int, np.ndarray] = WeakValueDictionary()
        """By id, the memory that only one tensor and its views look at. The rest must never be overwritten."""

    def read(self, tensor: Tensor) -> np.ndarray:
        return self.values[tensor] if tensor in self.values else self.read_source(tensor)

    def execute(self, op: Op, given: list[np.ndarray] | None = None) -> None:
        """`given` holds the results of a collective, which only the runner can work out."""
        operands = [self.read(tensor) for tensor in op.inputs]
        if not (results := self._in_place(op, operands)):
            results = given or apply(op, operands, self.arithmetic, BodyRunner(self.arithmetic, self.read_source))
            self._track_owners(op, operands, results)
        for tensor, result in zip(op.outputs, results, strict=True):
            self.values[tensor] = result
            if self.observe:
                self.observe(tensor, result)
        for tensor in self.dropped.get(op, ()):
            del self.values[tensor]

    def _in_place(self, op: Op, operands: list[np.ndarray]) -> list[np.ndarray] | None:
        """Checks need to see the operands afterwards, so they rule this out."""
        if op.in_place is None or self.arithmetic.checks or not (ufunc := definition(op).ufunc):
            return None
        target, dtype = operands[op.in_place], op.output.dtype
        if dtype.kind != "f" or id(_memory(target)) not in self._owned or any(x.dtype != dtype for x in op.inputs):
            return None
        return [self.arithmetic.settle(ufunc(*operands, out=target), dtype, overwrite=True)]

    def _track_owners(self, op: Op, operands: list[np.ndarray], results: list[np.ndarray]) -> None:
        for result in results:
            if is_fresh(op, result, operands):
                self._owned[id(_memory(result))] = _memory(result)
            elif not definition(op).is_view:
                # The compiler takes this result for a copy, as it is on the chip.
                for operand in operands:
                    if np.may_share_memory(result, operand):
                        self._owned.pop(id(_memory(operand)), None)


def _memory(array: np.ndarray) -> np.ndarray:
    return array.base if isinstance(array.base, np.ndarray) else array
