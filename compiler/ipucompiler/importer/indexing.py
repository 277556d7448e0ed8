"""Converters for ops that pick, place, order or mask elements by position."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from ipucompiler.builder import Builder, resized
from ipucompiler.formats import FLOAT, INDEX, is_float, widened
from ipucompiler.graph import Tensor
from ipucompiler.importer.model_files import dtype_of
from ipucompiler.importer.nodes import Node, checked_axis, converter
from ipucompiler.importer.reductions import arg_extreme, positions_along
from ipucompiler.importer.shapes import take

_LONGEST_SORT = 2048
"""TopK cuts a longer lane into blocks."""


def _position(b: Builder, indices: Tensor, size: int) -> Tensor:
    return b.op("Position", indices, size=size, where=str(b.origin))


def flat_positions(b: Builder, coordinates: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
    """Where the coordinates, which broadcast together, lie in a row-major block of these sizes."""
    return reduce(b.add, (b.scale(at, math.prod(sizes[axis + 1 :])) for axis, at in enumerate(coordinates)))


def _take_along(b: Builder, x: Tensor, indices: Tensor, axis: int) -> Tensor:
    if indices.rank != x.rank:
        raise ValueError(f"its data has {x.rank} dimensions, and its indices have {indices.rank}")
    for other in range(x.rank):
        x = x if other == axis else b.slice(x, other, 0, indices.shape[other])
    return b.op("TakeAlong", x, indices, axis=axis)


@converter("GatherElements")
def gather_elements(b: Builder, node: Node) -> Tensor:
    x, indices = node.inputs
    return _take_along(b, x, indices, node.axis(0))


def _put(b: Builder, x: Tensor, indices: Tensor, updates: Tensor, axis: int, reduction: str) -> Tensor:
    if reduction != "mean":
        return b.op("PutAlong", x, indices, updates, axis=axis, reduction=reduction)
    wide = widened(x.dtype) if is_float(x.dtype) else INDEX
    total = _put(b, b.cast(x, wide), indices, b.cast(updates, wide), axis, "add")
    count = _put(b, b.full(x.shape, 1, wide), indices, b.full(updates.shape, 1, wide), axis, "add")
    # An integer mean rounds down, where Div rounds towards zero.
    return b.cast(b.div(total if is_float(wide) else b.sub(total, b.op("Mod", total, count)), count), x.dtype)


@converter("ScatterElements", "Scatter")
def scatter_elements(b: Builder, node: Node) -> Tensor:
    (x, indices, updates), axis = node.inputs, node.axis(0)

    def within(x: Tensor) -> Tensor:
        """The indices may cover only the first lanes."""
        for other, size in enumerate(indices.shape):
            if other != axis and size < x.shape[other]:
                return b.concat([within(b.slice(x, other, 0, size)), b.slice(x, other, size, None)], other)
        return _put(b, x, indices, updates, axis, node.attr("reduction", "none"))

    return within(x)


def _rows_named(b: Builder, x: Tensor, indices: Tensor, batch_axes: int = 0) -> tuple[Tensor, Tensor]:
    """`x` as a table, and the row that each tuple on the last axis of `indices` names."""
    depth = batch_axes + indices.shape[-1]
    if depth > x.rank or indices.shape[:batch_axes] != x.shape[:batch_axes] or batch_axes >= indices.rank:
        raise ValueError(f"indices of shape {list(indices.shape)} do not fit data of shape {list(x.shape)}")
    coordinates = [positions_along(b, indices, axis) for axis in range(batch_axes)]
    coordinates += [_position(b, b.slice(indices, -1, at, at + 1), n) for at, n in enumerate(x.shape[batch_axes:depth])]
    rows = flat_positions(b, coordinates, x.shape[:depth]) if coordinates else b.constant(0, INDEX)
    return b.flatten(x, depth), b.flatten(b.expand(rows, (*indices.shape[:-1], 1)))


@converter("GatherND")
def gather_tuples(b: Builder, node: Node) -> Tensor:
    (x, indices), batch_axes = node.inputs, node.attr("batch_dims", 0)
    table, rows = _rows_named(b, x, indices, batch_axes)
    return b.reshape(take(b, table, 0, rows), (*indices.shape[:-1], *x.shape[batch_axes + indices.shape[-1] :]))


@converter("ScatterND")
def scatter_tuples(b: Builder, node: Node) -> Tensor:
    (x, indices, updates), reduction = node.inputs, node.attr("reduction", "none")
    table, rows = _rows_named(b, x, indices)
    updates = b.reshape(updates, (rows.size, table.shape[1]))
    if reduction == "add" and x.dtype.kind != "b":
        result = b.add(table, b.op("ScatterAdd", rows, updates, rows=table.shape[0]))
    else:
        result = _put(b, table, b.reshape(rows, (rows.size, 1)), updates, 0, reduction)
    return b.reshape(result, x.shape)


@converter("TensorScatter")
def update_cache(b: Builder, node: Node) -> Tensor:
    cache, update, axis = node.inputs[0], node.inputs[1], node.axis(-2)
    positions = positions_along(b, update, axis)
    if starts := node.input(2):
        positions = b.add(positions, b.reshape(starts, resized((1,) * cache.rank, 0, starts.size)))
    if node.attr("mode") == "circular":
        positions = b.op("Mod", positions, cache.shape[axis])
    return b.op("PutAlong", cache, positions, update, axis=axis, reduction="none")


def _top_positions(b: Builder, x: Tensor, axis: int, k: int, largest: bool) -> Tensor:
    """A long lane is cut into blocks, so that many tiles share it. The best of each block go on to a second round."""
    length = x.shape[axis]
    block = max(8 * k, math.isqrt(length * k))
    if length <= max(_LONGEST_SORT, 2 * block) or not k:
        return b.op("TopPositions", x, axis=axis, k=k, largest=largest)
    blocks, before, after = length // block, x.shape[:axis], x.shape[axis + 1 :]
    cut = b.reshape(b.slice(x, axis, 0, blocks * block), (*before, blocks, block, *after))
    best = _top_positions(b, cut, axis + 1, k, largest)
    values = b.reshape(_take_along(b, cut, best, axis + 1), (*before, blocks * k, *after))
    places = b.reshape(b.add(best, b.mul(positions_along(b, cut, axis), block)), values.shape)
    if length % block:
        rest = b.slice(x, axis, blocks * block, None)
        values = b.concat([values, rest], axis)
        places = b.concat([places, b.expand(b.add(positions_along(b, rest, axis), blocks * block), rest.shape)], axis)
    return _take_along(b, places, _top_positions(b, values, axis, k, largest), axis)


@converter("TopK")
def top_k(b: Builder, node: Node) -> list[Tensor]:
    x, axis, k = node.inputs[0], node.axis(-1), np.asarray(node.setting("k", 1)).item()
    if not 0 <= k <= x.shape[axis]:
        raise ValueError(f"k is {k}, on an axis of size {x.shape[axis]}")
    positions = _top_positions(b, x, axis, k, bool(node.attr("largest", 1)))
    return [_take_along(b, x, positions, axis), positions]


@converter("CumSum", "CumProd")
def running_total(b: Builder, node: Node) -> Tensor:
    x, step = node.inputs[0], -1 if node.attr("reverse") else 1
    axis = checked_axis(np.asarray(node.setting("axis", 1)).item(), x.rank)
    x = b.slice(x, axis, None, None, step)
    if node.attr("exclusive") and x.size:
        x = b.pad(b.slice(x, axis, 0, -1), axis, 1, 0, int(node.type == "CumProd"))
    return b.slice(b.op(node.type, x, axis=axis), axis, None, None, step)


def _diagonal_numbers(b: Builder, x: Tensor) -> Tensor:
    """Column less row."""
    if x.rank < 2:
        raise ValueError("it takes matrices")
    return b.sub(positions_along(b, x, x.rank - 1), positions_along(b, x, x.rank - 2))


@converter("Trilu")
def triangle(b: Builder, node: Node) -> Tensor:
    x, k = node.inputs[0], node.input(1)
    side = "GreaterOrEqual" if node.attr("upper", 1) else "LessOrEqual"
    return b.op("Where", b.op(side, _diagonal_numbers(b, x), b.reshape(k, ()) if k else 0), x, 0)


@converter("EyeLike")
def eye(b: Builder, node: Node) -> Tensor:
    x = node.inputs[0]
    dtype = dtype_of(node.attrs["dtype"], f"the result of {b.origin}") if "dtype" in node.attrs else x.dtype
    return b.cast(b.op("Equal", _diagonal_numbers(b, x), node.attr("k", 0)), dtype)


@converter("OneHot")
def one_hot(b: Builder, node: Node) -> Tensor:
    (indices, _, values), depth = node.inputs, int(np.asarray(node.setting("depth", 1)).item())
    axis = node.axis(-1, indices.rank + 1)
    indices = b.reshape(b.cast(indices, INDEX), (*indices.shape[:axis], 1, *indices.shape[axis:]))
    if node.opset >= 11:
        indices = b.op("Where", b.op("Less", indices, 0), b.add(indices, depth), indices)
    classes = positions_along(b, b.tensor("classes", resized(indices.shape, axis, depth), FLOAT), axis)
    off, on = (b.reshape(b.slice(values, 0, at, at + 1), ()) for at in range(2))
    return b.op("Where", b.op("Equal", indices, classes), on, off)


@converter("Hardmax")
def hardmax(b: Builder, node: Node) -> Tensor:
    x = node.inputs[0]
    rows, axis = (x, node.axis(-1)) if node.opset >= 13 else (b.flatten(x, node.axis(min(1, x.rank - 1))), 1)
    is_first_largest = b.op("Equal", positions_along(b, rows, axis), arg_extreme(b, rows, axis))
    return b.reshape(b.cast(is_first_largest, x.dtype), x.shape)


@converter("ReverseSequence")
def reverse_sequences(b: Builder, node: Node) -> Tensor:
    (x, lengths), time_axis = node.inputs, checked_axis(node.attr("time_axis", 0), 2)
    if checked_axis(node.attr("batch_axis", 1), 2) == time_axis:
        raise ValueError("its batch_axis and time_axis are the same")
    lengths = b.reshape(b.cast(lengths, INDEX), resized((1,) * x.rank, 1 - time_axis, lengths.size))
    times = positions_along(b, x, time_axis)
    sources = b.op("Where", b.op("Less", times, lengths), b.sub(b.sub(lengths, 1), times), times)
    return b.op("TakeAlong", x, sources, axis=time_axis)


@converter("DepthToSpace", "SpaceToDepth")
def pixel_shuffle(b: Builder, node: Node) -> Tensor:
    x, block, is_depth_first = node.inputs[0], node.attrs["blocksize"], node.attr("mode", "DCR") == "DCR"
    (batch, channels, height, width), area = x.shape, block * block
    # Takes the depth's three axes and the field to [channel, row, row in block, column, column in block].
    to_space = (0, 3, 4, 1, 5, 2) if is_depth_first else (0, 1, 4, 2, 5, 3)
    if node.type == "DepthToSpace":
        depth = (block, block, channels // area) if is_depth_first else (channels // area, block, block)
        moved = b.transpose(b.reshape(x, (batch, *depth, height, width)), to_space)
        return b.reshape(moved, (batch, channels // area, height * block, width * block))
    blocks = b.reshape(x, (batch, channels, height // block, block, width // block, block))
    moved = b.transpose(blocks, np.argsort(to_space).tolist())
    return b.reshape(moved, (batch, channels * area, height // block, width // block))
