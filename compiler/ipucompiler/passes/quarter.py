"""Gives matmuls and convolutions FP8 operands. Their results, and all else, stay in half."""

from ipucompiler.builder import Builder
from ipucompiler.folding import fold
from ipucompiler.formats import HALF, QUARTER
from ipucompiler.graph import Graph, Kind, Shape, Tensor
from ipucompiler.options import Options
from ipucompiler.passes.rewriting import beneath, graphs_within
from ipucompiler.target import Device


def use_quarter_operands(model: Graph, device: Device, options: Options) -> None:
    if not device.matrix_unit.quarter_half:
        model.note(f"{device.name} has no FP8 arithmetic: operands are rounded to FP8, and costed as half.")
    elif options.train:
        model.note("In training, the forward pass's operands are rounded to FP8, and costed as half.")
    model.note("Each FP8 tensor takes the power-of-two scale that suits it. Finding the scales is not charged.")
    is_native = bool(device.matrix_unit.quarter_half) and not options.train
    for graph in graphs_within(model):
        _convert(graph, is_native, fold_weights=not options.train)


def _convert(graph: Graph, is_native: bool, fold_weights: bool) -> None:
    builder, made = Builder(graph), dict[tuple[Tensor, Shape], Tensor]()

    def quarter(tensor: Tensor) -> Tensor:
        # Queries, keys and values each reshape the same tensor, and share one conversion.
        key = (beneath(tensor, "Reshape"), tensor.shape)
        if key not in made:
            made[key] = builder.op("ToQuarter", tensor, to=QUARTER if is_native else HALF)
            if tensor.kind is Kind.CONSTANT and fold_weights:
                fold(graph.ops.pop().output)
                made[key].name = tensor.name
        return made[key]

    ops, graph.ops = graph.ops, []
    for op in ops:
        if op.type in ("MatMul", "Conv") and all(x.dtype == HALF for x in op.inputs):
            builder.follow(op)
            op.inputs, op.attrs = [quarter(x) for x in op.inputs], op.attrs | {"to": op.output.dtype}
        graph.ops.append(op)
