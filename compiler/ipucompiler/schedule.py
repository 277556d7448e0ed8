"""Puts the lowered ops in order: host streams around each micro-batch, and loops around those."""

import math

from ipucompiler.graph import Graph, Phase
from ipucompiler.options import Options
from ipucompiler.program import HostCopy, Lowered, Placed, Repeat, Step


def schedule(graph: Graph, lowered: Lowered, options: Options) -> list[list[Step]]:
    def stream_bytes(streams: list[Placed]) -> int:
        return sum(math.prod(x.shape) * x.element_bytes for x in streams) if options.host_io else 0

    inputs, outputs = ([lowered.placed[x] for x in tensors.values()] for tensors in (graph.inputs, graph.outputs))
    micro_batch: list[Step] = [HostCopy(bytes=stream_bytes(inputs), writes=inputs)]
    update: list[Step] = []
    for op in graph.ops:
        (update if op.phase is Phase.UPDATE else micro_batch).extend(lowered.steps[op])
    micro_batch.append(HostCopy(bytes=stream_bytes(outputs), reads=outputs))
    batch = [Repeat(count=options.accumulate, body=micro_batch), *update]
    return [[Repeat(count=options.micro_batches // options.accumulate, body=batch)]]
