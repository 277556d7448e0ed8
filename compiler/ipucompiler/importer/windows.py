"""Converters for convolution and pooling."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from ipucompiler import limits
from ipucompiler.builder import Builder
from ipucompiler.formats import BOOL, INDEX, widened
from ipucompiler.graph import Tensor
from ipucompiler.importer.nodes import Node, converter
from ipucompiler.importer.reductions import per_channel, positions_along
from ipucompiler.ops.convolutions import transposed_conv
from ipucompiler.tiles.layout import ceil_div
from ipucompiler.tiles.windows import Window

_AUTO_PADS = ("NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID")


def _steps_and_pads(node: Node, rank: int, kernel: Sequence[int]) -> tuple[list[int], list[int], list[int]]:
    strides, dilations = (node.attr(name) or [1] * rank for name in ("strides", "dilations"))
    pads = node.attr("pads") or [0] * 2 * rank
    if {len(kernel), len(strides), len(dilations), len(pads) / 2} != {rank} or min(
        (*kernel, *strides, *dilations), default=0
    ) < 1:
        raise ValueError(f"its kernel, strides, dilations and pads do not describe {rank} spatial dimensions")
    if max(map(abs, (*kernel, *strides, *dilations, *pads))) > limits.AXIS_ELEMENTS:
        raise ValueError(f"its kernel, strides, dilations or pads are past the limit of {limits.AXIS_ELEMENTS:,}")
    if (auto_pad := node.attr("auto_pad")) and auto_pad not in _AUTO_PADS:
        raise ValueError(f"its auto_pad is {auto_pad!r}, and not one of {', '.join(_AUTO_PADS)}")
    return strides, dilations, pads


def sliding_windows(node: Node, field: Sequence[int], kernel: Sequence[int]) -> tuple[tuple[Window, ...], list[int]]:
    """The windows that a node's attributes describe, and the padding after each axis."""
    rank, auto_pad = len(field), node.attr("auto_pad", "NOTSET")
    strides, dilations, pads = _steps_and_pads(node, rank, kernel)
    windows, pads_after = [], []
    for axis, (size, taps, stride, dilation) in enumerate(zip(field, kernel, strides, dilations, strict=True)):
        span, before, after = (taps - 1) * dilation + 1, pads[axis], pads[rank + axis]
        if auto_pad.startswith("SAME"):
            total = max((ceil_div(size, stride) - 1) * stride + span - size, 0)
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            after = total - before
        room = size + before + after - span
        outputs = room // stride + 1
        # Rounding up may add a window, but never one that starts in the padding.
        if node.attr("ceil_mode") and auto_pad != "VALID" and room % stride and outputs * stride < size + before:
            outputs += 1
        if outputs < 1:
            raise ValueError(f"its window of {span} is larger than the padded input of {size + before + after}")
        windows.append(Window(size, outputs, taps, stride, dilation, before))
        pads_after.append(after)
    return tuple(windows), pads_after


@converter("Conv")
def convolution(b: Builder, node: Node) -> Tensor:
    (x, w), bias = node.inputs[:2], node.input(2)
    result = b.op(
        "Conv", x, w, windows=sliding_windows(node, x.shape[2:], w.shape[2:])[0], groups=node.attr("group", 1)
    )
    return b.add(result, per_channel(b, bias, result)) if bias else result


def _undone_windows(node: Node, field: Sequence[int], kernel: Sequence[int]) -> list[Window]:
    """The windows of the convolution or pooling that a node undoes."""
    rank, auto_pad = len(field), node.attr("auto_pad", "NOTSET")
    strides, dilations, pads = _steps_and_pads(node, rank, kernel)
    extras, sizes = node.attr("output_padding") or [0] * rank, node.attr("output_shape", [])[-rank:]
    windows = []
    for axis, (size, taps, stride, dilation) in enumerate(zip(field, kernel, strides, dilations, strict=True)):
        full = (size - 1) * stride + (taps - 1) * dilation + 1 + extras[axis]
        before, spread = pads[axis], full - pads[axis] - pads[rank + axis]
        if sizes or auto_pad.startswith("SAME"):
            spread = sizes[axis] if sizes else size * stride
            total = max(full - spread, 0)
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        windows.append(Window(spread, size, taps, stride, dilation, before))
    return windows


@converter("ConvTranspose")
def transposed_convolution(b: Builder, node: Node) -> Tensor:
    x, w, *bias = node.inputs
    result = transposed_conv(b, x, w, _undone_windows(node, x.shape[2:], w.shape[2:]), node.attr("group", 1))
    return b.add(result, per_channel(b, bias[0], result)) if bias else result


def tap_coordinates(windows: Sequence[Window]) -> list[np.ndarray]:
    """For each axis of the field, the position that is read, shaped to broadcast to [*taps, *outputs]."""
    grid = np.indices([window.taps for window in windows] + [window.outputs for window in windows], sparse=True)
    return [
        output * window.stride + tap * window.dilation - window.pad_before
        for window, tap, output in zip(windows, grid, grid[len(windows) :], strict=False)
    ]


@converter("Col2Im")
def fold_columns(b: Builder, node: Node) -> Tensor:
    """Each element is added to its place in the image. Padding goes to one more place, which is then cut off."""
    x, field, kernel = node.inputs[0], node.setting("image_shape", 1), node.setting("block_shape", 2)
    windows, area = sliding_windows(node, field, kernel)[0], math.prod(field)
    count, channels = math.prod(w.taps * w.outputs for w in windows), x.shape[1] // math.prod(kernel)

    def places() -> np.ndarray:
        coordinates = tap_coordinates(windows)
        inside = reduce(np.logical_and, ((at >= 0) & (at < size) for at, size in zip(coordinates, field, strict=True)))
        return np.where(inside, np.ravel_multi_index(coordinates, field, "clip"), area).ravel()

    columns = b.move_axis(b.reshape(x, (x.shape[0] * channels, count)), 0, 1)
    sums = b.op("ScatterAdd", b.lazy_constant((count,), INDEX, places), columns, rows=area + 1)
    return b.reshape(b.move_axis(b.slice(sums, 0, 0, area), 0, 1), (x.shape[0], channels, *field))


@converter("MaxPool")
def max_pool(b: Builder, node: Node) -> list[Tensor]:
    x = node.inputs[0]
    if x.dtype == BOOL:
        raise ValueError("it cannot pool booleans")
    windows = sliding_windows(node, x.shape[2:], node.attrs["kernel_shape"])[0]
    result = b.op("MaxPool", x, windows=windows)
    if not node.wants(1):
        return [result]
    winner = b.cast(b.op("MaxPoolTap", x, windows=windows, to=np.dtype(np.int32)), INDEX)
    field, planes = x.shape[2:], b.add(b.mul(positions_along(b, x, 0), x.shape[1]), positions_along(b, x, 1))
    indices = b.mul(planes, math.prod(field))
    for axis, window in enumerate(windows):
        tap = b.op("Mod", b.div(winner, math.prod(later.taps for later in windows[axis + 1 :])), window.taps)
        start = b.sub(b.mul(positions_along(b, result, 2 + axis), window.stride), window.pad_before)
        step = math.prod(field[:axis] if node.attr("storage_order") else field[axis + 1 :])
        indices = b.add(indices, b.scale(b.add(start, b.scale(tap, window.dilation)), step))
    return [result, indices]


@converter("MaxUnpool")
def max_unpool(b: Builder, node: Node) -> Tensor:
    x, indices = node.inputs[:2]
    field = [window.inputs for window in _undone_windows(node, x.shape[2:], node.attrs["kernel_shape"])]
    shape = node.setting("output_shape", 2) or (*x.shape[:2], *field)
    zeros = b.full((math.prod(shape),), 0, x.dtype)
    return b.reshape(b.op("PutAlong", zeros, b.flatten(indices), b.flatten(x), axis=0, reduction="none"), shape)


@converter("LpPool", "GlobalLpPool")
def norm_pool(b: Builder, node: Node) -> Tensor:
    x, power = node.inputs[0], node.attr("p", 2)
    powers = b.op("Pow", b.op("Abs", b.cast(x, widened(x.dtype))), power)
    if node.type == "GlobalLpPool":
        total = b.reduce("ReduceSum", powers, range(2, x.rank))
    else:
        total = b.op("SumPool", powers, windows=sliding_windows(node, x.shape[2:], node.attrs["kernel_shape"])[0])
    return b.cast(b.op("Pow", total, 1 / power), x.dtype)


@converter("AveragePool")
def average_pool(b: Builder, node: Node) -> Tensor:
    x = node.inputs[0]
    windows, pads_after = sliding_windows(node, x.shape[2:], node.attrs["kernel_shape"])
    if max(window.outputs for window in windows) > limits.AXIS_ELEMENTS:
        raise ValueError(f"an axis of its result is past the limit of {limits.AXIS_ELEMENTS:,}")
    counts = []
    for window, after in zip(windows, pads_after, strict=True):
        lo, hi = (-window.pad_before, window.inputs + after) if node.attr("count_include_pad") else (0, window.inputs)
        first = np.arange(window.outputs) * window.stride - window.pad_before
        taps_before = [np.clip(ceil_div(edge - first, window.dilation), 0, window.taps) for edge in (lo, hi)]
        count = taps_before[1] - taps_before[0]
        if node.attr("count_include_pad") and window.dilation > 1 and count[-1] < window.taps:
            # Without dilation, the frameworks that export this op agree with onnxruntime, and so does ipusim.
            raise ValueError(
                "ONNX's reference and onnxruntime disagree on what a dilated window counts where ceil_mode takes it"
                " past the padding. Give the pads in full, without ceil_mode"
            )
        counts.append(count[:1] if (count == count[0]).all() else count)
    total = b.op("SumPool", x, windows=windows, to=widened(x.dtype))
    return b.cast(b.mul(total, b.constant(1 / np.maximum(reduce(np.multiply.outer, counts), 1), total.dtype)), x.dtype)
