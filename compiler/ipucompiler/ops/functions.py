"""Array functions that NumPy lacks, or has with other rules than ONNX's."""

import math
from collections.abc import Callable, Sequence
from functools import wraps

import numpy as np

from ipucompiler.formats import BLOCK_ELEMENTS


def blockwise(function: Callable[[np.ndarray], np.ndarray]) -> Callable[[np.ndarray], np.ndarray]:
    """Run a chain of array operations on one cache-sized block at a time."""

    @wraps(function)
    def run(x: np.ndarray) -> np.ndarray:
        x = x if x.dtype.kind == "f" else x.astype(np.float32)
        if x.ndim and x.size <= BLOCK_ELEMENTS:
            return function(x)
        result = np.empty(x.shape, x.dtype)
        flat, flat_result = x.reshape(-1), result.reshape(-1)
        for start in range(0, x.size, BLOCK_ELEMENTS):
            flat_result[start : start + BLOCK_ELEMENTS] = function(flat[start : start + BLOCK_ELEMENTS])
        return result

    return run


def _polynomial(x: np.ndarray, coefficients: Sequence[float]) -> np.ndarray:
    """Horner's rule, in place; the highest power comes first."""
    total = x * coefficients[0]
    for coefficient in coefficients[1:-1]:
        total += coefficient
        total *= x
    total += coefficients[-1]
    return total


# A least-squares fit of atanh(erf(x)) / x in powers of x squared, on [0, 4.2]. The error in erf is below 3e-7.
_ERF_SERIES = (
    1.590069908e-07,
    -5.986463760e-06,
    8.971701186e-05,
    -6.257304701e-04,
    -1.843720559e-04,
    1.027654767e-01,
    1.128379706e00,
)
_ERF_SATURATES = 4.2


def _erf(x: np.ndarray) -> np.ndarray:
    if x.dtype == np.float64:
        return np.frompyfunc(math.erf, 1, 1)(x).astype(x.dtype)
    series = _polynomial(np.minimum(x * x, _ERF_SATURATES**2), _ERF_SERIES)
    series *= x
    return np.tanh(series, out=series)


erf = blockwise(_erf)


@blockwise
def gelu(x: np.ndarray) -> np.ndarray:
    return (_erf(x * math.sqrt(0.5)) + 1) * (x * 0.5)


@blockwise
def gelu_slope(x: np.ndarray) -> np.ndarray:
    return (_erf(x * math.sqrt(0.5)) + 1) * 0.5 + x * np.exp(x * x * -0.5) / math.sqrt(2 * math.pi)


GELU_SCALE, GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


@blockwise
def gelu_tanh(x: np.ndarray) -> np.ndarray:
    return (np.tanh(x * (x * x * GELU_CUBIC + 1) * GELU_SCALE) + 1) * (x * 0.5)


@blockwise
def gelu_tanh_slope(x: np.ndarray) -> np.ndarray:
    tanh = np.tanh(x * (x * x * GELU_CUBIC + 1) * GELU_SCALE)
    return (1 + tanh + x * (1 - tanh * tanh) * (x * x * (3 * GELU_CUBIC) + 1) * GELU_SCALE) * 0.5


@blockwise
def sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def relu(x: np.ndarray) -> np.ndarray:
    """NumPy vectorises `clip` between scalars, but not `maximum` with one."""
    return x.clip(x.dtype.type(0), x.dtype.type(np.inf) if x.dtype.kind == "f" else None)


def divide(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Integers round towards zero."""
    return x / y if x.dtype.kind == "f" else (x - np.fmod(x, y)) // y


def power(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    if y.size == 1 and y.ndim <= x.ndim and y.item() in (2, 3):
        return x * x if y.item() == 2 else x * x * x
    if x.dtype.kind == "f":
        return np.power(x, y.astype(x.dtype))
    return np.power(x, y) if y.dtype.kind in "iu" and (y >= 0).all() else np.power(x.astype(np.float64), y)
