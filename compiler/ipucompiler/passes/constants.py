"""Constant folding: an op whose inputs are all constants becomes a constant, computed when it is first read."""

from ipucompiler.folding import fold
from ipucompiler.graph import Graph, Kind
from ipucompiler.passes.dead_code import has_effect


def fold_constants(graph: Graph) -> None:
    kept = []
    for op in graph.ops:
        if all(tensor.kind is Kind.CONSTANT for tensor in op.inputs) and not has_effect(op):
            for tensor in op.outputs:
                fold(tensor)
        else:
            kept.append(op)
    graph.ops = kept
