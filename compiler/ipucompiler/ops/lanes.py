"""Ops that work along one axis: picking, placing, sorting and running totals.

A lane is one line of elements along that axis. Each tile is sent whole lanes, and works on them alone.
"""

from collections.abc import Callable

import numpy as np

from ipucompiler.builder import Builder, resized
from ipucompiler.formats import INDEX, tile_bytes
from ipucompiler.graph import Op, Tensor
from ipucompiler.lowering import Lowering
from ipucompiler.ops.elementwise import sum_to_shape
from ipucompiler.ops.guards import checked_positions
from ipucompiler.ops.opaque import lower_estimated
from ipucompiler.ops.registry import OpDefinition, Results, like_input, register
from ipucompiler.program import Placed
from ipucompiler.tiles.layout import ceil_div
from ipucompiler.tiles.mapping import even_grid, whole
from ipucompiler.tiles.traffic import broadcast_need

_START_CYCLES = 300
_SLOTS_PER_STEP = 4
"""Instructions for one scalar step: load an index or a value, check or combine it, store, and loop."""
_LARGEST_SHARE = 1 / 8
"""Of a tile's memory. A longer lane would be split over tiles by a method that is only estimated here."""


def _lane_op(
    op_type: str,
    infer: Callable[[Op], Results],
    kernel: Callable[..., np.ndarray],
    steps: Callable[[Op], float],
    gradient: Callable[..., Tensor | None] | None = None,
) -> None:
    """`steps` counts the scalar steps for one lane."""

    def lower(lowering: Lowering, op: Op) -> Placed:
        axis, result, workers = op.attrs["axis"], op.output, lowering.device.workers
        lane_bytes = sum(x.shape[axis] * tile_bytes(x.dtype) for x in (*op.inputs, result))
        if lane_bytes > _LARGEST_SHARE * lowering.device.tile_bytes or not all(x.size for x in op.inputs):
            return lower_estimated(lowering, op, steps(op) * result.size / result.shape[axis])[0]
        layout = even_grid(result.shape, lowering.num_tiles, unsplit=[axis])
        wanted = []
        for x in op.inputs:
            axes = [whole(x.shape[axis]) if at == axis else interval for at, interval in enumerate(layout.axes())]
            lanes = layout.with_axes(resized(result.shape, axis, x.shape[axis]), axes)
            wanted.append((lowering.place(x), broadcast_need(lanes, x.shape)))
        # A worker takes a lane at a time, and issues an instruction once in each round of the workers.
        rounds = ceil_div(layout.elements // result.shape[axis], workers)
        cycles = _START_CYCLES + rounds * (steps(op) * _SLOTS_PER_STEP * workers)
        operands = lowering.fetch(*wanted)
        return lowering.compute(op_type, lambda _, *pieces: kernel(op, *pieces), operands, layout, result.dtype, cycles)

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


def _take_gradient(b: Builder, op: Op, gradient: Tensor, _: int) -> Tensor:
    x, indices = op.inputs
    return b.op("PutAlong", b.full(x.shape, 0, gradient.dtype), indices, gradient, reduction="add", **op.attrs)


# TakeAlong(x, indices) is NumPy's take_along_axis.
_lane_op(
    "TakeAlong",
    _infer_take,
    lambda op, x, indices: np.take_along_axis(x, _positions(op, indices), op.attrs["axis"]),
    lambda op: _length(op, 1),
    _take_gradient,
)

REDUCTIONS: dict[str, np.ufunc | None] = {
    "none": None, "add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum
}  # fmt: skip


def _infer_put(op: Op) -> Results:
    _check_lanes(op)
    if op.attrs["reduction"] not in REDUCTIONS:
        raise ValueError(f"{op.attrs['reduction']!r} is not one of the reductions {list(REDUCTIONS)}.")
    return like_input(op)


def _put(op: Op, x: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> np.ndarray:
    places = list(np.indices(updates.shape, sparse=True))
    places[op.attrs["axis"]] = _positions(op, indices)
    # On flat arrays, the last of several writes wins, and ufunc.at takes its fast path.
    result, flat = x.flatten(), np.ravel_multi_index(tuple(places), x.shape).ravel() if updates.size else []
    if combine := REDUCTIONS[op.attrs["reduction"]]:
        combine.at(result, flat, updates.ravel())
    else:
        result[flat] = updates.ravel()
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
        return sum_to_shape(b, take(gradient), updates.shape)
    if reduction == "add":
        return gradient
    return put(gradient, updates if reduction == "mul" else b.full(updates.shape, 0, x.dtype), reduction)


# PutAlong(x, indices, updates) gives x with the updates written in, or combined in by `reduction`.
_lane_op("PutAlong", _infer_put, _put, lambda op: 1.5 * _length(op, 1) + _length(op, 0) / 8, _put_gradient)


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
