"""Applies one rule to every op of a graph. Most passes are such a rule."""

from collections.abc import Callable, Iterator, Sequence

from ipucompiler import folding
from ipucompiler.builder import Builder
from ipucompiler.errors import Error
from ipucompiler.graph import Graph, Kind, Op, Tensor

Rule = Callable[[Builder, Op], Tensor | Sequence[Tensor] | None]
"""Builds what should stand in place of the op's results, or returns None to keep the op."""

_SHAPE_ELEMENTS = 8
"""A stored tensor no larger than this is a setting or a shape, not a weight."""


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
        added = set(graph.ops[first_new:])
        for old, new in zip(op.outputs, [results] if isinstance(results, Tensor) else results, strict=True):
            assert (old.shape, old.dtype) == (new.shape, new.dtype), f"a rule changed the type of {old.name}"
            if new.producer in added:
                new.name = old.name
            elif old in anchored:
                new = builder.op("Identity", new)
                new.name = old.name
            if old in anchored:
                new.declared = old.declared
            replaced[old] = new
    graph.outputs = {name: replaced.get(tensor, tensor) for name, tensor in graph.outputs.items()}


def produced_by(tensor: Tensor, *op_types: str) -> Op | None:
    """The op that computes a tensor at run time, if it is of one of these types."""
    op = tensor.producer
    return op if op and tensor.kind is Kind.INTERMEDIATE and op.type in op_types else None


def beneath(tensor: Tensor, *op_types: str) -> Tensor:
    """Look back through any ops of these types, by their first inputs."""
    while op := produced_by(tensor, *op_types):
        tensor = op.inputs[0]
    return tensor


def scalar_value(tensor: Tensor) -> float | None:
    """The value of a constant with one element, if it can be had without reading a weight."""
    if tensor.size != 1 or tensor.kind is not Kind.CONSTANT:
        return None
    if any(source.size > _SHAPE_ELEMENTS or source.kind is not Kind.CONSTANT for source in folding.sources(tensor)):
        return None
    try:
        return float(folding.evaluate(tensor).item())
    except Error:
        # A model still profiles when its file of external data is absent.
        return None


def graphs_within(graph: Graph) -> Iterator[Graph]:
    """A graph, then the bodies of its loops and branches at every depth."""
    yield graph
    yield from [body for op in graph.all_ops() for body in op.bodies]
