"""What the program itself takes of each tile's memory: codelets, vertex state and exchange code."""

from collections.abc import Hashable, Iterable

import numpy as np

from ipucompiler.program import Compute, Exchange, Step, WholeCompute
from ipucompiler.target import Device
from ipucompiler.tiles.layout import PerTile


def code_bytes(steps: Iterable[Step], device: Device) -> PerTile:
    """Identical steps share their code and vertex state, as loops and outlined layers do on the chip."""
    sizes = device.code
    total = np.full(device.tiles_per_ipu, sizes.base_bytes)
    codelets: dict[str, PerTile] = {}
    seen: set[Hashable] = set()
    for step in steps:
        if not isinstance(step, Compute | WholeCompute | Exchange):
            continue
        codelet = "" if isinstance(step, Exchange) else step.codelet
        signature = (codelet, *((placed.layout, placed.dtype) for placed in (*step.reads, *step.writes)))
        if signature in seen or step.repeats_code:
            continue
        seen.add(signature)
        if isinstance(step, Exchange):
            total += sizes.exchange_bytes + sizes.message_bytes * step.messages
        else:
            busy = step.tile_cycles > 0
            total += sizes.vertex_bytes * (step.writes[0].layout.boxes if isinstance(step, Compute) else busy)
            codelets[codelet] = busy | codelets.get(codelet, False)
    return total + sizes.codelet_bytes * sum(codelets.values())
