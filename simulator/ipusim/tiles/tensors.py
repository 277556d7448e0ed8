"""Tensors, their slices, and the tile that each element lives on."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from ipucompiler.errors import Error
from ipucompiler.graph import Shape
from ipucompiler.ops.hand_written import Part
from ipucompiler.tiles.layout import Layout

UNMAPPED = -1


@dataclass(eq=False)
class Variable:
    """The storage that a tensor and all its slices share."""

    name: str
    shape: Shape
    dtype: np.dtype
    value: np.ndarray | None
    boxes: list[tuple[int, tuple[range, ...]]] = field(default_factory=list)
    """A tile, and some elements that live on it."""

    @cached_property
    def owners(self) -> np.ndarray:
        return np.full(self.shape, UNMAPPED, np.int32)

    def home(self, num_tiles: int) -> Layout:
        if (loose := self.owners == UNMAPPED).any():
            raise Error(
                f"{loose.sum():,} of the {loose.size:,} elements of {self.name!r} are on no tile, the first being"
                f" {Tensor.whole(self).element(loose)}. The chip has no shared memory, so every element must live on"
                " some tile: use graph.map(tensor, tile) or graph.spread(tensor)."
            )
        tiles, boxes = zip(*self.boxes, strict=True)
        axes = [
            (np.array([r.start for r in axis]), np.array([r.stop for r in axis])) for axis in zip(*boxes, strict=True)
        ]
        return Layout.of(self.shape, num_tiles, np.array(tiles), axes)


@dataclass(frozen=True, eq=False)
class Tensor:
    """Names elements and holds no values. Index it as a NumPy array, with numbers and slices."""

    variable: Variable
    index: tuple[range | int, ...]
    """What is kept of each of the variable's axes."""

    @classmethod
    def whole(cls, variable: Variable) -> Tensor:
        return cls(variable, tuple(map(range, variable.shape)))

    @property
    def shape(self) -> Shape:
        return tuple(len(kept) for kept in self.index if isinstance(kept, range))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.variable.dtype

    @property
    def ranges(self) -> tuple[range, ...]:
        return tuple(kept if isinstance(kept, range) else range(kept, kept + 1) for kept in self.index)

    @property
    def tiles(self) -> np.ndarray:
        """The tile of each element, or -1 where it has none yet."""
        return self.of(self.variable.owners).copy()

    def part(self, input: int) -> Part:
        return Part(input, self.ranges, self.shape)

    def of(self, array: np.ndarray) -> np.ndarray:
        """These elements of an array that has the variable's shape, as a view."""
        return self.part(0).of(array)

    def element(self, mask: np.ndarray) -> Tensor:
        """The first element at which a mask of this shape is true."""
        return self[np.unravel_index(mask.argmax(), self.shape)]

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[at] for at in range(len(self)))

    def __getitem__(self, key: Any) -> Tensor:
        keys = list(key) if isinstance(key, tuple) else [key]
        if len(keys) > len(self.shape):
            raise Error(f"{self} has {len(self.shape)} dimension(s), and cannot take {len(keys)} indices.")
        try:
            index = tuple(kept[keys.pop(0)] if keys and isinstance(kept, range) else kept for kept in self.index)
        except (IndexError, TypeError, ValueError):
            raise Error(
                f"{self} of shape {list(self.shape)} cannot be indexed by {key!r}: use numbers within it, and slices."
            ) from None
        return Tensor(self.variable, index)

    def __repr__(self) -> str:
        def spelt(kept: range | int, size: int) -> str:
            if isinstance(kept, int):
                return str(kept)
            stop, step = "" if kept.stop < 0 else kept.stop, "" if kept.step == 1 else f":{kept.step}"
            return ":" if kept == range(size) else f"{kept.start}:{stop}{step}"

        indices = list(map(spelt, self.index, self.variable.shape))
        return self.variable.name + (f"[{', '.join(indices)}]" if set(indices) - {":"} else "")


def checked_tensor(value: Any, what: str) -> Tensor:
    if not isinstance(value, Tensor):
        raise Error(f"{what} must be a tensor from graph.tensor(), or a slice of one, not a {type(value).__name__}.")
    return value


def listed(given: Any, what: str) -> list[Tensor]:
    """One tensor, or several."""
    return [checked_tensor(x, what) for x in (given if isinstance(given, list | tuple) else [given])]


def checked_count(value: Any, what: str, least: int, most: int) -> int:
    if isinstance(value, int | np.integer) and least <= value <= most:
        return operator.index(value)
    raise Error(f"{what} must be a whole number from {least:,} to {most:,}, not {value!r}.")
