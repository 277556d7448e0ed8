"""Softmax and normalisation. On the chip these are chains of reductions and broadcasts, and so they are here."""

import numpy as np

from ipucompiler.builder import Builder
from ipucompiler.formats import widened
from ipucompiler.graph import Op, Tensor
from ipucompiler.ops.elementwise import Rates, elementwise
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


def _normalize_gradients(b: Builder, op: Op, incoming: list[Tensor | None], _: list[bool]) -> list[Tensor]:
    (normalized, _mean, _variance, inverse), axes = op.outputs, op.attrs["axes"]
    of_result, of_mean, of_variance, of_inverse = incoming
    gradient, share = of_result or b.full(normalized.shape, 0, normalized.dtype), inverse.size / normalized.size
    # The parts of the gradient that lie along the ones and along the result, which normalising takes away.
    level = (
        b.reduce("ReduceSum", gradient, axes, inverse.dtype) if op.attrs["centred"] else b.constant(0, inverse.dtype)
    )
    slope = b.reduce("ReduceSum", b.mul(gradient, normalized), axes, inverse.dtype)
    if of_mean and op.attrs["centred"]:
        level = b.sub(level, b.div(of_mean, inverse))
    if of_variance:
        slope = b.sub(slope, b.div(b.mul(of_variance, 2), b.mul(inverse, inverse)))
    if of_inverse:
        slope = b.add(slope, b.mul(of_inverse, inverse))
    return [b.op("NormalizeGrad", gradient, normalized, level, slope, inverse, share=share)]


def _normalize_grad(
    gradient: np.ndarray, result: np.ndarray, level: np.ndarray, slope: np.ndarray, inverse: np.ndarray, share: float
) -> np.ndarray:
    return (gradient - result * (slope * share) - level * share) * inverse


elementwise("NormalizeGrad", _normalize_grad, Rates(3.5, 1.75))
register("Normalize", OpDefinition(_infer_normalize, expand=_expand_normalize, gradients=_normalize_gradients))
