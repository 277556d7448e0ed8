"""The machine as one step of a run left it."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np

from ipucompiler.errors import Error, printable
from ipucompiler.program import Buffer
from ipucompiler.tiles.layout import Layout, PerTile
from ipusim.reports import words
from ipusim.values.tile_store import Region, Scattered

Kind = Literal["start", "compute", "exchange", "transfer"]


def spelt(region: Region) -> str:
    return f"[{', '.join(f'{part.start}:{part.stop}' for part in region)}]"


@dataclass(frozen=True)
class Piece:
    """A region of a tensor, in one tile's memory."""

    name: str
    region: Region
    values: np.ndarray
    bytes: int

    def __repr__(self) -> str:
        return f"<{printable(self.name)}{spelt(self.region)}, {words.size(self.bytes)}>"


@dataclass(frozen=True)
class Move:
    """A region that goes from one tile to another."""

    name: str
    region: Region
    source: int
    destination: int
    bytes: int

    def __repr__(self) -> str:
        return f"<{printable(self.name)}{spelt(self.region)} from tile {self.source} to tile {self.destination}>"


@dataclass(frozen=True)
class Holding:
    """One buffer, with what all the tiles of its IPU have in it."""

    name: str
    ipu: int
    buffer: Buffer
    contents: Scattered

    def pieces(self, tile: int) -> list[Piece]:
        placed = self.contents.placed
        boxes = np.flatnonzero((placed.layout.tile == tile) & (placed.layout.volumes > 0)).tolist()
        arrays = [self.contents.pieces[box].astype(placed.dtype) for box in boxes]
        return [
            Piece(self.name, placed.layout.region(box), array, array.size * placed.element_bytes)
            for box, array in zip(boxes, arrays, strict=True)
        ]


@dataclass(frozen=True)
class Delivery:
    """One tensor's part in an exchange."""

    name: str
    home: Layout
    needed: Layout
    element_bytes: int

    @cached_property
    def moves(self) -> list[Move]:
        home, found = self.home, []
        for box, destination in enumerate(self.needed.tile.tolist()):
            lo, hi = np.maximum(home.lo, self.needed.lo[:, [box]]), np.minimum(home.hi, self.needed.hi[:, [box]])
            common = Layout(home.shape, home.num_tiles, home.tile, lo, np.maximum(lo, hi))
            for at in np.flatnonzero((common.volumes > 0) & (home.tile != destination)).tolist():
                size = int(common.volumes[at]) * self.element_bytes
                found.append(Move(self.name, common.region(at), int(home.tile[at]), destination, size))
        return found


@dataclass(repr=False)
class Snapshot:
    kind: Kind
    """A transfer crosses the edge of the chip: to another IPU, or to or from streaming memory."""
    op: str
    codelet: str
    ipu: int
    cycles: int
    """Of the whole step, with the sync before an exchange. A transfer's time is in the profile only."""
    tile_cycles: PerTile
    """How long each tile was busy. It waited for the rest of the step."""
    holdings: list[Holding]
    reads: set[Buffer] = field(default_factory=set)
    writes: set[Buffer] = field(default_factory=set)
    deliveries: list[Delivery] = field(default_factory=list)

    def tile(self, tile: int, ipu: int | None = None) -> list[Piece]:
        """What a tile holds after this step. It is on the step's own IPU, unless another is named."""
        if tile not in range(len(self.tile_cycles)):
            raise Error(f"there is no tile {tile!r}: they run from 0 to {len(self.tile_cycles) - 1}.")
        ipu = self.ipu if ipu is None else ipu
        return [piece for holding in self.holdings if holding.ipu == ipu for piece in holding.pieces(tile)]

    @cached_property
    def moves(self) -> list[Move]:
        """A region that several tiles hear is listed for each of them, though it is sent once."""
        return [move for delivery in self.deliveries for move in delivery.moves]

    @property
    def summary(self) -> str:
        busy, tiles = np.count_nonzero(self.tile_cycles), len(self.tile_cycles)
        if self.kind == "start":
            return "The weights and the inputs are on the tiles."
        if self.kind == "transfer":
            return "Data crosses the edge of the chip. Each share keeps its tile number."
        if self.kind == "compute":
            return f"{busy} of {tiles} tiles run {self.codelet}. The slowest takes {self.cycles:,} cycles."
        names = " and ".join(dict.fromkeys(delivery.name for delivery in self.deliveries))
        receivers, size = {move.destination for move in self.moves}, sum(move.bytes for move in self.moves)
        return (
            f"All tiles sync, then {len(receivers)} of {tiles} receive {words.size(size)} of {names}."
            f" It takes {self.cycles:,} cycles."
        )

    def __repr__(self) -> str:
        return printable(f"<{' of '.join(filter(None, (self.kind, self.op)))}: {self.summary}>")
