"""What each tile must hold: weights, code and state all the time, and the rest while it is live."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ipucompiler.code_size import code_bytes
from ipucompiler.program import Buffer, Repeat, Step, Use
from ipucompiler.target import Device
from ipucompiler.tiles.layout import PerTile


@dataclass(eq=False)
class IpuMemory:
    steps: list[Step]
    """The tree, flattened. Lifetimes and peaks are positions in this list."""
    lifetimes: dict[Buffer, tuple[int, int]]
    """The first and last step at which each buffer is live."""
    code_bytes: PerTile
    peak_bytes: PerTile
    peak_step: PerTile

    def live_at_peak(self, tile: int) -> list[Buffer]:
        return [buffer for buffer, (first, last) in self.lifetimes.items() if first <= self.peak_step[tile] <= last]

    def bytes_by_use(self) -> dict[Use, PerTile]:
        """What each tile holds at its own peak."""
        totals = {use: np.zeros_like(self.code_bytes) for use in Use}
        totals[Use.CODE] += self.code_bytes
        peaks = np.unique(self.peak_step).tolist()
        for buffer, (first, last) in self.lifetimes.items():
            if any(first <= peak <= last for peak in peaks):
                totals[buffer.use] += buffer.bytes * ((first <= self.peak_step) & (self.peak_step <= last))
        return totals


def analyse(tree: Sequence[Step], resident: Iterable[Buffer], device: Device) -> IpuMemory:
    """`resident` buffers are live throughout."""
    steps: list[Step] = []
    lifetimes: dict[Buffer, tuple[int, int]] = {}
    _trace(tree, steps, lifetimes)
    lifetimes |= dict.fromkeys(resident, (0, len(steps) - 1))
    born, dying = defaultdict(list), defaultdict(list)
    for buffer, (first, last) in lifetimes.items():
        born[first].append(buffer)
        dying[last].append(buffer)

    code = code_bytes(steps, device)
    live, peak, peak_step = code.copy(), code.copy(), np.zeros_like(code)
    for position in range(len(steps)):
        for buffer in born.get(position, ()):
            live += buffer.bytes
        if position in born:
            peak_step[live > peak] = position
            np.maximum(peak, live, out=peak)
        for buffer in dying.get(position, ()):
            live -= buffer.bytes
    return IpuMemory(steps, lifetimes, code, peak, peak_step)


def _trace(tree: Sequence[Step], steps: list[Step], lifetimes: dict[Buffer, tuple[int, int]]) -> None:
    for step in tree:
        start = len(steps)
        steps.append(step)
        for placed in (*step.reads, *step.writes):
            for buffer in placed.buffers:
                lifetimes[buffer] = (lifetimes.get(buffer, (start,))[0], start)
        for body in step.bodies:
            _trace(body, steps, lifetimes)
        if isinstance(step, Repeat):
            # What a loop reads from outside itself must survive for the next trip.
            for inner in steps[start:]:
                for buffer in (buffer for placed in inner.reads for buffer in placed.buffers):
                    if lifetimes[buffer][0] <= start:
                        lifetimes[buffer] = (lifetimes[buffer][0], len(steps) - 1)
