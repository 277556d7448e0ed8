"""Lets an elementwise op overwrite an input that nothing reads afterwards, directly or through a view."""

from collections.abc import Iterable

from ipucompiler.formats import tile_bytes
from ipucompiler.graph import Graph, Kind, Op, Tensor
from ipucompiler.ops.registry import definition
from ipucompiler.passes.aliases import Storage


def in_place(graph: Graph) -> None:
    storage, (micro_batch, update) = Storage(graph), graph.sections()
    _overwrite_inputs(micro_batch, graph.outputs.values(), storage)
    _overwrite_inputs(update, (), storage)


def _overwrite_inputs(ops: list[Op], outputs: Iterable[Tensor], storage: Storage) -> None:
    last_read: dict[Tensor, int] = {}
    for position, op in enumerate(ops):
        # An Assign overwrites its variable without reading it.
        for tensor in op.inputs[1:] if op.type == "Assign" else op.inputs:
            last_read |= dict.fromkeys(storage[tensor], position)
    for tensor in outputs:
        last_read |= dict.fromkeys(storage[tensor], len(ops))
    replaces = {op.inputs[1]: op.inputs[0] for op in ops if op.type == "Assign"}

    def can_overwrite(op: Op, position: int, tensor: Tensor) -> bool:
        if tensor.shape != op.output.shape or tile_bytes(tensor.dtype) != tile_bytes(op.output.dtype):
            return False
        # A concatenation may show one element twice, and another view would see it change under it.
        [root, *others] = storage[tensor]
        if others or root.size != tensor.size or any(x is not tensor and root in storage[x] for x in op.inputs):
            return False
        scratch = root.kind in (Kind.INTERMEDIATE, Kind.STREAM)
        return last_read[root] == position and (scratch or replaces.get(op.output) is tensor)

    for position, op in enumerate(ops):
        if definition(op).is_elementwise:
            op.in_place = next((at for at, x in enumerate(op.inputs) if can_overwrite(op, position, x)), None)
