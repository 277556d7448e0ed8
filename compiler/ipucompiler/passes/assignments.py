"""Moves each Assign after every read of its variable, and copies whatever would still be looking at the old value."""

from ipucompiler.builder import Builder
from ipucompiler.graph import Graph, Op, Tensor
from ipucompiler.passes.aliases import Storage


def order_assignments(graph: Graph) -> None:
    storage, builder, sections = Storage(graph), Builder(graph), graph.sections()

    def safe(tensor: Tensor, writers: dict[Tensor, Op]) -> Tensor:
        writer = min((writers[x] for x in storage[tensor] if x in writers), key=lambda op: op.name, default=None)
        if not writer:
            return tensor
        # Expanding to the same shape is a real copy.
        copy = builder.follow(tensor.producer or writer).op("Expand", tensor, shape=tensor.shape)
        copy.declared = tensor.declared
        return copy

    graph.ops = []
    for ops in sections:
        graph.ops += [op for op in ops if op.type != "Assign"]
        writers = {op.inputs[0]: op for op in ops if op.type == "Assign"}
        for op in writers.values():
            op.inputs[1] = safe(op.inputs[1], writers)
        if ops is sections[0]:
            graph.outputs = {name: safe(tensor, writers) for name, tensor in graph.outputs.items()}
        graph.ops += writers.values()
