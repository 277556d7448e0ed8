"""Puts the lowered ops in order: host streams around each micro-batch, and loops around those."""

import math

from ipucompiler.graph import Graph
from ipucompiler.options import Options
from ipucompiler.program import HostCopy, Lowered, Placed, Repeat, Step


def schedule(graph: Graph, lowered: Lowered, options: Options) -> list[list[Step]]:
    def stream_bytes(streams: list[Placed]) -> int:
        return sum(math.prod(x.shape) * x.element_bytes for x in streams) if options.host_io else 0

    inputs, outputs = ([lowered.placed[x] for x in tensors.values()] for tensors in (graph.inputs, graph.outputs))
    micro_batch: list[Step] = [HostCopy(bytes=stream_bytes(inputs), busiest_tile_bytes=0, writes=inputs)]
    update: list[Step] = []
    for steps, ops in zip((micro_batch, update), graph.sections(), strict=True):
        steps += [step for op in ops for step in lowered.steps[op]]
    micro_batch.append(HostCopy(bytes=stream_bytes(outputs), busiest_tile_bytes=0, reads=outputs))
    batch = [Repeat(count=options.micro_batches_per_update, body=micro_batch), *update]
    return [[Repeat(count=options.micro_batches // options.micro_batches_per_update, body=batch)]]
