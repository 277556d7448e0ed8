"""Converters for ops that read an image at places known only at run time."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import product

import numpy as np

from ipucompiler.builder import Builder
from ipucompiler.formats import INDEX, is_float, widened
from ipucompiler.graph import Tensor
from ipucompiler.importer.indexing import flat_positions
from ipucompiler.importer.nodes import Node, converter
from ipucompiler.importer.products import matmul
from ipucompiler.importer.reductions import per_channel, positions_along
from ipucompiler.importer.shapes import take
from ipucompiler.importer.windows import sliding_windows, tap_coordinates

_CUBIC_A = -0.75


def _reflected(b: Builder, at: Tensor, size: int, aligns_corners: bool) -> Tensor:
    """The mirrors stand at the centres of the outer pixels, or at their edges."""
    start, span = (0, size - 1) if aligns_corners else (-0.5, size)
    return b.sub(start + span, b.op("Abs", b.sub(b.op("Mod", b.sub(at, start), 2 * span or 1), span)))


def _cubic_weight(b: Builder, distance: Tensor, is_near: bool) -> Tensor:
    a = _CUBIC_A
    first, *coefficients = (a + 2, -(a + 3), 0, 1) if is_near else (a, -5 * a, 8 * a, -4 * a)
    return reduce(
        lambda total, term: b.add(b.mul(total, distance), term), coefficients, b.constant(first, distance.dtype)
    )


def _taps(
    b: Builder, at: Tensor, size: int, mode: str, padding: str, aligns_corners: bool
) -> list[tuple[Tensor, Tensor]]:
    """Along one axis: the pixels that a place reads, and their weights."""

    def folded(at: Tensor) -> Tensor:
        return _reflected(b, at, size, aligns_corners) if padding == "reflection" else at

    if mode == "nearest":
        taps = [(b.op("Round", folded(at)), b.constant(1, at.dtype))]
    else:
        floor, taps = b.op("Floor", at), []
        fraction = b.sub(at, floor)
        for step in range(-1, 3) if mode == "cubic" else range(2):
            distance = b.sub(step, fraction) if step > 0 else b.sub(fraction, step)
            weight = _cubic_weight(b, distance, step in (0, 1)) if mode == "cubic" else b.sub(1, distance)
            taps.append((folded(b.add(floor, step)), weight))
    inside = []
    for pixel, weight in taps:
        clipped = b.op("Where", b.op("IsNaN", pixel), 0, b.op("Clip", pixel, 0, size - 1))
        weight = b.op("Where", b.op("Equal", clipped, pixel), weight, 0) if padding == "zeros" else weight
        inside.append((b.cast(clipped, INDEX), weight))
    return inside


def _sample(
    b: Builder, x: Tensor, places: Sequence[Tensor], mode: str = "linear", padding: str = "zeros", aligns: bool = True
) -> Tensor:
    """x[batch, channel, *field] at one coordinate[batch, point] for each axis gives [batch, point, channel]."""
    field, shape = x.shape[2:], places[0].shape
    table, image = b.flatten(b.move_axis(x, 1, -1), x.rank - 1), positions_along(b, places[0], 0)

    def corner(taps: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
        pixels, weights = zip(*taps, strict=True)
        rows = b.flatten(flat_positions(b, [image, *pixels], (x.shape[0], *field)))
        weight = b.cast(b.expand(reduce(b.mul, weights), shape), x.dtype)
        return b.mul(b.reshape(take(b, table, 0, rows), (*shape, x.shape[1])), b.reshape(weight, (*shape, 1)))

    taps = [_taps(b, at, size, mode, padding, aligns) for at, size in zip(places, field, strict=True)]
    return reduce(b.add, map(corner, product(*taps)))


@converter("GridSample")
def grid_sample(b: Builder, node: Node) -> Tensor:
    (x, grid), aligns_corners = node.inputs, node.attr("align_corners", 0)
    mode, padding = node.attr("mode", "linear").removeprefix("bi"), node.attr("padding_mode", "zeros")
    if mode not in ("nearest", "linear", "cubic") or padding not in ("zeros", "border", "reflection"):
        raise ValueError(f"there is no mode {mode!r} with padding {padding!r}")
    if (grid.rank, grid.shape[0], grid.shape[-1]) != (x.rank, x.shape[0], x.rank - 2):
        raise ValueError(f"a grid of shape {list(grid.shape)} does not fit an input of shape {list(x.shape)}")
    places, wide = [], b.cast(grid, widened(grid.dtype))
    # The grid lists the last axis first, and runs from -1 to 1.
    for column, size in zip(reversed(range(x.rank - 2)), x.shape[2:], strict=True):
        at = b.add(b.flatten(b.slice(wide, -1, column, column + 1), 1), 1)
        places.append(b.mul(at, (size - 1) / 2) if aligns_corners else b.sub(b.mul(at, size / 2), 0.5))
    values = _sample(b, x if is_float(x.dtype) else b.cast(x, wide.dtype), places, mode, padding, aligns_corners)
    return b.cast(b.reshape(b.move_axis(values, 2, 1), (*x.shape[:2], *grid.shape[1:-1])), x.dtype)


@converter("DeformConv")
def deformable_convolution(b: Builder, node: Node) -> Tensor:
    """The shifted taps are sampled into columns, which the weights then multiply."""
    (x, w, offsets), bias, mask = node.inputs[:3], node.input(3), node.input(4)
    windows, groups, sets = (
        sliding_windows(node, x.shape[2:], w.shape[2:])[0],
        node.attr("group", 1),
        node.attr("offset_group", 1),
    )
    outputs = [window.outputs for window in windows]
    images, taps, points = x.shape[0] * sets, math.prod(w.shape[2:]), math.prod(outputs)
    offsets = b.reshape(b.cast(offsets, widened(x.dtype)), (images, taps, len(windows), points))
    places = [
        b.add(b.flatten(b.slice(offsets, 2, axis, axis + 1), 1), b.constant(regular.ravel(), offsets.dtype))
        for axis, regular in enumerate(np.broadcast_arrays(*tap_coordinates(windows)))
    ]
    columns = _sample(b, b.reshape(x, (images, x.shape[1] // sets, *x.shape[2:])), places)
    columns = b.mul(columns, b.reshape(mask, (images, taps * points, 1))) if mask else columns
    columns = b.reshape(b.move_axis(columns, 2, 1), (x.shape[0], groups, w.shape[1] * taps, points))
    result = matmul(b, b.reshape(w, (groups, w.shape[0] // groups, w.shape[1] * taps)), columns)
    result = b.reshape(result, (x.shape[0], w.shape[0], *outputs))
    return b.add(result, per_channel(b, bias, result)) if bias else result
