"""Converters for the ai.graphcore ops that move, choose or order elements."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from ipucompiler.builder import Builder, Operand, resized
from ipucompiler.formats import BOOL, INDEX, is_float
from ipucompiler.graph import Tensor
from ipucompiler.importer.graphcore import graphcore
from ipucompiler.importer.nodes import Node, as_onnx, checked_axis
from ipucompiler.importer.reductions import positions_along
from ipucompiler.importer.shapes import slice_, take

_INT32 = np.dtype(np.int32)
_SCATTER_REDUCTIONS = {"Sum": "add", "Mul": "mul", "Max": "max", "Min": "min", "None": "none"}

graphcore("Slice")(slice_)


@graphcore("DepthToSpace")
def depth_to_space(b: Builder, node: Node) -> list[Tensor]:
    settings = {"blocksize": node.attrs["blocksize"], "mode": node.attr("mode", "DCR")}
    return as_onnx(b, node, "DepthToSpace", node.inputs[0], **settings)


@graphcore("Reverse")
def reverse(b: Builder, node: Node) -> Tensor:
    x = node.inputs[0]
    for axis in node.attr("dimensions", ()):
        x = b.slice(x, checked_axis(axis, x.rank), None, None, -1)
    return x


@graphcore("Subsample")
def subsample(b: Builder, node: Node) -> Tensor:
    x = node.inputs[0]
    for axis, stride in enumerate(node.attrs["strides"]):
        x = b.slice(x, checked_axis(axis, x.rank), None, None, stride)
    return x


def _window(b: Builder, node: Node) -> Iterator[tuple[int, int, Tensor]]:
    """Each axis of a dynamic op's window, with its size and its start. A window wraps around the end of its axis."""
    x, starts, axes = node.inputs[0], node.inputs[1], node.attrs["axes"]
    if starts.size != len(axes):
        raise ValueError(f"it has {len(axes)} axes, but its index tensor has {starts.size} elements")
    starts = b.reshape(b.cast(starts, INDEX), (len(axes),))
    for at, (axis, size) in enumerate(zip(axes, node.attrs["sizes"], strict=True)):
        axis = checked_axis(axis, x.rank)
        if not 0 < size <= x.shape[axis]:
            raise ValueError(f"a window of size {size} does not fit an axis of size {x.shape[axis]}")
        yield axis, size, b.slice(starts, 0, at, at + 1)


@graphcore("DynamicSlice")
def dynamic_slice(b: Builder, node: Node) -> Tensor:
    """A third input only gives the shape of the result."""
    x, like = node.inputs[0], node.input(2)
    for axis, size, start in _window(b, node):
        x = take(b, x, axis, b.op("Mod", b.add(b.constant(np.arange(size), INDEX), start), x.shape[axis]))
    return b.reshape(x, like.shape) if like else x


@graphcore("DynamicUpdate", "DynamicAdd", "DynamicZero")
def dynamic_update(b: Builder, node: Node) -> Tensor:
    x, patch, window = node.inputs[0], node.input(2), list(_window(b, node))
    if patch:
        sizes = {axis: size for axis, size, _ in window}
        patch = b.reshape(patch, [sizes.get(axis, size) for axis, size in enumerate(x.shape)])
    inside = None
    for axis, size, start in window:
        offsets = b.op("Mod", b.sub(positions_along(b, x, axis), start), x.shape[axis])
        along = b.op("Less", offsets, size)
        inside = b.op("And", inside, along) if inside else along
        if patch and size > 1:
            patch = take(b, patch, axis, b.reshape(b.op("Min", offsets, size - 1), (offsets.size,)))
    assert inside, "ONNX has no empty attributes, so there is an axis"
    return b.op("Where", inside, b.add(x, patch) if patch and node.type == "DynamicAdd" else patch or 0, x)


def _copy_runs(b: Builder, source: Tensor, rows: int, rest: Operand, runs: Sequence[Tensor]) -> Tensor:
    """Copies runs of rows, given as lengths, source offsets and destination offsets. Other rows come from `rest`."""
    lengths, sources, destinations = (b.reshape(b.cast(run, INDEX), (run.size,)) for run in runs)
    within = b.sub(b.constant(np.arange(rows)[:, None], INDEX), destinations)
    inside = b.op("And", b.op("GreaterOrEqual", within, 0), b.op("Less", within, lengths))
    origin = b.reduce("ReduceMax", b.op("Where", inside, b.add(within, sources), -1), [1])
    is_copied = b.reshape(b.op("GreaterOrEqual", origin, 0), resized((1,) * source.rank, 0, rows))
    return b.op("Where", is_copied, take(b, source, 0, b.reshape(origin, (rows,))), rest)


@graphcore("SequenceSlice")
def sequence_slice(b: Builder, node: Node) -> Tensor:
    source, destination, *runs = node.inputs
    return _copy_runs(b, source, destination.shape[0], 0 if node.attr("zeroUnused") else destination, runs)


@graphcore("PackedDataBlock")
def packed_data_block(b: Builder, node: Node) -> Tensor:
    """Pads packed sequences to one length, runs the callback on a few at a time, and packs what it returns."""
    *packed, result_offsets, result_lengths = node.inputs
    count, batch = result_offsets.size, node.attrs["callbackBatchSize"]
    if batch < 1 or count % batch:
        raise ValueError(f"callbackBatchSize {batch} does not divide the {count} sequences")

    def starts(length: int) -> Tensor:
        return b.constant(np.arange(count) * length, INDEX)

    padded = []
    for at, length in enumerate(node.attrs["maxSequenceLengths"]):
        data, offsets, lengths = packed[3 * at : 3 * at + 3]
        rows = _copy_runs(b, data, count * length, 0, [lengths, offsets, starts(length)])
        padded.append(b.reshape(rows, (count, length, *data.shape[1:])))
    groups = ([b.slice(x, 0, first, first + batch) for x in padded] for first in range(0, count, batch))
    results = b.concat([node.importer.inline(node.attrs["callback"], group, node.scope)[0] for group in groups], 0)
    rows = b.reshape(results, (count * results.shape[1], *results.shape[2:]))
    return _copy_runs(b, rows, node.attrs["resultSize"], 0, [result_lengths, starts(results.shape[1]), result_offsets])


@graphcore("GroupedGather")
def grouped_gather(b: Builder, node: Node) -> Tensor:
    """With several groups, the first axis of both inputs is the group, and the tables are stacked into one."""
    (x, indices), axis, groups = node.inputs, node.axis(0), node.attr("group_size", 1)
    if groups == 1:
        return as_onnx(b, node, "Gather", x, indices, axis=axis)[0]
    if axis == 0 or not x.shape[0] == indices.shape[0] == groups:
        raise ValueError(f"both inputs must have the {groups} groups on their first axis, and the axis must be another")
    tables = b.move_axis(x, axis, 1)
    rows = b.add(b.cast(indices, INDEX), b.mul(positions_along(b, indices, 0), x.shape[axis]))
    taken = take(b, b.reshape(tables, (groups * x.shape[axis], *tables.shape[2:])), 0, b.reshape(rows, (rows.size,)))
    taken = b.move_axis(b.reshape(taken, (groups, rows.size // groups, *tables.shape[2:])), 1, axis)
    return b.reshape(taken, (*x.shape[:axis], *indices.shape[1:], *x.shape[axis + 1 :]))


@graphcore("ScatterReduce")
def scatter_reduce(b: Builder, node: Node) -> Tensor:
    """Initial values take part in the reduction. Without them, what no index names is 0, or 1 for a product."""
    (source, indices, *initial), axis = node.inputs, node.axis(-1)
    reduction = _SCATTER_REDUCTIONS[node.attr("reduction", "Sum")]
    shape = resized(source.shape, axis, node.attrs["axis_size"])
    if node.attr("enable_index_broadcast", 1):
        aligned = (1,) * axis + indices.shape if indices.rank == 1 else indices.shape
        indices = b.expand(b.reshape(indices, aligned + (1,) * (source.rank - len(aligned))), source.shape)
    for at, size in enumerate(indices.shape):
        source = b.slice(source, at, 0, size)

    def scatter(start: Tensor, updates: Tensor, how: str) -> Tensor:
        return as_onnx(b, node, "ScatterElements", start, indices, updates, axis=axis, reduction=how)[0]

    if initial or reduction not in ("max", "min"):
        return scatter(initial[0] if initial else b.full(shape, reduction == "mul", source.dtype), source, reduction)
    bounds = (-np.inf, np.inf) if is_float(source.dtype) else (np.iinfo(source.dtype).min, np.iinfo(source.dtype).max)
    extremes = scatter(b.full(shape, bounds[reduction == "min"], source.dtype), source, reduction)
    is_named = scatter(b.full(shape, False, BOOL), b.full(source.shape, True, BOOL), "none")
    return b.op("Where", is_named, extremes, 0)


def _first(b: Builder, node: Node, x: Tensor, axis: int, count: int, largest: int) -> list[Tensor]:
    values, indices = as_onnx(b, node, "TopK", x, b.constant([count], INDEX), outputs=2, axis=axis, largest=largest)
    return [values, b.cast(indices, _INT32)]


@graphcore("Sort")
def sort(b: Builder, node: Node) -> list[Tensor]:
    x, axis = node.inputs[0], node.axis(-1)
    return _first(b, node, x, axis, x.shape[axis], node.attr("descending", 0))


@graphcore("ReduceMedian")
def median(b: Builder, node: Node) -> list[Tensor]:
    """The lower median, and its index among the reduced elements."""
    x = node.inputs[0]
    axes = sorted({checked_axis(axis, x.rank) for axis in node.attr("axes", range(x.rank))})
    kept = [axis for axis in range(x.rank) if axis not in axes]
    count = math.prod(x.shape[axis] for axis in axes)
    rows = b.reshape(b.transpose(x, [*kept, *axes]), (math.prod(x.shape[axis] for axis in kept), count))
    shape = [size if at in kept else 1 for at, size in enumerate(x.shape) if at in kept or node.attr("keepdims", 1)]
    return [b.reshape(b.slice(part, 1, -1, None), shape) for part in _first(b, node, rows, 1, (count + 1) // 2, 0)]


@graphcore("Bucketize")
def bucketize(b: Builder, node: Node) -> Tensor:
    x, boundaries = node.inputs
    # Asking "not below" puts NaN in the last bucket, as torch does.
    is_below = b.op("Less" if node.attr("right") else "LessOrEqual", b.reshape(x, (*x.shape, 1)), boundaries)
    return b.reshape(b.reduce("ReduceSum", b.cast(b.op("Not", is_below), _INT32), [-1]), x.shape)
