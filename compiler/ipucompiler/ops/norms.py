"""Softmax and normalisation. On the chip these are chains of reductions and broadcasts, and so they are here."""

import math

import numpy as np

from ipucompiler.builder import Builder
from ipucompiler.formats import HALF, widened
from ipucompiler.graph import Op, Tensor
from ipucompiler.ops.elementwise import Rates, elementwise
from ipucompiler.ops.registry import OpDefinition, Results, like_input, register


def _shifted_exponentials(b: Builder, op: Op, total_type: np.dtype) -> tuple[Tensor, Tensor, Tensor]:
    x, axes = op.inputs[0], op.attrs["axes"]
    shifted = b.sub(x, b.reduce("ReduceMax", x, axes))
    exponentials = b.op("Exp", shifted)
    return shifted, exponentials, b.reduce("ReduceSum", exponentials, axes, total_type)


def _expand_softmax(b: Builder, op: Op) -> Tensor:
    """As in ONNX's definition, a total of halves is rounded to half, unless it could overflow."""
    x = op.inputs[0]
    fits_half = x.dtype == HALF and math.prod(x.shape[axis] for axis in op.attrs["axes"]) <= float(np.finfo(HALF).max)
    _, exponentials, total = _shifted_exponentials(b, op, HALF if fits_half else widened(x.dtype))
    return b.mul(exponentials, b.op("InverseOfTotal", total, to=widened(x.dtype)))


def _softmax_gradient(b: Builder, op: Op, gradient: Tensor, _: int) -> Tensor:
    overlap = b.reduce("ReduceSum", b.mul(gradient, op.output), op.attrs["axes"])
    return b.mul(b.sub(gradient, overlap), op.output)


def _expand_log_softmax(b: Builder, op: Op) -> Tensor:
    """The total is a double, charged as a float, so that a confident prediction's small loss survives beside the 1."""
    shifted, exponentials, total = _shifted_exponentials(b, op, np.dtype(np.float64))
    if op.output.dtype == total.dtype:
        # Nothing is wider than a double, so there the ones are summed apart from the rest.
        ones = b.op("Floor", exponentials)
        rest, ties = (b.reduce("ReduceSum", x, op.attrs["axes"]) for x in (b.sub(exponentials, ones), ones))
        return b.sub(shifted, b.op("Log1p", b.add(rest, b.sub(ties, 1))))
    return b.sub(shifted, b.op("LogOfTotal", total, to=widened(op.output.dtype)))


def _log_softmax_gradient(b: Builder, op: Op, gradient: Tensor, _: int) -> Tensor:
    return b.sub(gradient, b.mul(b.op("Exp", op.output), b.reduce("ReduceSum", gradient, op.attrs["axes"])))


elementwise("InverseOfTotal", lambda total, to: 1 / total, Rates(3, 3))
elementwise("LogOfTotal", lambda total, to: np.log(total), Rates(6, 6))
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
    wide = widened(x.dtype)
    if op.attrs["centred"]:
        mean = b.reduce("Mean", x, axes, wide)
        x = b.sub(x, mean)
    else:
        mean = b.full(_statistics_shape(op), 0, wide)
    variance = b.reduce("MeanSquare", x, axes, wide)
    inverse_deviation = b.op("InverseDeviation", variance, epsilon=op.attrs["epsilon"])
    return [b.mul(x, inverse_deviation), mean, variance, inverse_deviation]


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
    total = result * (slope * -share)
    total += gradient
    total -= level * share
    total *= inverse
    return total


elementwise("InverseDeviation", lambda variance, epsilon: 1 / np.sqrt(variance + epsilon), Rates(5, 5.25))
elementwise("NormalizeGrad", _normalize_grad, Rates(3.5, 1.75))
register("Normalize", OpDefinition(_infer_normalize, expand=_expand_normalize, gradients=_normalize_gradients))
