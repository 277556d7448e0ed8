"""What a tile program is made of: compute sets, copies and repeats. A list of them is a sequence."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np

from ipucompiler import limits
from ipucompiler.errors import Error
from ipusim.tiles.tensors import Tensor, checked_count, checked_tensor, listed


@dataclass(frozen=True)
class Vertex:
    name: str
    tile: int
    function: Callable[..., Any]
    inputs: list[Tensor]
    outputs: list[Tensor]
    cycles: float | None


@dataclass(eq=False)
class ComputeSet:
    """Vertices that run at the same time. The set lasts as long as its busiest tile."""

    name: str
    vertices: list[Vertex] = field(default_factory=list, init=False, repr=False)

    def add(
        self,
        tile: int,
        function: Callable[..., Any],
        inputs: Tensor | Sequence[Tensor],
        outputs: Tensor | Sequence[Tensor],
        cycles: float | None = None,
    ) -> None:
        """Add a vertex. `function` takes an array for each input and returns one for each output, several in a tuple.

        Without `cycles`, the vertex is charged for streaming its inputs and outputs once.
        """
        name = f"vertex {len(self.vertices)} of {self.name!r}"
        if not callable(function):
            raise Error(f"{name} needs a function to run, not a {type(function).__name__}.")
        if cycles is not None and not (isinstance(cycles, Real) and 0 < float(cycles) < 2**53):
            raise Error(f"the cycles of {name} must be a positive number, not {cycles!r}.")
        reads, writes = listed(inputs, f"each input of {name}"), listed(outputs, f"each output of {name}")
        if not writes:
            raise Error(f"{name} has no output, so it could have no effect.")
        tile = checked_count(tile, f"the tile of {name}", 0, limits.TILES_PER_IPU - 1)
        self.vertices.append(Vertex(name, tile, function, reads, writes, cycles))


@dataclass(frozen=True, eq=False)
class Copy:
    """The only way for data to reach another tile. The source is broadcast to the destination's shape."""

    source: Tensor
    destination: Tensor

    def __post_init__(self) -> None:
        source = checked_tensor(self.source, "the source of a Copy")
        destination = checked_tensor(self.destination, "the destination of a Copy")
        if source.dtype != destination.dtype:
            raise Error(f"{self} would turn {source.dtype} into {destination.dtype}. Only a vertex can convert.")
        try:
            np.broadcast_to(np.broadcast_to(0, source.shape), destination.shape)
        except ValueError:
            raise Error(f"{self} cannot fit the shape {list(source.shape)} into {list(destination.shape)}.") from None

    def __str__(self) -> str:
        return f"Copy({self.source}, {self.destination})"


@dataclass(frozen=True, eq=False)
class Repeat:
    """Runs its body `count` times, from one copy of the code."""

    count: int
    body: Program

    def __post_init__(self) -> None:
        checked_count(self.count, "the count of a Repeat", 0, limits.ITERATIONS)


Program = ComputeSet | Copy | Repeat | Sequence["Program"]


def flattened(program: Program) -> list[ComputeSet | Copy | Repeat]:
    """A sequence's steps, without those that do nothing."""
    if isinstance(program, list | tuple):
        return [step for part in program for step in flattened(part)]
    if isinstance(program, ComputeSet):
        return [program] * bool(program.vertices)
    if isinstance(program, Copy):
        return [program] * bool(program.destination.size)
    if isinstance(program, Repeat):
        return [program] * bool(program.count and flattened(program.body))
    raise Error(f"a program is a ComputeSet, a Copy, a Repeat or a list of them, not a {type(program).__name__}.")
