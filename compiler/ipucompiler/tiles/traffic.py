"""Derives an exchange from the difference between where a tensor lies and where a step needs it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ipucompiler.graph import Shape
from ipucompiler.tiles.layout import Intervals, Layout, PerTile, ceil_div, ranks_within, remember


@dataclass(frozen=True)
class Need:
    """The box of a tensor that each vertex reads."""

    layout: Layout
    private: Layout | None
    """The part of each box that no other box needs. A tile sends all that it holds but this."""
    only: tuple[int, tuple[tuple[int, int], ...]] | None = None
    """An axis and some intervals of it, if the boxes leave the rest of that axis for another pass."""

    @classmethod
    def exactly(cls, layout: Layout) -> "Need":
        """For boxes that cover the tensor once."""
        return cls(layout, layout)

    @cached_property
    def shares_bus(self) -> PerTile:
        """Tiles 2i and 2i + 1 listen together when they take the same box."""
        layout = self.layout
        shared = np.zeros(layout.num_tiles, bool)
        if self.private is not layout and layout.boxes.max() == 1:
            tile, same_box = layout.tile, ~(np.diff(layout.lo) | np.diff(layout.hi)).any(axis=0)
            even = tile[:-1][same_box & (tile[:-1] % 2 == 0) & (np.diff(tile) == 1)]
            shared[even] = shared[even + 1] = True
        return shared

    def wanted_before(self, position: np.ndarray) -> np.ndarray:
        """How many positions below each `position` lie in the intervals of `only`."""
        assert self.only
        lo, hi = np.array(self.only[1]).T
        totals = np.cumsum(hi - lo)
        return np.interp(position, np.ravel([lo, hi], "F"), np.ravel([totals - (hi - lo), totals], "F")).round()


@remember
def broadcast_need(result: Layout, shape: Shape) -> Need:
    """What each box of an elementwise result reads of an operand that is broadcast to it."""
    if shape == result.shape:
        return Need.exactly(result)
    added = len(result.shape) - len(shape)
    repeated = [axis for axis, size in enumerate(result.shape) if axis < added or shape[axis - added] != size]
    axes: list[Intervals] = [
        (lo * 0, lo * 0 + 1) if at in repeated else (lo, hi) for at, (lo, hi) in enumerate(result.axes())
    ]
    layout = result.with_axes(shape, axes[added:])
    sole_reader = (result.extents[repeated] == np.array(result.shape)[repeated, None]).all(axis=0)
    return Need(layout, layout.select(np.flatnonzero(sole_reader)))


@dataclass(frozen=True, eq=False)
class Traffic:
    """In elements. A multicast counts once for its sender, and data that stays on its tile not at all."""

    sent: PerTile
    received: PerTile
    messages: PerTile


@remember
def traffic(home: Layout, need: Need) -> Traffic | None:
    """None if every tile already holds what it needs."""
    if home == need.layout:
        return None
    local = overlap(home, need.layout)
    received = need.layout.elements - local
    if not received.any():
        return None
    offered = home.elements
    if need.only:
        axis = need.only[0]
        wanted = need.wanted_before(home.hi[axis]) - need.wanted_before(home.lo[axis])
        offered = home.per_tile(home.volumes // np.maximum(home.extents[axis], 1) * wanted)
    kept = local if need.private is need.layout else overlap(home, need.private) if need.private else 0
    # A box arrives as one message from each home box that it touches.
    home_extents = home.extents.max(axis=1, keepdims=True)
    messages = need.layout.per_tile(ceil_div(need.layout.extents, home_extents).prod(axis=0))
    return Traffic(offered - kept, received, messages * (received > 0))


def overlap(first: Layout, second: Layout) -> PerTile:
    """The elements that boxes of both layouts have in common on each tile."""
    by_tile = np.argsort(first.tile, kind="stable")
    counts = np.bincount(first.tile, minlength=first.num_tiles)
    j, rank = ranks_within(counts[second.tile])
    tile = second.tile[j]
    i = by_tile[(np.cumsum(counts) - counts)[tile] + rank]
    extents = np.minimum(first.hi.take(i, axis=1), second.hi.take(j, axis=1))
    extents -= np.maximum(first.lo.take(i, axis=1), second.lo.take(j, axis=1))
    return np.bincount(tile, np.maximum(extents, 0).prod(axis=0), first.num_tiles).astype(np.int64)
