"""Loads weights from streaming memory for each phase that reads them, and stores them after each change."""

from collections.abc import Hashable

from ipucompiler.bodies import parameters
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
    if options.phased or options.off_chip:
        _pass_constants_in(graph)
    weights = {x for op in graph.ops for x in op.inputs if x.kind in (Kind.CONSTANT, Kind.VARIABLE)}
    for tensor in weights:
        # A scalar is not worth a transfer.
        tensor.off_chip |= options.phased and options.off_chip is None and tensor.size > 1
    if not any(tensor.off_chip for tensor in weights):
        return
    builder = Builder(graph)
    loaded: dict[tuple[Tensor, Hashable], Tensor] = {}

    def on_chip(tensor: Tensor, reader: Op) -> Tensor:
        key, view = (tensor, execution_phase(reader)), view_beneath(tensor)
        if key not in loaded and tensor.off_chip and is_weight(tensor):
            loaded[key] = builder.follow(reader).op("RemoteLoad", tensor)
            loaded[key].name, loaded[key].like = f"{tensor.name} (loaded)", tensor.like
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


def _pass_constants_in(graph: Graph) -> None:
    """Make the constants of a loop or branch inputs of its op, so that they are loaded once, before it runs."""
    for op in graph.ops:
        for body in op.bodies:
            _pass_constants_in(body)
        read = [x for body in op.bodies for inner in body.ops for x in inner.inputs]
        read += [x for body in op.bodies for x in body.outputs.values()]
        constants = list(dict.fromkeys(x for x in read if x.kind is Kind.CONSTANT and x.size > 1))
        op.inputs += constants
        for body in op.bodies:
            inside = dict(zip(constants, parameters(constants), strict=True))
            body.inputs |= {str(at): x for at, x in enumerate(inside.values(), len(body.inputs))}
            body.outputs = {name: inside.get(x, x) for name, x in body.outputs.items()}
            for inner in body.ops:
                inner.inputs = [inside.get(x, x) for x in inner.inputs]
