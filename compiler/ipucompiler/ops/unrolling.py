"""Convolution on the host: each window is copied into a column, and BLAS multiplies the weights by the columns."""

import math
from collections.abc import Callable, Sequence
from itertools import product

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ipucompiler.tiles.windows import Window, patches

Multiply = Callable[[np.ndarray, np.ndarray], np.ndarray]

_UNROLLED_ELEMENTS, _CACHED_ELEMENTS = 2**21, 2**17
"""Groups and images are unrolled a few at a time, so that the copy stays small; with few channels, in the cache."""

_FEW_CHANNELS = 8
"""With no more outputs than this in a group, copying the columns takes longer than multiplying them."""


def convolve(
    x: np.ndarray, w: np.ndarray, windows: Sequence[Window], groups: int, multiply: Multiply, is_checked: bool
) -> np.ndarray:
    """[batch, groups x in, ...] by [groups x out, in, ...]. If products are checked, no needless one is computed."""
    rank, shape = len(windows), (len(x), len(w), *(window.outputs for window in windows))
    if any(window.input_dilation > 1 for window in windows):
        result = np.zeros(shape, x.dtype if x.dtype.kind == "f" else np.int64)
        for phase in product(*(window.phases() for window in windows)):
            outputs, taps, dense = zip(*phase, strict=True)
            result[..., *outputs] = convolve(x, w[..., *taps], dense, groups, multiply, is_checked)
        return result
    columns, weights = patches(x, windows), w.reshape(groups, len(w) // groups, -1)
    if windows and windows[-1].taps > windows[-1].outputs:
        return _in_blocks(columns, weights, rank, multiply, has_long_taps=True).reshape(shape)
    if rank > 1 and weights.shape[1] <= _FEW_CHANNELS and not is_checked:
        # One long run copies far faster than short rows, so take in what lies between the rows, and drop it after.
        steps = [stride // x.itemsize for stride in columns.strides[-rank:]]
        run = 1 + sum((size - 1) * step for size, step in zip(shape[2:], steps, strict=True))
        if min(steps) > 0 and run < 2 * math.prod(shape[2:]):
            runs = as_strided(columns, (*columns.shape[:-rank], run), (*columns.strides[:-rank], x.itemsize))
            wide = _in_blocks(runs, weights, 1, multiply)
            return as_strided(wide, shape, (*wide.strides[:2], *(step * wide.itemsize for step in steps))).copy()
    return _in_blocks(columns, weights, rank, multiply).reshape(shape)


def _in_blocks(
    columns: np.ndarray, weights: np.ndarray, rank: int, multiply: Multiply, has_long_taps: bool = False
) -> np.ndarray:
    """The last `rank` axes of `columns` are the positions. Gives [batch, groups x out, positions]."""
    (groups, channels, depth), positions = weights.shape, math.prod(columns.shape[columns.ndim - rank :])
    columns = columns.reshape(len(columns), groups, columns.shape[1] // groups, *columns.shape[2:])

    def block(images: slice, some: slice) -> np.ndarray:
        part = columns[images, some]
        if not has_long_taps:
            return multiply(weights[some], part.reshape(*part.shape[:2], depth, positions))
        # As in a weight gradient: the taps are the contiguous runs, and one image's product would be thin.
        rows = np.moveaxis(part, (0, *range(-rank, 0)), range(1, 2 + rank))
        result = multiply(weights[some], rows.reshape(len(rows), len(part) * positions, depth).swapaxes(1, 2))
        return result.reshape(len(rows), channels, len(part), positions).transpose(2, 0, 1, 3)

    fitting = (_CACHED_ELEMENTS if channels <= _FEW_CHANNELS else _UNROLLED_ELEMENTS) // max(depth * positions, 1)
    blocks = [
        [block(images, some) for some in _runs(groups, fitting)] for images in _runs(len(columns), fitting // groups)
    ]
    return _joined([_joined(row, 1) for row in blocks], 0).reshape(len(columns), groups * channels, positions)


def _runs(count: int, length: int) -> list[slice]:
    return [slice(start, start + max(length, 1)) for start in range(0, count, max(length, 1))]


def _joined(parts: list[np.ndarray], axis: int) -> np.ndarray:
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis)
