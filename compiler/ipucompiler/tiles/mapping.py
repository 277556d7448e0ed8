"""Ways to spread a tensor over the tiles."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from ipucompiler.formats import VECTOR_BYTES
from ipucompiler.graph import Shape
from ipucompiler.tiles.layout import Intervals, Layout, ceil_div, remember
from ipucompiler.tiles.views import reshaped

MIN_TILE_BYTES = 128
"""Less than this on a tile is not worth the vertex that would work on it."""


@remember
def linear(shape: Shape, element_bytes: int, num_tiles: int, first_tile: int = 0) -> Layout:
    """Consecutive runs of whole vectors, on the fewest tiles that give the smallest largest share."""
    size, grain = math.prod(shape), VECTOR_BYTES // element_bytes
    grains = max(ceil_div(size, grain), 1)
    worthwhile_tiles = max(1, grains // (MIN_TILE_BYTES // VECTOR_BYTES))
    used = ceil_div(grains, ceil_div(grains, min(num_tiles, worthwhile_tiles)))
    edges = np.minimum(np.arange(used + 1) * grains // used * grain, size)
    flat = Layout.of((size,), num_tiles, (np.arange(used) + first_tile) % num_tiles, [(edges[:-1], edges[1:])])
    layout = reshaped(flat, shape)
    assert layout is not None, "splitting an axis always works"
    return layout


def share(interval: Intervals, part: np.ndarray | int, parts: int, grain: int = 1) -> Intervals:
    """Part number `part` of an interval that is cut into `parts` nearly equal runs of whole grains."""
    lo, hi = interval
    grains = ceil_div(hi - lo, grain)
    start, end = (np.minimum(lo + ceil_div(edge * grains, parts) * grain, hi) for edge in (part, part + 1))
    return start, end


def whole(size: int) -> Intervals:
    return np.zeros(1, np.int64), np.full(1, size)


@lru_cache(maxsize=4096)
def useful_splits(grains: int, most: int) -> np.ndarray:
    """The numbers of parts, up to `most`, at which the largest part shrinks."""
    parts = np.arange(1, max(min(grains, most), 1) + 1)
    return parts[np.diff(ceil_div(grains, parts), prepend=-1) != 0]


def combine(left: np.ndarray, right: np.ndarray, most: int) -> np.ndarray:
    """Every pair of a column of splits from each side whose product is at most `most`."""
    i, j = np.nonzero(left.prod(axis=0)[:, None] <= most // right.prod(axis=0))
    return np.concatenate([left.take(i, axis=1), right.take(j, axis=1)])


def pareto(cost: np.ndarray, other_cost: np.ndarray, *tie_breaks: np.ndarray) -> np.ndarray:
    """Indices of the points that no other beats on both costs, by rising `cost`."""
    order = np.lexsort((*tie_breaks, other_cost, cost))
    best_so_far = np.minimum.accumulate(other_cost[order])
    return order[np.diff(best_so_far, prepend=np.inf) < 0]


@lru_cache(maxsize=4096)
def best_splits(sizes: Shape, most: int) -> Shape:
    """Splits for each axis, into at most `most` boxes, with the smallest largest box. Outer axes go first."""
    splits = np.ones((0, 1), np.int64)
    for axis, size in enumerate(sizes):
        splits = combine(splits, useful_splits(size, most)[None], most)
        largest = ceil_div(np.array(sizes[: axis + 1])[:, None], splits).prod(axis=0)
        splits = splits[:, pareto(splits.prod(axis=0), largest, splits[-1])]
    return tuple(splits[:, -1].tolist())


def subdivide(axes: Sequence[Intervals], member: np.ndarray, splits: Shape) -> list[Intervals]:
    """Each member's piece of its box, when the box is cut into a grid. Members past the grid get nothing."""
    if not axes:
        return []
    inside = member < math.prod(splits)
    coordinates = np.unravel_index(member * inside, splits)
    pieces = [share(interval, at, parts) for interval, at, parts in zip(axes, coordinates, splits, strict=True)]
    pieces[0] = pieces[0][0], np.where(inside, pieces[0][1], pieces[0][0])
    return pieces


@remember
def grid(shape: Shape, splits: Shape, num_tiles: int) -> Layout:
    tile = np.arange(math.prod(splits))
    return Layout.of(shape, num_tiles, tile, subdivide([whole(size) for size in shape], tile, splits))


def even_splits(shape: Shape, num_tiles: int, min_elements: int = 1, unsplit: Sequence[int] = ()) -> Shape:
    """Splits that use as many tiles as can each have `min_elements`."""
    sizes = tuple(1 if axis in unsplit else size for axis, size in enumerate(shape))
    return best_splits(sizes, min(num_tiles, max(1, math.prod(shape) // min_elements)))


def even_grid(shape: Shape, num_tiles: int, min_elements: int = 1, unsplit: Sequence[int] = ()) -> Layout:
    return grid(shape, even_splits(shape, num_tiles, min_elements, unsplit), num_tiles)
