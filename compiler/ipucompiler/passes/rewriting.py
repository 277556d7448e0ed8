"""Applies one rule to every op of a graph. Most passes are such a rule."""

from collections.abc import Callable, Sequence

from ipucompiler.builder import Builder
from ipucompiler.graph import Graph, Kind, Op, Tensor

Rule = Callable[[Builder, Op], Tensor | Sequence[Tensor] | None]
"""Builds what should stand in place of the op's results, or returns None to keep the op."""


def rewrite(graph: Graph, rule: Rule) -> None:
    """The ops that a rule adds are not themselves offered to it."""
    builder, anchored = Builder(graph), set(graph.outputs.values())
    replaced: dict[Tensor, Tensor] = {}
    ops, graph.ops = graph.ops, []
    for op in ops:
        op.inputs = [replaced.get(tensor, tensor) for tensor in op.inputs]
        first_new = len(graph.ops)
        results = rule(builder.follow(op), op)
        if results is None:
            graph.ops[first_new:] = [op]
            continue
        for old, new in zip(op.outputs, [results] if isinstance(results, Tensor) else results, strict=True):
            assert (old.shape, old.dtype) == (new.shape, new.dtype), f"a rule changed the type of {old.name}"
            if new.producer in graph.ops[first_new:]:
                new.name = old.name
            elif old in anchored:
                new = builder.op("Identity", new)
                new.name = old.name
            replaced[old] = new
    graph.outputs = {name: replaced.get(tensor, tensor) for name, tensor in graph.outputs.items()}


def produced_by(tensor: Tensor, *op_types: str) -> Op | None:
    """The op that computes a tensor at run time, if it is of one of these types."""
    op = tensor.producer
    return op if op and tensor.kind is Kind.INTERMEDIATE and op.type in op_types else None
