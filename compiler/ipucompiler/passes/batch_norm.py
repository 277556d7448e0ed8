"""Folds a constant scale and shift of each channel, which is what inference batch norm is, into a convolution."""

from ipucompiler.builder import Builder
from ipucompiler.graph import Graph, Kind, Op, Tensor
from ipucompiler.passes.constants import fold_constants
from ipucompiler.passes.dead_code import remove_dead_code
from ipucompiler.passes.rewriting import produced_by, rewrite


def fold_batch_norm(graph: Graph) -> None:
    readers = graph.consumers()

    def only_feeds_next(tensor: Tensor, op_type: str) -> Op | None:
        """The op that makes `tensor` from one input and a constant, if nothing else needs its result."""
        op = produced_by(tensor, op_type)
        return op if op and len(readers[tensor]) <= 1 and op.inputs[1].kind is Kind.CONSTANT else None

    def fold(builder: Builder, shift: Op) -> Tensor | None:
        is_shift = (shift.type, shift.origin.type) == ("Add", "BatchNormalization")
        if not is_shift or shift.inputs[1].kind is not Kind.CONSTANT:
            return None
        scale = only_feeds_next(shift.inputs[0], "Mul")
        bias = scale and only_feeds_next(scale.inputs[0], "Add")
        conv = scale and only_feeds_next((bias or scale).inputs[0], "Conv")
        if not (scale and conv) or scale.inputs[1].size != conv.output.shape[1]:
            return None
        (x, weights), factor, offset = conv.inputs, scale.inputs[1], shift.inputs[1]
        builder.follow(conv)
        weights = builder.mul(weights, builder.reshape(factor, (factor.size, *[1] * (weights.rank - 1))))
        offset = builder.add(builder.mul(bias.inputs[1], factor), offset) if bias else offset
        return builder.add(builder.op("Conv", x, weights, **conv.attrs), offset)

    if any(op.origin.type == "BatchNormalization" for op in graph.ops):
        rewrite(graph, fold)
        fold_constants(graph)
        remove_dead_code(graph)
