"""Keeps activations in streaming memory, from the forward pass until each backward phase that reads them."""

from collections import defaultdict
from collections.abc import Hashable

from ipucompiler.builder import Builder
from ipucompiler.graph import Graph, Kind, Op, Phase, Tensor
from ipucompiler.options import Options
from ipucompiler.passes.streaming import execution_phase
from ipucompiler.sharding.copies import is_weight, view_beneath
from ipucompiler.target import Device


def offload_activations(graph: Graph, device: Device, options: Options) -> None:
    if not (graph.training and graph.training.settings.offload_activations):
        return
    if options.pipeline:
        graph.note("A pipeline's stashes stay on the chip, so offload_activations has no effect.")
        return
    builder, ops, smallest = Builder(graph), graph.ops, max(graph.training.settings.min_offloaded_elements, 2)
    stores_after: dict[Op, list[Op]] = defaultdict(list)
    stored: dict[Tensor, Tensor] = {}
    loaded: dict[tuple[Tensor, Hashable], Tensor] = {}

    def store(tensor: Tensor, maker: Op, ipu: int) -> Tensor:
        if tensor not in stored:
            builder.follow(maker).ipu = ipu
            stored[tensor] = builder.op("RemoteStore", tensor)
            stored[tensor].name, stored[tensor].off_chip = f"{tensor.name} (stored)", True
            stores_after[maker].append(graph.ops.pop())
        return stored[tensor]

    def on_chip(tensor: Tensor, reader: Op) -> Tensor:
        key, maker = (tensor, execution_phase(reader)), tensor.producer
        if key in loaded or not maker or tensor.kind is not Kind.INTERMEDIATE or is_weight(tensor):
            return loaded.get(key, tensor)
        if maker.phase is Phase.FORWARD and (view := view_beneath(tensor)):
            # Several views of one tensor share its store.
            if (source := on_chip(view.inputs[0], reader)) is not view.inputs[0]:
                loaded[key] = builder.follow(reader).op(view.type, source, **view.attrs)
        elif maker.phase is Phase.FORWARD and tensor.size >= smallest:
            source = store(tensor, maker, reader.ipu)
            loaded[key] = builder.follow(reader).op("RemoteLoad", source)
        return loaded.get(key, tensor)

    graph.ops = []
    for op in ops:
        if op.phase is Phase.BACKWARD:
            op.inputs = [on_chip(x, op) for x in op.inputs]
        graph.ops.append(op)
    graph.ops = [each for op in graph.ops for each in (op, *stores_after.get(op, ()))]
