"""Ops that work along one axis: picking, placing, sorting and running totals.

A lane is one line of elements along that axis. As a rule, each tile is sent whole lanes and works on them alone.
"""

import math
from collections.abc import Callable

import numpy as np

from ipucompiler.builder import Builder, resized
from ipucompiler.costs.vertices import copy_cycles
from ipucompiler.formats import INDEX, tile_bytes
from ipucompiler.graph import Op, Tensor
from ipucompiler.lowering import Lowering
from ipucompiler.ops.guards import checked_positions
from ipucompiler.ops.opaque import lower_estimated
from ipucompiler.ops.registry import OpDefinition, Results, like_input, register
from ipucompiler.partials import combine_partials
from ipucompiler.program import Placed
from ipucompiler.tiles.layout import Layout
from ipucompiler.tiles.mapping import even_splits, grid, whole
from ipucompiler.tiles.traffic import Need, broadcast_need

_START_CYCLES = 300
_CYCLES_PER_STEP = 4
"""With all workers busy on scalar code: load an index or a value, check or combine it, store, and loop."""
_LONG_LANE = 4096
"""Picking and placing cut a longer lane between tiles."""
_LARGEST_SHARE = 1 / 8
"""Of a tile's memory. Where whole lanes would take more, the chip needs another method, which is only estimated."""

Kernel = Callable[..., np.ndarray]


def _whole_lanes(layout: Layout, x: Tensor, axis: int) -> Need:
    """Each box needs all of `x` that lies in its lanes."""

    def stretched(boxes: Layout) -> Layout:
        return boxes.with_axes(
            x.shape, [whole(x.shape[axis]) if at == axis else kept for at, kept in enumerate(boxes.axes())]
        )

    need = broadcast_need(layout, resized(x.shape, axis, 1))
    return Need(stretched(need.layout), None if need.private is None else stretched(need.private))


def _lower(lowering: Lowering, op: Op, kernel: Kernel, steps: float, may_cut: bool) -> Placed:
    """The first operand is spread over the tiles, and the others follow it."""
    axis, (x, *others), result = op.attrs["axis"], op.inputs, op.output
    is_cut = may_cut and x.shape[axis] > max(_LONG_LANE, _length(op, 1))
    lane_bytes = sum(y.shape[axis] * tile_bytes(y.dtype) for y in (others if is_cut else (*op.inputs, result)))
    if lane_bytes > _LARGEST_SHARE * lowering.device.tile_bytes or not all(y.size for y in op.inputs):
        return lower_estimated(lowering, op, steps * result.size / result.shape[axis])[0]
    splits = even_splits(x.shape, lowering.num_tiles, unsplit=[axis])
    parts = min(lowering.num_tiles // math.prod(splits), x.shape[axis] // _length(op, 1)) if is_cut else 1
    layout = grid(x.shape, resized(splits, axis, parts), lowering.num_tiles)
    wanted = [(lowering.place(x, lambda: layout), Need.exactly(layout))]
    operands = lowering.fetch(*wanted, *((lowering.place(y), _whole_lanes(layout, y, axis)) for y in others))
    lanes = layout.per_tile(layout.volumes // layout.extents[axis])
    cycles = _START_CYCLES + lanes * (steps * _CYCLES_PER_STEP)

    def vertex(box: int, *pieces: np.ndarray) -> np.ndarray:
        return kernel(op, *pieces, start=layout.lo[axis, box]) if parts > 1 else kernel(op, *pieces)

    if op.type == "PutAlong":
        cycles = cycles + copy_cycles(layout.elements, tile_bytes(x.dtype))
        return lowering.compute(op.type, vertex, operands, layout, result.dtype, cycles)
    results = _whole_lanes(layout, result, axis).layout
    if parts == 1:
        return lowering.compute(op.type, vertex, operands, results, result.dtype, cycles)
    # Each part of a lane gives zeros for the elements that lie on other tiles.
    part = np.unique(layout.lo[axis], return_inverse=True)[1]
    stacked = results.with_axes((parts, *result.shape), [(part, part + 1), *results.axes()])
    partials = lowering.compute(op.type, vertex, operands, stacked, result.dtype, cycles)
    return combine_partials(lowering, partials, np.add, result.dtype)


def _lane_op(
    op_type: str,
    infer: Callable[[Op], Results],
    kernel: Kernel,
    steps: Callable[[Op], float],
    gradient: Callable[..., Tensor | None] | None = None,
    may_cut: bool = False,
) -> None:
    """`steps` counts the scalar steps for one lane. If lanes may be cut, the kernel takes the `start` of its part."""

    def lower(lowering: Lowering, op: Op) -> Placed:
        return _lower(lowering, op, kernel, steps(op), may_cut)

    register(op_type, OpDefinition(infer, kernel, lower, gradient=gradient))


def _length(op: Op, index: int) -> int:
    return op.inputs[index].shape[op.attrs["axis"]]


def _check_lanes(op: Op) -> None:
    """The indices may be shared between lanes."""
    axis, (x, indices, *updates) = op.attrs["axis"], op.inputs
    lanes = resized(x.shape, axis, _length(op, 1))
    if indices.rank != x.rank or np.broadcast_shapes(lanes, indices.shape) != lanes:
        raise ValueError(f"they differ on an axis other than {axis}.")
    if updates and updates[0].shape != lanes:
        raise ValueError("the updates do not match the indices.")


def _positions(op: Op, indices: np.ndarray) -> np.ndarray:
    return checked_positions(indices, _length(op, 0), str(op.origin))


def _infer_take(op: Op) -> Results:
    _check_lanes(op)
    return [(resized(op.inputs[0].shape, op.attrs["axis"], _length(op, 1)), op.inputs[0].dtype)]


def _take(op: Op, x: np.ndarray, indices: np.ndarray, start: int | None = None) -> np.ndarray:
    axis, positions = op.attrs["axis"], _positions(op, indices)
    if start is None:
        return np.take_along_axis(x, positions, axis)
    is_here = (positions >= start) & (positions < start + x.shape[axis])
    return np.where(is_here, np.take_along_axis(x, (positions - start) * is_here, axis), x.dtype.type(0))


def _take_gradient(b: Builder, op: Op, gradient: Tensor, _: int) -> Tensor:
    x, indices = op.inputs
    return b.op("PutAlong", b.full(x.shape, 0, gradient.dtype), indices, gradient, reduction="add", **op.attrs)


# TakeAlong(x, indices) is NumPy's take_along_axis.
_lane_op("TakeAlong", _infer_take, _take, lambda op: _length(op, 1), _take_gradient, may_cut=True)

_REDUCTIONS: dict[str, np.ufunc | None] = {
    "none": None, "add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum
}  # fmt: skip


def _infer_put(op: Op) -> Results:
    _check_lanes(op)
    if op.attrs["reduction"] not in _REDUCTIONS:
        raise ValueError(f"{op.attrs['reduction']!r} is not one of the reductions {list(_REDUCTIONS)}.")
    return like_input(op)


def _put(op: Op, x: np.ndarray, indices: np.ndarray, updates: np.ndarray, start: int | None = None) -> np.ndarray:
    if not updates.size:
        return x
    axis = op.attrs["axis"]
    places: list[np.ndarray] = list(np.indices(updates.shape, sparse=True))
    places[axis] = _positions(op, indices) - (start or 0)
    # On flat arrays, the last of several writes wins, and ufunc.at takes its fast path.
    result, flat = x.flatten(), np.ravel_multi_index(tuple(places), x.shape, mode="clip")
    is_here = (
        ... if start is None else np.broadcast_to((places[axis] >= 0) & (places[axis] < x.shape[axis]), flat.shape)
    )
    flat, updates = flat[is_here].ravel(), updates[is_here].ravel()
    if combine := _REDUCTIONS[op.attrs["reduction"]]:
        combine.at(result, flat, updates)
    else:
        result[flat] = updates
    return result.reshape(x.shape)


def _put_gradient(b: Builder, op: Op, gradient: Tensor, index: int) -> Tensor:
    (x, indices, updates), reduction, axis = op.inputs, op.attrs["reduction"], op.attrs["axis"]

    def put(start: Tensor, values: Tensor, how: str) -> Tensor:
        return b.op("PutAlong", start, indices, values, axis=axis, reduction=how)

    def take(source: Tensor) -> Tensor:
        return b.op("TakeAlong", source, indices, axis=axis)

    def count(condition: str, left: Tensor, right: Tensor | float) -> Tensor:
        return b.cast(b.op(condition, left, right), x.dtype)

    if reduction in ("max", "min"):
        # Ties share the gradient equally.
        kept, won = count("Equal", x, op.output), count("Equal", updates, take(op.output))
        share = b.div(gradient, put(kept, won, "add"))
        return b.mul(won, take(share)) if index else b.mul(kept, share)
    if reduction == "mul" and index:
        # The product of the others, found without dividing by a zero.
        zeros = count("Equal", updates, 0)
        safe = b.add(updates, zeros)
        is_only_zero = b.op("Equal", take(put(b.full(x.shape, 0, x.dtype), zeros, "add")), zeros)
        return b.op("Where", is_only_zero, b.div(take(put(b.mul(gradient, x), safe, "mul")), safe), 0)
    if index:
        return take(gradient)
    if reduction == "add":
        return gradient
    return put(gradient, updates if reduction == "mul" else b.full(updates.shape, 0, x.dtype), reduction)


# PutAlong(x, indices, updates) gives x with the updates written in, or combined in by `reduction`.
_lane_op("PutAlong", _infer_put, _put, lambda op: 1.5 * _length(op, 1), _put_gradient, may_cut=True)


def _top(op: Op, x: np.ndarray) -> np.ndarray:
    """Of equal values, the earlier comes first."""
    axis = op.attrs["axis"]
    if op.attrs["largest"]:
        order = x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)
    else:
        order = np.argsort(x, axis, kind="stable")
    return order.take(range(op.attrs["k"]), axis)


def _heap_steps(op: Op) -> float:
    """Each value is compared with the top of a heap of k; about k (1 + ln(n / k)) of them then sink through it."""
    length, k = _length(op, 0), op.attrs["k"]
    return length + 2 * k * (2 + np.log(length / k)) * np.log2(k + 1)


# TopPositions(x) gives the positions of the `k` largest or smallest values, in order.
_lane_op(
    "TopPositions",
    lambda op: [(resized(op.inputs[0].shape, op.attrs["axis"], op.attrs["k"]), INDEX)],
    _top,
    _heap_steps,
)


def _sums_from_end(b: Builder, x: Tensor, axis: int) -> Tensor:
    return b.slice(b.op("CumSum", b.slice(x, axis, None, None, -1), axis=axis), axis, None, None, -1)


def _running_product_gradient(b: Builder, op: Op, gradient: Tensor, _: int) -> Tensor:
    """The first zero of a lane is taken as a one. Nothing after it has any effect."""
    x, axis = op.inputs[0], op.attrs["axis"]
    is_zero = b.op("Equal", x, 0)
    zeros = b.cast(is_zero, INDEX)
    is_past_zero = b.op("Greater", b.op("CumSum", zeros, axis=axis), zeros)
    from_zero = b.op("CumProd", b.op("Where", b.op("And", is_zero, b.op("Not", is_past_zero)), 1, x), axis=axis)
    at_zero = b.op("Where", is_past_zero, 0, _sums_from_end(b, b.mul(gradient, from_zero), axis))
    return b.op("Where", is_zero, at_zero, b.div(_sums_from_end(b, b.mul(gradient, op.output), axis), x))


def _running(combine: np.ufunc) -> Callable[[Op, np.ndarray], np.ndarray]:
    return lambda op, x: combine.accumulate(x, op.attrs["axis"], x.dtype)


_lane_op(
    "CumSum",
    like_input,
    _running(np.add),
    lambda op: _length(op, 0) / 2,
    lambda b, op, gradient, _: _sums_from_end(b, gradient, op.attrs["axis"]),
)
_lane_op("CumProd", like_input, _running(np.multiply), lambda op: _length(op, 0) / 2, _running_product_gradient)
