"""The same elements on the same tiles, seen through a transpose, slice, concatenation or reshape."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np

from ipucompiler.graph import Shape
from ipucompiler.tiles.layout import Layout, ceil_div, join, ranks_within, remember

_BOXES_PER_TILE = 12
"""A view more fragmented than this is copied into a plain layout instead."""


def _too_many(boxes: int, layout: Layout) -> bool:
    return boxes > max(_BOXES_PER_TILE * layout.num_tiles, 256)


@remember
def transposed(layout: Layout, perm: tuple[int, ...]) -> Layout:
    order = list(perm)
    shape = tuple(layout.shape[axis] for axis in perm)
    return Layout(shape, layout.num_tiles, layout.tile, layout.lo[order], layout.hi[order])


@remember
def sliced(layout: Layout, ranges: tuple[range, ...]) -> Layout:
    axes = []
    for (lo, hi), kept in zip(layout.axes(), ranges, strict=True):
        # Distances from the first kept element, in the direction of the step.
        near, far = (lo - kept.start, hi - kept.start) if kept.step > 0 else (kept.start + 1 - hi, kept.start + 1 - lo)
        start, end = (np.clip(ceil_div(distance, abs(kept.step)), 0, len(kept)) for distance in (near, far))
        axes.append((start, end))
    return layout.with_axes([len(kept) for kept in ranges], axes).without_empty_boxes()


@remember
def concatenated(layouts: tuple[Layout, ...], axis: int) -> Layout | None:
    if _too_many(sum(map(len, layouts)), layouts[0]):
        return None
    return stacked(layouts, axis)


def stacked(layouts: Sequence[Layout], axis: int) -> Layout:
    starts = [0, *accumulate(layout.shape[axis] for layout in layouts)]
    shape = (*layouts[0].shape[:axis], starts.pop(), *layouts[0].shape[axis + 1 :])
    whole = join(shape, layouts)
    offsets = np.repeat(starts, [len(layout) for layout in layouts])
    whole.lo[axis] += offsets
    whole.hi[axis] += offsets
    return whole


@remember
def reshaped(layout: Layout, shape: Shape) -> Layout | None:
    """None if the boxes would shatter."""
    if 0 in shape:
        return Layout.of(shape, layout.num_tiles, np.zeros(0, np.int64), [])
    layout = layout.without_empty_boxes()
    current = layout.with_axes(
        [size for size in layout.shape if size > 1],
        [interval for interval, size in zip(layout.axes(), layout.shape, strict=True) if size > 1],
    )
    wanted = [size for size in shape if size > 1]
    for axis, size in enumerate(wanted):
        while current.shape[axis] % size:
            merged = _merge_with_next(current, axis)
            if merged is None:
                return None
            current = merged
        if current.shape[axis] > size:
            current = split_axis(current, axis, size)
    kept = iter(current.axes())
    whole = (np.zeros(1, np.int64), np.ones(1, np.int64))
    return current.with_axes(shape, [next(kept) if size > 1 else whole for size in shape])


def _merge_with_next(layout: Layout, axis: int) -> Layout | None:
    """A box that holds only part of the inner axis becomes one box for each of its rows."""
    inner = layout.shape[axis + 1]
    whole_rows = layout.extents[axis + 1] == inner
    counts = np.where(whole_rows, 1, layout.extents[axis])
    if _too_many(int(counts.sum()), layout):
        return None
    index, row = ranks_within(counts)
    pieces = layout.select(index)
    first_row = pieces.lo[axis] + row
    last_row = np.where(whole_rows[index], pieces.hi[axis] - 1, first_row)
    axes = pieces.axes()
    axes[axis : axis + 2] = [(first_row * inner + pieces.lo[axis + 1], last_row * inner + pieces.hi[axis + 1])]
    return pieces.with_axes((*layout.shape[:axis], layout.shape[axis] * inner, *layout.shape[axis + 2 :]), axes)


def split_axis(layout: Layout, axis: int, outer: int) -> Layout:
    """An interval becomes up to three boxes: the end of a row, some whole rows, and the start of a row."""
    inner = layout.shape[axis] // outer
    shape = (*layout.shape[:axis], outer, inner, *layout.shape[axis + 1 :])
    start, end = layout.lo[axis], layout.hi[axis]
    body_start = np.minimum(ceil_div(start, inner) * inner, end)
    body_end = np.maximum(end // inner * inner, body_start)

    def pieces() -> Iterator[Layout]:
        for lo, hi in (start, body_start), (body_start, body_end), (body_end, end):
            present = np.flatnonzero(hi > lo)
            first, last, part = lo[present], hi[present] - 1, layout.select(present)
            axes = part.axes()
            axes[axis : axis + 1] = [(first // inner, last // inner + 1), (first % inner, last % inner + 1)]
            yield part.with_axes(shape, axes)

    return join(shape, list(pieces()))


def reshaped_axis(old: Shape, new: Shape, axis: int) -> int | None:
    """The axis of the new shape along which neighbours on `axis` of the old shape still lie."""
    stride = math.prod(old[axis + 1 :])
    return next((at for at in range(len(new)) if math.prod(new[at + 1 :]) <= stride and new[at] > 1), None)
