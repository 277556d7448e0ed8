"""Turns a recording into one HTML file. The script in it only draws what is gathered here."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jinja2
import numpy as np

from ipucompiler.errors import Error
from ipucompiler.graph import Shape
from ipucompiler.tiles.layout import Layout
from ipusim.reports import words
from ipusim.values.tile_store import Region
from ipusim.watch.snapshots import Holding, Piece, Snapshot, spelt

MOST_TILES = 64
_PIECES_SHOWN = 4
_MOVES_SHOWN = 48


def check_drawable(num_tiles: int) -> None:
    if num_tiles > MOST_TILES:
        raise Error(
            f"the page draws every tile, and {num_tiles:,} are past its limit of {MOST_TILES}."
            " Use --device tiny, or --tiles-per-ipu 16."
        )


def page(steps: Sequence[Snapshot], profile: dict[str, Any]) -> str:
    # I/O tiles run no step, and are left out.
    device = profile["device"] | {"tiles_per_ipu": len(steps[0].tile_cycles)}
    check_drawable(device["tiles_per_ipu"])
    # Most of memory is the same from one step to the next, so each holding is stored once.
    holdings = {id(held.contents): held for step in steps for held in step.holdings}
    number = {key: at for at, key in enumerate(holdings)}
    run = {
        "device": device,
        "holdings": [_holding(held) for held in holdings.values()],
        "steps": [_step(step, number) for step in steps],
    }
    templates = jinja2.Environment(loader=jinja2.PackageLoader("ipusim.watch", "."), autoescape=True)
    return templates.get_template("page.html").render(model=profile["model"], device=device, run=run)


def _boxes(layout: Layout) -> list[list[Any]]:
    layout = layout.without_empty_boxes()
    return [list(box) for box in zip(layout.tile.tolist(), layout.lo.T.tolist(), layout.hi.T.tolist(), strict=True)]


def _where(region: Region, shape: Shape) -> str:
    """Axes of size 1 are the compiler's bookkeeping, and are left out."""
    return spelt(tuple(part for part, size in zip(region, shape, strict=True) if size > 1))


def _holding(held: Holding) -> dict[str, Any]:
    layout = held.contents.placed.layout
    pieces = {tile: held.pieces(tile) for tile in np.flatnonzero(layout.elements).tolist()}
    return {
        "name": held.name,
        "ipu": held.ipu,
        "shape": layout.shape,
        "boxes": _boxes(layout),
        "tiles": {tile: _share(own, layout.shape) for tile, own in pieces.items()},
    }


def _share(pieces: list[Piece], shape: Shape) -> dict[str, Any]:
    def text(piece: Piece) -> str:
        values = np.atleast_1d(piece.values.squeeze())
        values = values if values.dtype.kind in "biu" else values.astype(float)
        return f"{_where(piece.region, shape)}\n{np.array2string(values, 44, 2, True, threshold=24, edgeitems=2)}"

    return {
        "bytes": sum(piece.bytes for piece in pieces),
        "where": _where(pieces[0].region, shape) + f" and {len(pieces) - 1} more" * (len(pieces) > 1),
        "values": "\n".join(map(text, pieces[:_PIECES_SHOWN])) + "\n..." * (len(pieces) > _PIECES_SHOWN),
    }


def _step(step: Snapshot, number: dict[int, int]) -> dict[str, Any]:
    flows: dict[tuple[int, int], int] = defaultdict(int)
    hearers: dict[tuple[str, int], list[int]] = defaultdict(list)
    for delivery in step.deliveries:
        for move in delivery.moves:
            flows[move.source, move.destination] += move.bytes
            what = f"{move.name} {_where(move.region, delivery.home.shape)}, {words.size(move.bytes)}"
            hearers[what, move.source].append(move.destination)
    lines = [
        f"{what}: tile {source} to tile{'s' * (len(tiles) > 1)} {', '.join(map(str, tiles))}"
        for (what, source), tiles in hearers.items()
    ]
    return {
        **{key: getattr(step, key) for key in ("kind", "op", "ipu", "cycles", "summary")},
        "busy": step.tile_cycles.tolist(),
        "held": [number[id(held.contents)] for held in step.holdings],
        "reads": [number[id(held.contents)] for held in step.holdings if held.buffer in step.reads],
        "writes": [number[id(held.contents)] for held in step.holdings if held.buffer in step.writes],
        "flows": [[*pair, size] for pair, size in flows.items()],
        "moves": lines[:_MOVES_SHOWN] + [f"and {len(lines) - _MOVES_SHOWN:,} more"] * (len(lines) > _MOVES_SHOWN),
        "deliveries": [
            {"name": x.name, "shape": x.home.shape, "home": _boxes(x.home), "needed": _boxes(x.needed)}
            for x in step.deliveries
        ],
    }
