"""Matrix products on the host, rounded as the chip's partial sums would be."""

import math
import operator
from functools import reduce

import numpy as np

from ipucompiler.arithmetic import Arithmetic
from ipucompiler.formats import HALF, is_float
from ipucompiler.graph import Op
from ipucompiler.tiles.layout import ceil_div

_SHORTEST_STRETCH, _LONGEST_STRETCH = 16, 1024
_MOST_STRETCHES, _MOST_ROUNDINGS = 256, 2**20


def multiply(op: Op, arithmetic: Arithmetic, left: np.ndarray, right: np.ndarray, sums: int) -> np.ndarray:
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


def planned_sums(op: Op) -> int:
    return op.plan.plan.partial_sums if op.plan else 1
