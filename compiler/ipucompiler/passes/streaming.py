"""Loads weights from streaming memory for each phase that reads them, and stores them after each change."""

from collections.abc import Hashable

from ipucompiler.builder import Builder
from ipucompiler.graph import Graph, Kind, Op, Tensor
from ipucompiler.options import Options
from ipucompiler.sharding.annotations import EXECUTION_PHASE, annotation
from ipucompiler.sharding.copies import is_weight, view_beneath
from ipucompiler.target import Device


def execution_phase(op: Op) -> Hashable:
    """A node that names no phase is one of its own. The backward pass and the update go through them anew."""
    number = annotation(op.origin, EXECUTION_PHASE)
    return op.origin if number is None else number, op.phase, op.ipu, op.stage


def stream_weights(graph: Graph, device: Device, options: Options) -> None:
    weights = {x for op in graph.ops for x in op.inputs if x.kind in (Kind.CONSTANT, Kind.VARIABLE)}
    if options.phased:
        # Loops keep their own constants on the chip, and scalars are not worth a transfer.
        kept = {x for op in graph.ops for body in op.bodies for inner in body.all_ops() for x in inner.inputs}
        for tensor in weights - kept:
            tensor.off_chip |= tensor.size > 1
    if not any(tensor.off_chip for tensor in weights):
        return
    builder = Builder(graph)
    loaded: dict[tuple[Tensor, Hashable], Tensor] = {}

    def on_chip(tensor: Tensor, reader: Op) -> Tensor:
        key, view = (tensor, execution_phase(reader)), view_beneath(tensor)
        if key not in loaded and tensor.off_chip:
            loaded[key] = builder.follow(reader).op("RemoteLoad", tensor)
            loaded[key].name = f"{tensor.name} (loaded)"
        # A view is taken anew too, or it would hold its weight on the chip from one phase to the next.
        elif key not in loaded and view and is_weight(tensor):
            source = on_chip(viewed[view], reader)
            if source is not viewed[view]:
                loaded[key] = builder.follow(reader).op(view.type, source, **view.attrs)
        return loaded.get(key, tensor)

    ops, graph.ops = graph.ops, []
    viewed = {op: op.inputs[0] for op in ops if op.inputs}
    for op in ops:
        if op.type == "Assign":
            variable, value = op.inputs[0], on_chip(op.inputs[1], op)
            op.inputs[1] = builder.follow(op).op("RemoteStore", value, variable) if variable.off_chip else value
        else:
            op.inputs = [on_chip(x, op) for x in op.inputs]
        graph.ops.append(op)
