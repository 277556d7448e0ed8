"""Softmax and normalisation. On the chip these are chains of reductions and broadcasts, and so they are here."""

from ipucompiler.builder import Builder
from ipucompiler.formats import widened
from ipucompiler.graph import Op, Tensor
from ipucompiler.ops.registry import OpDefinition, Results, like_input, register


def _shifted_exponentials(b: Builder, op: Op) -> tuple[Tensor, Tensor, Tensor]:
    x, axes = op.inputs[0], op.attrs["axes"]
    shifted = b.sub(x, b.reduce("ReduceMax", x, axes))
    exponentials = b.op("Exp", shifted)
    return shifted, exponentials, b.reduce("ReduceSum", exponentials, axes, widened(x.dtype))


def _expand_softmax(b: Builder, op: Op) -> Tensor:
    _, exponentials, total = _shifted_exponentials(b, op)
    return b.mul(exponentials, b.cast(b.op("Reciprocal", total), op.output.dtype))


def _softmax_gradient(b: Builder, op: Op, gradient: Tensor, _: int) -> Tensor:
    overlap = b.reduce("ReduceSum", b.mul(gradient, op.output), op.attrs["axes"])
    return b.mul(b.sub(gradient, overlap), op.output)


def _expand_log_softmax(b: Builder, op: Op) -> Tensor:
    shifted, _, total = _shifted_exponentials(b, op)
    return b.sub(shifted, b.cast(b.op("Log", total), op.output.dtype))


def _log_softmax_gradient(b: Builder, op: Op, gradient: Tensor, _: int) -> Tensor:
    return b.sub(gradient, b.mul(b.op("Exp", op.output), b.reduce("ReduceSum", gradient, op.attrs["axes"])))


register("Softmax", OpDefinition(like_input, expand=_expand_softmax, gradient=_softmax_gradient))
register("LogSoftmax", OpDefinition(like_input, expand=_expand_log_softmax, gradient=_log_softmax_gradient))


def _statistics_shape(op: Op) -> tuple[int, ...]:
    return tuple(1 if axis in op.attrs["axes"] else size for axis, size in enumerate(op.inputs[0].shape))


def _infer_normalize(op: Op) -> Results:
    statistic = (_statistics_shape(op), widened(op.inputs[0].dtype))
    return [*like_input(op), statistic, statistic, statistic]


def _expand_normalize(b: Builder, op: Op) -> list[Tensor]:
    """Results: x with mean 0 and variance 1 over `axes`, then its mean, variance and inverse standard deviation.

    With `centred=False` the mean is taken to be zero, which gives RMS normalisation.
    """
    x, axes = op.inputs[0], op.attrs["axes"]
    shape, wide = _statistics_shape(op), widened(x.dtype)
    share = op.outputs[1].size / max(x.size, 1)
    if op.attrs["centred"]:
        mean = b.mul(b.reduce("ReduceSum", x, axes, wide), share)
        x = b.sub(x, b.cast(mean, x.dtype))
    else:
        mean = b.full(shape, 0, wide)
    variance = b.mul(b.reduce("ReduceSumSquare", x, axes, wide), share)
    inverse_deviation = b.op("Rsqrt", b.add(variance, op.attrs["epsilon"]))
    return [b.mul(x, b.cast(inverse_deviation, x.dtype)), mean, variance, inverse_deviation]


def _normalize_gradient(b: Builder, op: Op, gradient: Tensor, _: int) -> Tensor:
    normalized, axes = op.output, op.attrs["axes"]
    along = b.mul(normalized, b.reduce("ReduceMean", b.mul(gradient, normalized), axes))
    if op.attrs["centred"]:
        gradient = b.sub(gradient, b.reduce("ReduceMean", gradient, axes))
    return b.mul(b.sub(gradient, along), b.cast(op.outputs[3], gradient.dtype))


register("Normalize", OpDefinition(_infer_normalize, expand=_expand_normalize, gradient=_normalize_gradient))
