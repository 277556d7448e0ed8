"""A layout: boxes of a tensor, each on a tile."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TypeVar

import numpy as np

from ipucompiler.graph import Shape

PerTile = np.ndarray
"""One number for each tile of an IPU."""

Intervals = tuple[np.ndarray, np.ndarray]
"""The starts and ends of each box along one axis."""

remember = lru_cache(maxsize=256)
"""Layers repeat, so the same geometry is asked for again and again."""

Integers = TypeVar("Integers", int, np.ndarray)


def ceil_div(size: Integers, divisor: int | np.ndarray) -> Integers:
    return -(-size // divisor)


@dataclass(frozen=True, eq=False)
class Layout:
    """Box i covers lo[:, i] up to hi[:, i], and lies on tile[i].

    Where a tensor lives, the boxes cover it exactly once. Where a step needs it, they may overlap or be empty.
    """

    shape: Shape
    num_tiles: int
    tile: np.ndarray
    lo: np.ndarray
    hi: np.ndarray

    @classmethod
    def of(cls, shape: Sequence[int], num_tiles: int, tile: np.ndarray, axes: Sequence[Intervals]) -> Layout:
        lo, hi = np.empty((2, len(shape), len(tile)), np.int64)
        for axis, interval in enumerate(axes):
            lo[axis], hi[axis] = interval
        return cls(tuple(shape), num_tiles, tile, lo, hi)

    def __len__(self) -> int:
        return len(self.tile)

    @cached_property
    def extents(self) -> np.ndarray:
        return self.hi - self.lo

    @cached_property
    def volumes(self) -> np.ndarray:
        return self.extents.prod(axis=0)

    @cached_property
    def elements(self) -> PerTile:
        return self.per_tile(self.volumes)

    @cached_property
    def boxes(self) -> PerTile:
        return self.per_tile(self.volumes > 0)

    def per_tile(self, per_box: np.ndarray) -> PerTile:
        return np.bincount(self.tile, per_box, self.num_tiles).astype(np.int64)

    def region(self, box: int) -> tuple[slice, ...]:
        return tuple(map(slice, self.lo[:, box].tolist(), self.hi[:, box].tolist()))

    def axes(self) -> list[Intervals]:
        return list(zip(self.lo, self.hi, strict=True))

    def with_axes(self, shape: Sequence[int], axes: Sequence[Intervals]) -> Layout:
        """Other boxes, one for each of these and on the same tiles."""
        return Layout.of(shape, self.num_tiles, self.tile, axes)

    def select(self, boxes: np.ndarray) -> Layout:
        return Layout(self.shape, self.num_tiles, self.tile[boxes], self.lo[:, boxes], self.hi[:, boxes])

    def without_empty_boxes(self) -> Layout:
        return self if self.volumes.all() else self.select(np.flatnonzero(self.volumes))

    @cached_property
    def _hash(self) -> int:
        return hash((self.shape, self.num_tiles, self.elements.tobytes(), *self.lo.sum(axis=1).tolist()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Layout)
            and (self._hash, self.shape, self.num_tiles) == (other._hash, other.shape, other.num_tiles)
            and all(map(np.array_equal, (self.tile, self.lo, self.hi), (other.tile, other.lo, other.hi)))
        )


def join(shape: Shape, parts: Sequence[Layout]) -> Layout:
    """All the boxes of several layouts."""
    tile, lo, hi = (np.concatenate([getattr(part, name) for part in parts], axis=-1) for name in ("tile", "lo", "hi"))
    return Layout(shape, parts[0].num_tiles, tile, lo, hi)


def ranks_within(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Repeat each index as often as its count says; returns the indices, and 0, 1, 2... within each run."""
    index = np.repeat(np.arange(len(counts)), counts)
    return index, np.arange(len(index)) - (np.cumsum(counts) - counts)[index]
