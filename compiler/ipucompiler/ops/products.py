"""Matrix multiplication and convolution."""

import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from ipucompiler.arithmetic import Arithmetic
from ipucompiler.builder import Builder
from ipucompiler.formats import HALF, Format, is_float, native, tile_bytes, widened
from ipucompiler.graph import Op, Tensor
from ipucompiler.lowering import Lowering
from ipucompiler.ops.registry import OpDefinition, Results, register
from ipucompiler.planner.problem import Problem
from ipucompiler.planner.steps import TileKernel, lower_planned
from ipucompiler.program import Placed
from ipucompiler.tiles.layout import ceil_div
from ipucompiler.tiles.windows import Window, patches

_SHORTEST_STRETCH, _LONGEST_STRETCH = 16, 1024
_MOST_STRETCHES, _MOST_ROUNDINGS = 256, 2**20


def _multiply(op: Op, arithmetic: Arithmetic, left: np.ndarray, right: np.ndarray, sums: int) -> np.ndarray:
    """`left @ right`, as if its inner dimension were split into this many partial sums. The caller rounds it."""
    if not is_float(op.output.dtype):
        return _multiply_integers(left, right, op.output.dtype)
    if not (op.plan and op.plan.plan.problem.partials == "half"):
        return left @ right
    depth, stretch = left.shape[-1], _stretch(op)

    def stored(total: np.ndarray) -> np.ndarray:
        return arithmetic.store(op, (left, right), total, HALF, overwrite=True)

    def partial_sum(first: int, stop: int) -> np.ndarray:
        parts = (slice(start, min(start + stretch, stop)) for start in range(first, stop, stretch))
        products = (left[..., part] @ right[..., part, :] for part in parts)
        return reduce(lambda total, product: np.add(stored(total), product, out=product), products)

    length = ceil_div(depth, sums)
    if length == depth:
        return partial_sum(0, depth)
    partials = (stored(partial_sum(first, min(first + length, depth))) for first in range(0, depth, length))
    return reduce(operator.iadd, partials)


def _stretch(op: Op) -> int:
    """How many terms are added between two roundings of a half partial.

    The matrix unit rounds after every 16. For a large product that would be slow, and it is rounded less often.
    """
    w = op.inputs[1]
    depth = w.shape[1] if op.type == "MatMul" else math.prod(w.shape[1:])
    stretches = min(max(_MOST_ROUNDINGS // op.output.size, 1), _MOST_STRETCHES)
    return min(_SHORTEST_STRETCH * ceil_div(depth, _SHORTEST_STRETCH * stretches), _LONGEST_STRETCH)


def _multiply_integers(left: np.ndarray, right: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Through BLAS where doubles hold every sum exactly."""
    largest = [float(np.abs(x, dtype=float).max(initial=0)) for x in (left, right)]
    if math.prod(largest) * left.shape[-1] < 2**53:
        return (left.astype(float) @ right.astype(float)).astype(np.int64)
    return left.astype(dtype) @ right.astype(dtype)


def _planned_sums(op: Op) -> int:
    return op.plan.plan.partial_sums if op.plan else 1


def _lower(lowering: Lowering, op: Op, kernel: TileKernel, **sizes: Any) -> Placed:
    x, w, result = *op.inputs, op.output
    if not x.size:
        return lowering.compute_whole(op.type, [lowering.place(x), lowering.place(w)], 0)[0]
    # Integers, and FP8 on a chip without it, go at the rate of the narrowest float that holds them.
    inputs: Format = "float" if max(tile_bytes(x.dtype), tile_bytes(w.dtype)) == 4 else "half"
    if native(x.dtype) == native(w.dtype) == "quarter" and lowering.device.matrix_unit.quarter_half:
        inputs = "quarter"
    wants_half = lowering.options.partials_for(op) == "half" and inputs == "half" and result.dtype == HALF
    half = wants_half or inputs == "quarter"
    partials = HALF if half else widened(result.dtype)
    problem = Problem(
        inputs=inputs,
        partials="half" if half else "float",
        x_bytes=tile_bytes(x.dtype),
        w_bytes=tile_bytes(w.dtype),
        partial_bytes=tile_bytes(partials),
        result_bytes=tile_bytes(result.dtype),
        **sizes,
    )
    return lower_planned(lowering, problem, partials, kernel)


def _infer_matmul(op: Op) -> Results:
    """[groups, m, k] by [groups, k, n]."""
    x, w = op.inputs
    if x.shape[0] != w.shape[0] or x.shape[2] != w.shape[1]:
        raise ValueError(f"the inner dimensions {x.shape[2]} and {w.shape[1]} differ.")
    return [((*x.shape[:2], w.shape[2]), op.attrs.get("to", x.dtype))]


def _lower_matmul(lowering: Lowering, op: Op) -> Placed:
    (groups, m, k), n = op.inputs[0].shape, op.output.shape[2]
    sizes = {"groups": groups, "batch": m, "in_channels": k, "out_channels": n}
    arithmetic = Arithmetic(checks=lowering.options.float_checks)
    return _lower(lowering, op, lambda _, x, w: _multiply(op, arithmetic, x, w, 1), kind="matmul", **sizes)


def _matmul_gradient(builder: Builder, op: Op, gradient: Tensor, index: int) -> Tensor:
    other = builder.transpose(op.inputs[1 - index], (0, 2, 1))
    return builder.op("MatMul", other, gradient) if index else builder.op("MatMul", gradient, other)


register(
    "MatMul",
    OpDefinition(
        _infer_matmul,
        lambda op, arithmetic, x, w: _multiply(op, arithmetic, x, w, _planned_sums(op)),
        _lower_matmul,
        gradient=_matmul_gradient,
        takes_arithmetic=True,
    ),
)

_UNROLLED_ELEMENTS = 2**21
"""Images are unrolled into columns a few at a time, so that the copy stays small."""


def _convolve(
    op: Op, arithmetic: Arithmetic, x: np.ndarray, w: np.ndarray, windows: Sequence[Window], groups: int, sums: int
) -> np.ndarray:
    outputs = [window.outputs for window in windows]
    columns, positions = patches(x, windows), math.prod(outputs)
    weights = w.reshape(groups, len(w) // groups, -1)
    images = max(1, _UNROLLED_ELEMENTS // max(columns[0].size, 1))
    results = []
    for start in range(0, len(x), images):
        block = columns[start : start + images]
        if windows and windows[-1].taps > windows[-1].outputs:
            # As in a weight gradient: the taps are the long, contiguous runs, and one image's product would be thin.
            rows = np.moveaxis(block, range(-len(windows), 0), range(1, 1 + len(windows)))
            rows = rows.reshape(len(block) * positions, groups, weights.shape[2]).transpose(1, 2, 0)
            product = _multiply(op, arithmetic, weights, rows, sums)
            results.append(product.reshape(len(w), len(block), positions).swapaxes(0, 1))
        else:
            unrolled = block.reshape(len(block), groups, weights.shape[2], positions)
            results.append(_multiply(op, arithmetic, weights, unrolled, sums))
    return (results[0] if len(results) == 1 else np.concatenate(results)).reshape(len(x), len(w), *outputs)


def _infer_conv(op: Op) -> Results:
    """[batch, groups x in, ...] by [groups x out, in, ...]."""
    (x, w), groups = op.inputs, op.attrs["groups"]
    if groups < 1 or x.shape[1] != groups * w.shape[1] or w.shape[0] % groups:
        raise ValueError(f"their channels do not make {groups} group(s).")
    outputs = (window.outputs for window in op.attrs["windows"])
    return [((x.shape[0], w.shape[0], *outputs), op.attrs.get("to", x.dtype))]


def _expand_conv(builder: Builder, op: Op) -> Tensor | None:
    """Inputs that a lone tap or a lone output steps over are sliced away, so that they are never exchanged."""
    x, windows = op.inputs[0], list(op.attrs["windows"])
    for axis, window in enumerate(windows):
        step = window.stride if window.taps == 1 else window.dilation if window.outputs == 1 else 1
        if step > 1 and window.pad_before == 0 and window.input_dilation == 1:
            x = builder.slice(x, 2 + axis, 0, None, step)
            windows[axis] = replace(window, inputs=x.shape[2 + axis], stride=1, dilation=1)
    return (
        builder.op("Conv", x, op.inputs[1], **op.attrs | {"windows": tuple(windows)}) if x is not op.inputs[0] else None
    )


def _lower_conv(lowering: Lowering, op: Op) -> Placed:
    (x, w), groups, windows = op.inputs, op.attrs["groups"], op.attrs["windows"]
    arithmetic = Arithmetic(checks=lowering.options.float_checks)

    def kernel(part: dict[str, slice], x: np.ndarray, w: np.ndarray) -> np.ndarray:
        local = [
            window.local(part[f"input{axis}"], part[f"field{axis}"], part[f"tap{axis}"])
            for axis, window in enumerate(windows)
        ]
        return _convolve(op, arithmetic, x, w, local, part["group"].stop - part["group"].start, 1)

    sizes = {"groups": groups, "batch": x.shape[0], "in_channels": w.shape[1], "out_channels": w.shape[0] // groups}
    return _lower(lowering, op, kernel, kind="conv", windows=windows, **sizes)


def _swap_within_groups(builder: Builder, x: Tensor, groups: int, grouped_axis: int) -> Tensor:
    """Exchange the first two axes, leaving the groups on `grouped_axis`."""
    first, second, *field = x.shape
    if groups == 1:
        return builder.move_axis(x, 0, 1)
    rest = range(3, x.rank + 1)
    if grouped_axis == 0:
        swapped = builder.transpose(builder.reshape(x, (groups, first // groups, second, *field)), (0, 2, 1, *rest))
        return builder.reshape(swapped, (groups * second, first // groups, *field))
    swapped = builder.transpose(builder.reshape(x, (first, groups, second // groups, *field)), (2, 1, 0, *rest))
    return builder.reshape(swapped, (second // groups, groups * first, *field))


def transposed_conv(builder: Builder, x: Tensor, w: Tensor, windows: Sequence[Window], groups: int) -> Tensor:
    """Spread `x` back over the inputs of the convolution that has these weights and windows."""
    flipped = _swap_within_groups(builder, w, groups, 0)
    for axis in range(2, w.rank):
        flipped = builder.slice(flipped, axis, None, None, -1)
    return builder.op("Conv", x, flipped, windows=tuple(window.transposed() for window in windows), groups=groups)


def _conv_gradient(builder: Builder, op: Op, gradient: Tensor, index: int) -> Tensor:
    (x, w), groups, windows = op.inputs, op.attrs["groups"], op.attrs["windows"]
    if index == 0:
        return transposed_conv(builder, gradient, w, windows, groups)
    # The gradient slides over x as a kernel would, and the batch is what gets summed.
    swapped = tuple(replace(v, outputs=v.taps, taps=v.outputs, stride=v.dilation, dilation=v.stride) for v in windows)
    x, gradient = _swap_within_groups(builder, x, groups, 1), builder.move_axis(gradient, 0, 1)
    return builder.move_axis(builder.op("Conv", x, gradient, windows=swapped, groups=groups), 0, 1)


register(
    "Conv",
    OpDefinition(
        _infer_conv,
        lambda op, arithmetic, x, w: _convolve(
            op, arithmetic, x, w, op.attrs["windows"], op.attrs["groups"], _planned_sums(op)
        ),
        _lower_conv,
        _expand_conv,
        _conv_gradient,
        takes_arithmetic=True,
    ),
)
