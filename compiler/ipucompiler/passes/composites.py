"""Expands composite ops, such as softmax, into the primitives that the tiles run."""

from collections.abc import Callable, Sequence

from ipucompiler.builder import Builder
from ipucompiler.graph import Graph, Op, Tensor
from ipucompiler.ops.registry import definition
from ipucompiler.passes.dead_code import remove_dead_code
from ipucompiler.passes.rewriting import rewrite


def expand_composites(graph: Graph, chosen: Callable[[Op], bool] = lambda op: True) -> None:
    def expand(builder: Builder, op: Op) -> Tensor | Sequence[Tensor] | None:
        rule = definition(op).expand
        return rule(builder, op) if rule and chosen(op) else None

    given = set(graph.ops)
    rewrite(graph, expand)
    while any(definition(op).lower is None and chosen(op) for op in graph.ops):
        rewrite(graph, expand)
    # A composite's unused results, such as a norm's statistics, should cost nothing.
    remove_dead_code(graph, spared=given)
