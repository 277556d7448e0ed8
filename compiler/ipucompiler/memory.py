"""What each tile must hold: weights, code and state all the time, and the rest while it is live."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ipucompiler.code_size import code_bytes
from ipucompiler.program import Buffer, HostCopy, LinkCopy, Lowered, Placed, Repeat, Step, Transfer, Use
from ipucompiler.target import Device
from ipucompiler.tiles.layout import PerTile, ceil_div


@dataclass(eq=False)
class IpuMemory:
    steps: list[Step]
    """The tree, flattened. Lifetimes and peaks are positions in this list."""
    lifetimes: dict[Buffer, tuple[int, int]]
    """The first and last step at which each buffer is live."""
    code_bytes: PerTile
    peak_bytes: PerTile
    peak_step: PerTile
    io_tile_bytes: int
    """What each I/O tile holds, if there are any. The vectors cover the other tiles."""
    streaming_bytes: int

    @property
    def max_tile_bytes(self) -> int:
        return max(int(self.peak_bytes.max()), self.io_tile_bytes)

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


def analyse(tree: Sequence[Step], ipu: int, lowered: Lowered, device: Device, io_tiles: int) -> IpuMemory:
    here = {tensor: placed for tensor, placed in lowered.placed.items() if lowered.ipu_of[tensor] == ipu}
    resident = (b for placed in here.values() for b in placed.buffers if b.use is Use.WEIGHTS or b.outlives_trip)
    steps: list[Step] = []
    lifetimes: dict[Buffer, tuple[int, int]] = {}
    _trace(tree, ipu, steps, lifetimes)
    lifetimes |= dict.fromkeys(resident, (0, len(steps) - 1))
    born, dying = defaultdict(list), defaultdict(list)
    for buffer, (first, last) in lifetimes.items():
        born[first].append(buffer)
        dying[last].append(buffer)

    code = code_bytes(steps, device) + _link_code_bytes(steps, device)
    live, peak, peak_step = code.copy(), code.copy(), np.zeros_like(code)
    for position in range(len(steps)):
        for buffer in born.get(position, ()):
            live += buffer.bytes
        if position in born:
            peak_step[live > peak] = position
            np.maximum(peak, live, out=peak)
        for buffer in dying.get(position, ()):
            live -= buffer.bytes

    # The I/O tiles hold one micro-batch's streams, while the other tiles work on another's.
    stream_bytes = sum(step.bytes for step in steps if isinstance(step, HostCopy))
    io_tile_bytes = device.code.base_bytes + ceil_div(stream_bytes, io_tiles) if io_tiles else 0
    streaming_bytes = sum(tensor.size * placed.element_bytes for tensor, placed in here.items() if tensor.off_chip)
    return IpuMemory(steps, lifetimes, code, peak, peak_step, io_tile_bytes, streaming_bytes)


def _link_code_bytes(steps: Sequence[Step], device: Device) -> PerTile | int:
    """Each distinct transfer needs exchange code on the tiles that take part. That for the host is in the base."""
    transfers = (step for step in steps if isinstance(step, Transfer) and not isinstance(step, HostCopy))
    layouts = {(type(step), step.writes[0].layout) for step in transfers}
    sizes = device.code
    return sum((x.boxes > 0) * sizes.exchange_bytes + x.boxes * sizes.message_bytes for _, x in layouts)


def _operands(step: Step, ipu: int) -> tuple[Sequence[Placed], Sequence[Placed]]:
    """What a step reads and writes on this IPU."""
    if isinstance(step, LinkCopy):
        return step.reads if step.source == ipu else (), step.writes if step.destination == ipu else ()
    return step.reads, step.writes


def _trace(tree: Sequence[Step], ipu: int, steps: list[Step], lifetimes: dict[Buffer, tuple[int, int]]) -> None:
    for step in tree:
        if isinstance(step, LinkCopy) and ipu not in (step.source, step.destination):
            continue
        start, (reads, writes) = len(steps), _operands(step, ipu)
        steps.append(step)
        lifetimes |= dict.fromkeys(step.scratch, (start, start))
        for placed in (*reads, *writes):
            for buffer in placed.buffers:
                lifetimes[buffer] = (lifetimes.get(buffer, (start,))[0], start)
        for body in step.bodies:
            _trace(body, ipu, steps, lifetimes)
        if isinstance(step, Repeat):
            # What a loop reads from outside itself must survive for the next trip.
            for inner in steps[start:]:
                for buffer in (buffer for placed in _operands(inner, ipu)[0] for buffer in placed.buffers):
                    if lifetimes[buffer][0] <= start:
                        lifetimes[buffer] = (lifetimes[buffer][0], len(steps) - 1)
