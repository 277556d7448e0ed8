"""Converters for convolution and pooling."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from ipucompiler.builder import Builder
from ipucompiler.formats import widened
from ipucompiler.graph import Tensor
from ipucompiler.importer.nodes import Node, converter
from ipucompiler.importer.reductions import per_channel
from ipucompiler.tiles.layout import ceil_div
from ipucompiler.tiles.windows import Window


def sliding_windows(node: Node, field: Sequence[int], kernel: Sequence[int]) -> tuple[tuple[Window, ...], list[int]]:
    """The windows that a node's attributes describe, and the padding after each axis."""
    rank, auto_pad = len(field), node.attr("auto_pad", "NOTSET")
    strides, dilations = (node.attr(name) or [1] * rank for name in ("strides", "dilations"))
    pads = node.attr("pads") or [0] * 2 * rank
    if {len(kernel), len(strides), len(dilations), len(pads) / 2} != {rank} or min(
        (*kernel, *strides, *dilations), default=0
    ) < 1:
        raise ValueError(f"its kernel, strides, dilations and pads do not describe {rank} spatial dimensions")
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
    x, w, *bias = node.inputs
    result = b.op(
        "Conv", x, w, windows=sliding_windows(node, x.shape[2:], w.shape[2:])[0], groups=node.attr("group", 1)
    )
    return b.add(result, per_channel(b, bias[0], result)) if bias else result


@converter("MaxPool")
def max_pool(b: Builder, node: Node) -> Tensor:
    x = node.inputs[0]
    if node.wants(1):
        raise ValueError("its indices output is not supported")
    return b.op("MaxPool", x, windows=sliding_windows(node, x.shape[2:], node.attrs["kernel_shape"])[0])


@converter("AveragePool")
def average_pool(b: Builder, node: Node) -> Tensor:
    x = node.inputs[0]
    windows, pads_after = sliding_windows(node, x.shape[2:], node.attrs["kernel_shape"])
    counts = []
    for window, after in zip(windows, pads_after, strict=True):
        lo, hi = (-window.pad_before, window.inputs + after) if node.attr("count_include_pad") else (0, window.inputs)
        first = np.arange(window.outputs) * window.stride - window.pad_before
        taps_before = [np.clip(ceil_div(edge - first, window.dilation), 0, window.taps) for edge in (lo, hi)]
        count = taps_before[1] - taps_before[0]
        counts.append(count[:1] if (count == count[0]).all() else count)
    total = b.op("SumPool", x, windows=windows, to=widened(x.dtype))
    return b.cast(b.mul(total, b.constant(1 / np.maximum(reduce(np.multiply.outer, counts), 1), total.dtype)), x.dtype)
