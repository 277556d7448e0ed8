"""Removes the ops that no output, variable or effect depends on."""

from collections.abc import Container

from ipucompiler.graph import Graph, Op
from ipucompiler.ops.registry import definition


def remove_dead_code(graph: Graph, spared: Container[Op] = ()) -> None:
    needed, kept = set(graph.outputs.values()), []
    for op in reversed(graph.ops):
        if op in spared or has_effect(op) or not needed.isdisjoint(op.outputs):
            needed.update(op.inputs)
            kept.append(op)
    graph.ops = kept[::-1]


def has_effect(op: Op) -> bool:
    return definition(op).has_effect or any(has_effect(inner) for body in op.bodies for inner in body.ops)
