"""Constant folding: an op whose inputs are all constants becomes a constant, computed when it is first read."""

from ipucompiler.folding import fold
from ipucompiler.graph import Graph, Kind, Op
from ipucompiler.passes.dead_code import has_effect

_SMALLEST_WEIGHT_ELEMENTS = 1024


def fold_constants(graph: Graph) -> None:
    kept = []
    for op in graph.ops:
        if (
            all(tensor.kind is Kind.CONSTANT for tensor in op.inputs)
            and not has_effect(op)
            and not _unpacks_weights(op)
        ):
            for tensor in op.outputs:
                fold(tensor)
        else:
            kept.append(op)
    graph.ops = kept


def _unpacks_weights(op: Op) -> bool:
    """Quantised weights stay small on the tiles, and are widened each time that they are used."""
    if op.type != "Cast" or op.output.size < _SMALLEST_WEIGHT_ELEMENTS:
        return False
    return op.inputs[0].dtype.itemsize == 1 < op.output.dtype.itemsize and op.inputs[0].dtype.kind != "b"
