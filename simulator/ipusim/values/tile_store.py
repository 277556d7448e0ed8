"""The memories of one IPU's tiles, and the fabric between them."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from ipucompiler.formats import held_as
from ipucompiler.program import Placed
from ipucompiler.tiles.traffic import Need

Region = tuple[slice, ...]


class BrokenPlan(AssertionError):
    """The Program contradicts itself. This is a fault in the compiler, never in the user's model."""


@dataclass
class Scattered:
    """A tensor as the tiles hold it: one array for each box of its layout."""

    placed: Placed
    pieces: list[np.ndarray]

    @classmethod
    def cut(cls, placed: Placed, whole: np.ndarray) -> "Scattered":
        return cls(placed, [np.array(whole[placed.layout.region(box)]) for box in range(len(placed.layout))])

    def assemble(self, is_home: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """The whole tensor, and the tile that holds each element. Only copies made for a step may overlap."""
        layout = self.placed.layout
        whole, owner = np.zeros(layout.shape, held_as(self.placed.dtype)), np.full(layout.shape, -1, np.int32)
        for box in np.flatnonzero(layout.volumes).tolist():
            whole[layout.region(box)], owner[layout.region(box)] = self.pieces[box], layout.tile[box]
        if (owner < 0).any() or (is_home and sum(piece.size for piece in self.pieces) != whole.size):
            raise BrokenPlan("some element of a tensor does not have exactly one home")
        return whole, owner

    def held_bytes(self) -> np.ndarray:
        return self.placed.layout.per_tile(np.array([piece.size for piece in self.pieces])) * self.placed.element_bytes


def exchange(source: Scattered, need: Need, destination: Placed) -> tuple[Scattered, np.ndarray, np.ndarray]:
    """Tiles put what others may want on the fabric, and then each takes what it lacks.

    Returns the copies, and the elements that each tile sent and received.
    """
    home, wanted = source.placed.layout, need.layout
    fabric, on_fabric = np.zeros(home.shape, held_as(destination.dtype)), np.zeros(home.shape, bool)
    sent, received = np.zeros((2, home.num_tiles), np.int64)
    offered = np.ones(home.shape, bool)
    if need.only:
        axis, intervals = need.only
        offered[...] = False
        for lo, hi in intervals:
            np.moveaxis(offered, axis, 0)[lo:hi] = True
    private: dict[int, list[Region]] = defaultdict(list)
    for box in range(len(need.private) if need.private else 0):
        assert need.private
        private[need.private.tile[box]].append(need.private.region(box))

    own: dict[int, list[tuple[Region, np.ndarray]]] = defaultdict(list)
    for box in np.flatnonzero(home.volumes).tolist():
        tile, region, piece = home.tile[box], home.region(box), source.pieces[box]
        own[tile].append((region, piece))
        sending = np.array(offered[region])
        for kept in private[tile]:
            sending[_within(region, kept)] = False
        fabric[region], on_fabric[region] = np.where(sending, piece, piece.dtype.type(0)), sending
        sent[tile] += np.count_nonzero(sending)

    copies = []
    for box, tile in enumerate(wanted.tile):
        region = wanted.region(box)
        copy, missing = np.array(fabric[region]), np.ones(wanted.extents[:, box], bool)
        for held, piece in own[tile]:
            copy[_within(region, held)], missing[_within(region, held)] = piece[_within(held, region)], False
        if (missing & ~on_fabric[region]).any():
            raise BrokenPlan(f"tile {tile} needs data that no tile sent")
        received[tile] += np.count_nonzero(missing)
        copies.append(copy)
    return Scattered(destination, copies), sent, received


def _within(outer: Region, other: Region) -> Region:
    """The part of `outer` that `other` covers, counted from `outer`'s corner."""
    return tuple(
        slice(min(max(b.start, a.start), a.stop) - a.start, max(min(b.stop, a.stop), a.start) - a.start)
        for a, b in zip(outer, other, strict=True)
    )
