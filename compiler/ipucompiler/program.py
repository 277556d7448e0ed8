"""The Program: all that the engine, the memory model and the tile-exact machine see."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ipucompiler.formats import tile_bytes
from ipucompiler.graph import Graph, Op, Tensor
from ipucompiler.target import Device
from ipucompiler.tiles.layout import Layout, PerTile
from ipucompiler.tiles.traffic import Need

if TYPE_CHECKING:
    from ipucompiler.memory import IpuMemory
    from ipucompiler.options import Options


class Use(StrEnum):
    WEIGHTS = "weights"
    ACTIVATIONS = "activations"
    TEMPORARIES = "temporaries"
    CODE = "code_and_state"


@dataclass(eq=False)
class Buffer:
    """Memory on the tiles of one IPU. Weights are always live; the rest from first use to last."""

    name: str
    use: Use
    elements: PerTile
    element_bytes: int
    outlives_trip: bool = False
    """It carries data from one trip of a pipeline to a later one, and so is always live too."""

    @property
    def bytes(self) -> PerTile:
        return self.elements * self.element_bytes


@dataclass(eq=False)
class Placed:
    """A tensor on the tiles. Views and in-place results share the buffers of their sources."""

    dtype: np.dtype
    layout: Layout
    buffers: tuple[Buffer, ...]
    minor: int | None = None
    """The axis whose neighbours are adjacent in memory, if that is settled."""
    immediate: Tensor | None = None
    """Set for a scalar that is built into the vertices, and so is never exchanged."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def element_bytes(self) -> int:
        return tile_bytes(self.dtype)


@dataclass(eq=False, kw_only=True)
class Step:
    op: Op | None = None
    reads: Sequence[Placed] = ()
    writes: Sequence[Placed] = ()
    scratch: Sequence[Buffer] = ()
    """Memory that is needed during this step alone."""

    @property
    def bodies(self) -> Sequence[Sequence[Step]]:
        return ()


@dataclass(eq=False, kw_only=True)
class Phase(Step):
    """A step that lasts as long as its slowest tile."""

    tile_cycles: PerTile
    repeats_code: bool = False
    """A later pass of a serial split, which runs the first pass's code again."""

    @cached_property
    def cycles(self) -> int:
        return int(np.ceil(self.tile_cycles.max()))


@dataclass(eq=False, kw_only=True)
class Compute(Phase):
    """One vertex for each box of the result: `kernel(box, *pieces)` gets the same box of every operand."""

    codelet: str
    kernel: Callable[..., np.ndarray]
    in_place: bool = False


@dataclass(eq=False, kw_only=True)
class WholeCompute(Phase):
    """Work that is costed on the tiles but computed in one piece, by the op's own kernel."""

    codelet: str


@dataclass(eq=False, kw_only=True)
class Exchange(Phase):
    """A sync, and then each of `reads` moves to where the matching one of `writes` lies."""

    needs: Sequence[Need]
    sent_bytes: PerTile
    received_bytes: PerTile
    messages: PerTile


@dataclass(eq=False, kw_only=True)
class View(Step):
    """The same data under other coordinates. It takes no time."""

    kernel: Callable[..., np.ndarray]


@dataclass(eq=False, kw_only=True)
class Transfer(Step):
    """Data enters or leaves the chip, as fast as the link and the busiest tile allow."""

    bytes: int
    busiest_tile_bytes: int

    @classmethod
    def of(cls, moved: Sequence[Placed], **fields: Any) -> Self:
        per_tile = np.sum([x.layout.elements * x.element_bytes for x in moved], axis=0)
        return cls(bytes=int(per_tile.sum()), busiest_tile_bytes=int(per_tile.max()), **fields)


@dataclass(eq=False, kw_only=True)
class HostCopy(Transfer):
    """Streams: in from the host if it writes, out to the host if it reads."""


@dataclass(eq=False, kw_only=True)
class RemoteCopy(Transfer, View):
    """A load from streaming memory, or a store to it. What lies there has a layout but no buffers."""

    is_load: bool


@dataclass(eq=False, kw_only=True)
class LinkCopy(Transfer, View):
    """Each tile's share goes to the same tile of another IPU. It stands in a Sync."""

    source: int
    destination: int


@dataclass(eq=False, kw_only=True)
class Ring(Transfer):
    """This IPU and its like in every other replica each pass `bytes` to the next, `count` times."""

    count: int


@dataclass(eq=False, kw_only=True)
class Sync(Step):
    """IPUs of a replica wait for each other, and then make these copies all at once. It stands in each one's tree."""

    ipus: Sequence[int]
    copies: Sequence[Step] = ()
    """LinkCopy steps, or Stages of them."""

    @property
    def bodies(self) -> Sequence[Sequence[Step]]:
        return (self.copies,)


@dataclass(eq=False, kw_only=True)
class Stage(Step):
    """Part of a pipeline. It runs only on these trips of the Repeat around it."""

    number: int
    trips: range
    body: Sequence[Step]

    @property
    def bodies(self) -> Sequence[Sequence[Step]]:
        return (self.body,)


@dataclass(eq=False, kw_only=True)
class Repeat(Step):
    count: int
    body: Sequence[Step]

    @property
    def bodies(self) -> Sequence[Sequence[Step]]:
        return (self.body,)


@dataclass(eq=False, kw_only=True)
class Branch(Step):
    """Which side runs depends on values. Memory must allow for both, and time is charged for the first."""

    sides: Sequence[Sequence[Step]]
    """The dearest comes first."""

    @property
    def bodies(self) -> Sequence[Sequence[Step]]:
        return self.sides


def phases(step: Phase, device: Device) -> Iterator[tuple[str, int]]:
    """Every tile waits at a sync before an exchange, and each phase lasts as long as its slowest tile."""
    if isinstance(step, Exchange):
        yield "sync", device.exchange.sync_cycles
    yield "exchange" if isinstance(step, Exchange) else "compute", step.cycles


def walk(steps: Sequence[Step], times: int = 1, loop_runs: int = 1) -> Iterator[tuple[Step, int]]:
    """Every step of a tree, with the number of times that it is charged."""
    for step in steps:
        yield step, times
        if isinstance(step, Repeat):
            yield from walk(step.body, times * step.count, times)
        elif isinstance(step, Stage):
            yield from walk(step.body, loop_runs * len(step.trips))
        else:
            for side, body in enumerate(step.bodies):
                yield from walk(body, times * (side == 0), loop_runs)


@dataclass(eq=False)
class Lowered:
    """A graph's ops as steps, before they are put in order on the IPUs."""

    steps: dict[Op, list[Step]] = field(default_factory=dict)
    placed: dict[Tensor, Placed] = field(default_factory=dict)
    ipu_of: dict[Tensor, int] = field(default_factory=dict)


@dataclass(eq=False)
class Program:
    device: Device
    """As the ops see it: without the I/O tiles."""
    options: Options
    graph: Graph
    lowered: Lowered
    trees: list[list[Step]]
    """One run, for each IPU of a replica."""
    memory: list[IpuMemory]

    @property
    def fits(self) -> bool:
        return all(
            ipu.max_tile_bytes <= self.device.tile_bytes
            and ipu.streaming_bytes <= self.device.streaming_memory.bytes_per_ipu
            for ipu in self.memory
        )

    def ipus_of(self, replica: int) -> range:
        """The device's numbers for the IPUs that a replica uses."""
        first = replica * (self.device.num_ipus // self.options.replicas)
        return range(first, first + len(self.trees))
