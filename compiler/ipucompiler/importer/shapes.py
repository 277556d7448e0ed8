"""Converters for constants, and for ops that rearrange, select or pad."""

import math
from itertools import accumulate

import numpy as np

from ipucompiler import folding, limits
from ipucompiler.builder import Builder
from ipucompiler.formats import FLOAT, INDEX
from ipucompiler.graph import Tensor
from ipucompiler.importer.nodes import Node, checked_axis, converter
from ipucompiler.tiles.layout import ceil_div


@converter("Constant")
def constant(b: Builder, node: Node) -> Tensor:
    given = [(name, value) for name, value in node.attrs.items() if not name.startswith("__")]
    if len(given) != 1:
        raise ValueError(f"it should have one value, and has {len(given)}")
    [(name, value)] = given
    if name == "value":
        return node.importer.stored_tensor(value)
    if name == "sparse_value":
        return node.importer.sparse_tensor(value)
    if not name.startswith(("value_float", "value_int")):
        raise ValueError(f"a tile cannot hold a {name}")
    return b.constant(value, FLOAT if name.startswith("value_float") else INDEX)


@converter("ConstantOfShape")
def constant_of_shape(b: Builder, node: Node) -> Tensor:
    fill = node.importer.stored_tensor(node.attrs["value"]) if "value" in node.attrs else b.constant(0, FLOAT)
    return b.expand(b.reshape(fill, ()), node.setting("shape", 0))


@converter("Shape")
def shape(b: Builder, node: Node) -> Tensor:
    return b.constant(node.inputs[0].shape[node.attr("start") : node.attr("end")], INDEX)


@converter("Size")
def size(b: Builder, node: Node) -> Tensor:
    return b.constant(node.inputs[0].size, INDEX)


@converter("Range")
def arange(b: Builder, node: Node) -> Tensor:
    start, limit, delta = (node.importer.value(tensor).item() for tensor in node.inputs)
    count, dtype = max(math.ceil((limit - start) / delta), 0), node.inputs[0].dtype
    steps = b.lazy_constant((count,), np.result_type(start, delta), lambda: start + np.arange(count) * delta)
    return b.cast(steps, dtype)


@converter("Reshape")
def reshape(b: Builder, node: Node) -> Tensor:
    x, sizes = node.inputs[0], list(node.setting("shape", 1))
    if not node.attr("allowzero"):
        if 0 in sizes[x.rank :]:
            raise ValueError(f"a 0 in the shape {sizes} copies a dimension that its input of rank {x.rank} lacks")
        sizes = [size or x.shape[axis] for axis, size in enumerate(sizes)]
    if -1 in sizes:
        sizes[sizes.index(-1)] = x.size // max(-math.prod(sizes), 1)
    return b.op("Reshape", x, shape=tuple(sizes))


@converter("Flatten")
def flatten(b: Builder, node: Node) -> Tensor:
    x, axis = node.inputs[0], node.attr("axis", 1)
    return b.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def _axes(node: Node, rank: int) -> list[int] | None:
    axes = node.setting("axes", 1)
    return None if axes is None else [checked_axis(axis, rank) for axis in np.ravel(axes).tolist()]


@converter("Squeeze")
def squeeze(b: Builder, node: Node) -> Tensor:
    x, axes = node.inputs[0], _axes(node, node.inputs[0].rank)
    return b.reshape(x, [size for axis, size in enumerate(x.shape) if (axis not in axes if axes else size != 1)])


@converter("Unsqueeze")
def unsqueeze(b: Builder, node: Node) -> Tensor:
    x = node.inputs[0]
    sizes = list(x.shape)
    for axis in sorted(_axes(node, x.rank + np.size(node.setting("axes", 1))) or ()):
        sizes.insert(axis, 1)
    return b.reshape(x, sizes)


@converter("Transpose")
def transpose(b: Builder, node: Node) -> Tensor:
    x = node.inputs[0]
    return b.op("Transpose", x, perm=tuple(node.attr("perm") or reversed(range(x.rank))))


@converter("Expand")
def expand(b: Builder, node: Node) -> Tensor:
    x = node.inputs[0]
    return b.expand(x, np.broadcast_shapes(x.shape, tuple(node.setting("shape", 1))))


@converter("Tile")
def tile(b: Builder, node: Node) -> Tensor:
    x, repeats = node.inputs[0], node.setting("repeats", 1)
    if len(repeats) != x.rank:
        raise ValueError(f"it has {len(repeats)} repeats for {x.rank} dimensions")
    pairs = list(zip(repeats, x.shape, strict=True))
    spaced = b.reshape(x, [length for _, size in pairs for length in (1, size)])
    return b.reshape(
        b.expand(spaced, [length for pair in pairs for length in pair]), [math.prod(pair) for pair in pairs]
    )


@converter("Concat")
def concat(b: Builder, node: Node) -> Tensor:
    parts = [x for x in node.inputs if x.size] or node.inputs
    return b.concat(parts, node.axis(1, parts[0].rank))


@converter("Slice")
def slice_(b: Builder, node: Node) -> Tensor:
    names = ("starts", "ends", "axes", "steps")
    starts, ends, axes, steps = (np.ravel(node.setting(name, at, [])).tolist() for at, name in enumerate(names, 1))
    x, axes, steps = node.inputs[0], axes or range(len(starts)), steps or [1] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise ValueError("its starts, ends, axes and steps differ in length")
    ranges = [range(size) for size in x.shape]
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        # Going backwards, ONNX clamps a start before the first element to it, where Python gives nothing.
        kept = range(x.shape[axis])[max(start, -x.shape[axis]) : end : step]
        ranges[axis] = kept if len(kept) > 1 else range(kept.start, kept.start + len(kept))
    return b.op("Slice", x, ranges=tuple(ranges))


@converter("Split")
def split(b: Builder, node: Node) -> list[Tensor]:
    x, axis, parts = node.inputs[0], node.axis(0), len(node.proto.output)
    sizes = node.setting("split", 1)
    if sizes and sum(sizes) != x.shape[axis]:
        raise ValueError(f"the sizes {sizes} do not add up to {x.shape[axis]}")
    edges = [0, *accumulate(sizes or [ceil_div(x.shape[axis], parts)] * parts)]
    return [b.slice(x, axis, edges[part], edges[part + 1]) for part in range(parts)]


@converter("Pad")
def pad(b: Builder, node: Node) -> Tensor:
    x, pads, mode = node.inputs[0], node.setting("pads", 1), node.attr("mode", "constant")
    fill = node.input(2)
    axes = node.setting("axes", 3) or range(x.rank)
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        axis = checked_axis(axis, x.rank)
        size = x.shape[axis] + before + after
        if size < 0:
            raise ValueError(
                f"the pads {before} and {after} take more than the {x.shape[axis]} elements of axis {axis}"
            )
        x = b.slice(x, axis, max(-before, 0), max(x.shape[axis] + min(after, 0), 0))
        before = min(max(before, 0), size)
        after = size - before - x.shape[axis]
        if mode == "constant":
            x = b.pad(x, axis, before, after, b.reshape(fill, ()) if fill and fill.size else node.attr("value", 0))
        elif before or after:
            if size > limits.AXIS_ELEMENTS:
                raise ValueError(f"axis {axis} would be past the limit of {limits.AXIS_ELEMENTS:,} for mode {mode!r}")
            x = take_known(b, x, axis, np.pad(np.arange(x.shape[axis]), (before, after), mode))
    return x


_MOST_SLICES = 16


def take_known(b: Builder, x: Tensor, axis: int, indices: np.ndarray) -> Tensor:
    """With indices known at compile time, a few runs of them are slices, which cost nothing."""
    runs: list[range] = []
    for index in indices.tolist():
        if not -x.shape[axis] <= index < x.shape[axis]:
            raise ValueError(f"the index {index} is outside an axis of size {x.shape[axis]}")
        index %= x.shape[axis]
        last = runs[-1] if runs else range(0)
        if last and index != last[-1] and (len(last) == 1 or index - last[-1] == last.step):
            runs[-1] = range(last.start, 2 * index - last[-1], index - last[-1])
        elif len(runs) == _MOST_SLICES:
            return take(b, x, axis, b.constant(indices, INDEX))
        else:
            runs.append(range(index, index + 1))
    parts = [b.slice(x, axis, run.start, run.stop if run.stop >= 0 else None, run.step) for run in runs or [range(0)]]
    return b.concat(parts, axis)


def take(b: Builder, x: Tensor, axis: int, indices: Tensor) -> Tensor:
    """Select along an axis with a vector of indices."""
    rows = b.move_axis(x, axis, 0)
    taken = b.op("Gather", indices, b.reshape(rows, (rows.shape[0], math.prod(rows.shape[1:]))))
    return b.move_axis(b.reshape(taken, (indices.size, *rows.shape[1:])), 0, axis)


@converter("Gather")
def gather(b: Builder, node: Node) -> Tensor:
    (x, indices), axis = node.inputs, node.axis(0)
    if folding.is_constant(indices):
        taken = take_known(b, x, axis, folding.evaluate(indices).ravel())
    else:
        taken = take(b, x, axis, b.reshape(indices, (indices.size,)))
    return b.reshape(taken, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
