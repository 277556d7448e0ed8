"""Convolution, and its gradients, which are convolutions too."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ipucompiler.arithmetic import Arithmetic
from ipucompiler.builder import Builder
from ipucompiler.graph import Op, Tensor
from ipucompiler.lowering import Lowering
from ipucompiler.ops.multiplying import multiply, planned_sums
from ipucompiler.ops.products import lower_product
from ipucompiler.ops.registry import OpDefinition, Results, register
from ipucompiler.ops.unrolling import convolve
from ipucompiler.program import Placed
from ipucompiler.tiles.windows import Window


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
    product = partial(multiply, op, arithmetic, sums=1)

    def kernel(part: dict[str, slice], x: np.ndarray, w: np.ndarray) -> np.ndarray:
        local = [
            window.local(part[f"input{axis}"], part[f"field{axis}"], part[f"tap{axis}"])
            for axis, window in enumerate(windows)
        ]
        return convolve(x, w, local, part["group"].stop - part["group"].start, product, arithmetic.checks)

    sizes = {"groups": groups, "batch": x.shape[0], "in_channels": w.shape[1], "out_channels": w.shape[0] // groups}
    return lower_product(lowering, op, kernel, kind="conv", windows=windows, **sizes)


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


def _conv(op: Op, arithmetic: Arithmetic, x: np.ndarray, w: np.ndarray) -> np.ndarray:
    product = partial(multiply, op, arithmetic, sums=planned_sums(op))
    return convolve(x, w, op.attrs["windows"], op.attrs["groups"], product, arithmetic.checks)


register(
    "Conv",
    OpDefinition(
        _infer_conv,
        _conv,
        _lower_conv,
        _expand_conv,
        _conv_gradient,
        takes_arithmetic=True,
    ),
)
