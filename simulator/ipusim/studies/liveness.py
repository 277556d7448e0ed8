"""Replays an IPU's memory step by step."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from ipucompiler.memory import IpuMemory
from ipucompiler.program import Buffer, Program, Use
from ipucompiler.tiles.layout import PerTile


def live_bytes(memory: IpuMemory) -> Iterator[tuple[PerTile, dict[Use, PerTile]]]:
    """What each tile holds at each step, in all and by use. The arrays are updated in place."""
    changes: dict[int, list[tuple[Buffer, np.ufunc]]] = defaultdict(list)
    for buffer, (first, last) in memory.lifetimes.items():
        changes[first].append((buffer, np.add))
        changes[last + 1].append((buffer, np.subtract))
    by_use = {use: np.zeros_like(memory.code_bytes) for use in Use}
    by_use[Use.CODE] += memory.code_bytes
    total = memory.code_bytes.copy()
    for position in range(len(memory.steps)):
        for buffer, change in changes.get(position, ()):
            size = buffer.bytes
            change(total, size, out=total)
            change(by_use[buffer.use], size, out=by_use[buffer.use])
        yield total, by_use


def step_count(program: Program) -> int:
    """A measure of the work that it took to compile."""
    return sum(len(memory.steps) for memory in program.memory)
