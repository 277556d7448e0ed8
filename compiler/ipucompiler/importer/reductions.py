"""Converters for reductions, softmax and normalisation."""

import math
from collections.abc import Sequence

import numpy as np

from ipucompiler import limits
from ipucompiler.builder import Builder
from ipucompiler.formats import INDEX, is_float, widened
from ipucompiler.graph import Tensor
from ipucompiler.importer.nodes import Node, checked_axis, converter
from ipucompiler.tiles.windows import Window


def _drop_axes(b: Builder, node: Node, x: Tensor, axes: Sequence[int]) -> Tensor:
    return x if node.attr("keepdims", 1) else b.reshape(x, [n for axis, n in enumerate(x.shape) if axis not in axes])


def log_sum_exp(b: Builder, x: Tensor, axes: Sequence[int]) -> Tensor:
    largest = b.op("Detach", b.reduce("ReduceMax", x, axes))
    shift = b.op("Where", b.op("Less", b.op("Abs", largest), np.inf), largest, 0)
    return b.add(b.op("Log", b.reduce("ReduceSum", b.op("Exp", b.sub(x, shift)), axes)), shift)


@converter(*("Reduce" + kind for kind in "Sum SumSquare Prod Max Min Mean L1 L2 LogSum LogSumExp".split()))
def reduction(b: Builder, node: Node) -> Tensor:
    x = node.inputs[0]
    axes = [checked_axis(axis, x.rank) for axis in np.ravel(node.setting("axes", 1, [])).tolist()]
    axes = axes or ([] if node.attr("noop_with_empty_axes") else list(range(x.rank)))
    if node.type == "ReduceL1":
        result = b.reduce("ReduceSum", b.op("Abs", x), axes)
    elif node.type == "ReduceL2":
        result = b.cast(b.op("Sqrt", b.reduce("ReduceSumSquare", x, axes, widened(x.dtype))), x.dtype)
    elif node.type == "ReduceLogSum":
        result = b.cast(b.op("Log", b.reduce("ReduceSum", x, axes, widened(x.dtype))), x.dtype)
    elif node.type == "ReduceLogSumExp":
        result = b.cast(log_sum_exp(b, x if is_float(x.dtype) else b.cast(x, np.dtype(float)), axes), x.dtype)
    else:
        result = b.reduce(node.type, x, axes)
    return _drop_axes(b, node, result, axes)


def positions_along(b: Builder, x: Tensor, axis: int) -> Tensor:
    """0, 1, 2... along one axis, shaped to broadcast against `x`."""
    shape = [size if at == axis else 1 for at, size in enumerate(x.shape)]
    return b.lazy_constant(shape, INDEX, lambda: np.arange(x.shape[axis]).reshape(shape))


def arg_extreme(b: Builder, x: Tensor, axis: int, extreme: str = "ReduceMax", last: bool = False) -> Tensor:
    found = b.op("Equal", x, b.reduce(extreme, x, [axis]))
    found = b.op("Or", found, b.op("IsNaN", x)) if is_float(x.dtype) else found
    candidates = b.op("Where", found, positions_along(b, x, axis), -1 if last else x.shape[axis])
    return b.reduce("ReduceMax" if last else "ReduceMin", candidates, [axis])


@converter("ArgMax", "ArgMin")
def arg_reduction(b: Builder, node: Node) -> Tensor:
    axis = node.axis(0)
    found = arg_extreme(b, node.inputs[0], axis, node.type.replace("Arg", "Reduce"), node.attr("select_last_index"))
    return _drop_axes(b, node, found, [axis])


@converter("GlobalAveragePool", "GlobalMaxPool")
def global_pool(b: Builder, node: Node) -> Tensor:
    x = node.inputs[0]
    return b.reduce("ReduceMax" if node.type == "GlobalMaxPool" else "ReduceMean", x, range(2, x.rank))


@converter("Softmax", "LogSoftmax")
def softmax(b: Builder, node: Node) -> Tensor:
    x = node.inputs[0]
    # Before opset 13, all the axes from `axis` on count as one.
    axes = [node.axis(-1)] if node.opset >= 13 else range(node.axis(min(1, x.rank - 1)), x.rank)
    return b.op(node.type, x, axes=tuple(axes))


def normalize(b: Builder, x: Tensor, axes: Sequence[int], epsilon: float, centred: bool = True) -> list[Tensor]:
    """The normalised tensor, then its mean, variance and inverse standard deviation."""
    return b.append("Normalize", [x], axes=tuple(axes), epsilon=epsilon, centred=centred).outputs


def scale_and_shift(b: Builder, x: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    x = b.mul(x, b.cast(scale, x.dtype)) if scale else x
    return b.add(x, b.cast(shift, x.dtype)) if shift else x


def per_channel(b: Builder, values: Tensor, like: Tensor) -> Tensor:
    """Shape values to broadcast along the second axis of `like`."""
    return b.reshape(values, (*values.shape, *[1] * (like.rank - 1 - values.rank)))


@converter("LayerNormalization", "RMSNormalization")
def layer_norm(b: Builder, node: Node) -> list[Tensor]:
    x, centred = node.inputs[0], node.type == "LayerNormalization"
    result, mean, _, inverse = normalize(b, x, range(node.axis(-1), x.rank), node.attr("epsilon", 1e-5), centred)
    return [scale_and_shift(b, result, node.input(1), node.input(2)), mean, inverse]


@converter("LpNormalization")
def unit_length(b: Builder, node: Node) -> Tensor:
    x, axes = node.inputs[0], [node.axis(-1)]
    if node.attr("p", 2) == 1:
        total = b.reduce("ReduceSum", b.op("Abs", x), axes, widened(x.dtype))
    else:
        total = b.reduce("ReduceSumSquare", x, axes, widened(x.dtype))
    total = b.op("Where", b.op("Equal", total, 0), 1, total)
    return b.div(x, b.cast(total if node.attr("p", 2) == 1 else b.op("Sqrt", total), x.dtype))


@converter("InstanceNormalization")
def instance_norm(b: Builder, node: Node) -> Tensor:
    x, scale, shift = node.inputs
    result = normalize(b, x, range(2, x.rank), node.attr("epsilon", 1e-5))[0]
    return scale_and_shift(b, result, per_channel(b, scale, x), per_channel(b, shift, x))


def group_normalize(b: Builder, x: Tensor, groups: int, scale: Tensor, shift: Tensor, epsilon: float) -> list[Tensor]:
    """As `normalize`. The scale and shift may be given for each channel or for each group."""
    grouped = b.reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    result, *statistics = normalize(b, grouped, range(2, grouped.rank), epsilon)
    result = b.reshape(result, x.shape) if scale.size == x.shape[1] else result
    result = scale_and_shift(b, result, per_channel(b, scale, result), per_channel(b, shift, result))
    return [b.reshape(result, x.shape), *statistics]


@converter("GroupNormalization")
def group_norm(b: Builder, node: Node) -> Tensor:
    x, scale, shift = node.inputs
    return group_normalize(b, x, node.attrs["num_groups"], scale, shift, node.attr("epsilon", 1e-5))[0]


@converter("BatchNormalization")
def batch_norm(b: Builder, node: Node) -> list[Tensor]:
    (x, scale, shift, mean, variance), epsilon = node.inputs, node.attr("epsilon", 1e-5)
    if not node.attr("training_mode", node.wants(1)):
        scale, shift, mean, variance = (b.cast(tensor, widened(x.dtype)) for tensor in node.inputs[1:])
        factor = b.mul(scale, b.op("Rsqrt", b.add(variance, epsilon)))
        offset = b.sub(shift, b.mul(mean, factor))
        return [scale_and_shift(b, x, per_channel(b, factor, x), per_channel(b, offset, x))]
    result, *statistics, _ = normalize(b, x, [0, *range(1 + mean.rank, x.rank)], epsilon)
    statistics = [b.cast(b.reshape(statistic, mean.shape), mean.dtype) for statistic in statistics]
    momentum = node.attr("momentum", 0.9)
    running = [
        b.op("Blend", old, new, momentum, 1 - momentum) for old, new in zip((mean, variance), statistics, strict=True)
    ]
    return [scale_and_shift(b, result, per_channel(b, scale, x), per_channel(b, shift, x)), *running, *statistics]


@converter("LRN")
def local_response_norm(b: Builder, node: Node) -> Tensor:
    """A sum over neighbouring channels is a pooling, with the channel axis moved into the field."""
    x, size = b.cast(node.inputs[0], widened(node.inputs[0].dtype)), node.attrs["size"]
    if not 1 <= size <= limits.AXIS_ELEMENTS:
        raise ValueError(f"its size is {size}, and not from 1 to {limits.AXIS_ELEMENTS:,}")
    squares = b.move_axis(b.reshape(b.mul(x, x), (*x.shape[:2], math.prod(x.shape[2:]))), 1, 2)
    window = Window(x.shape[1], x.shape[1], size, pad_before=(size - 1) // 2)
    sums = b.reshape(b.move_axis(b.op("SumPool", squares, windows=(window,)), 2, 1), x.shape)
    base = b.add(b.mul(sums, node.attr("alpha", 1e-4) / size), node.attr("bias", 1.0))
    return b.cast(b.mul(x, b.op("Exp", b.mul(b.op("Log", base), -node.attr("beta", 0.75)))), node.inputs[0].dtype)
