"""The Program: all that the engine, the memory model and the tile-exact machine see."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import TYPE_CHECKING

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
class HostCopy(Step):
    """Streams: in from the host if it writes, out to the host if it reads."""

    bytes: int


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


def walk(steps: Sequence[Step], times: int = 1) -> Iterator[tuple[Step, int]]:
    """Every step of a tree, with the number of times that it is charged."""
    for step in steps:
        yield step, times
        for side, body in enumerate(step.bodies):
            yield from walk(body, times * (step.count if isinstance(step, Repeat) else side == 0))


@dataclass(eq=False)
class Lowered:
    """A graph's ops as steps, before they are put in order on the IPUs."""

    steps: dict[Op, list[Step]] = field(default_factory=dict)
    placed: dict[Tensor, Placed] = field(default_factory=dict)
    ipu_of: dict[Tensor, int] = field(default_factory=dict)


@dataclass(eq=False)
class Program:
    device: Device
    options: Options
    graph: Graph
    lowered: Lowered
    trees: list[list[Step]]
    """One run, for each IPU of a replica."""
    memory: list[IpuMemory]

    @property
    def fits(self) -> bool:
        return all(ipu.peak_bytes.max() <= self.device.tile_bytes for ipu in self.memory)
