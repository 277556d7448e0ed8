"""Number formats: what a type takes on a tile, and how the host holds it."""

from functools import cache
from typing import Literal

import ml_dtypes
import numpy as np

Format = Literal["float", "half", "quarter", "int"]
"""The kinds of number that a tile computes in."""

FLOAT = np.dtype(np.float32)
HALF = np.dtype(np.float16)
QUARTER = np.dtype(ml_dtypes.float8_e4m3)
"""The chip's FP8, with a scale for each tensor. No ONNX type maps to it: only the op ToQuarter makes it."""
INDEX = np.dtype(np.int64)
BOOL = np.dtype(np.bool_)

VECTOR_BYTES = 8
"""The width of a tile's data path."""

BLOCK_ELEMENTS = 2**15
"""The host runs a chain of array operations on this many elements at a time, so that they stay in its cache."""

_FLOATS: dict[int, Format] = {4: "float", 2: "half", 1: "quarter"}


@cache
def is_float(dtype: np.dtype) -> bool:
    return "float" in dtype.name


def is_convertible(dtype: np.dtype) -> bool:
    """Whether `precision=` applies. Floats of a byte or less are quantised data, and stay as they are."""
    return is_float(dtype) and dtype.itemsize > 1


def tile_bytes(dtype: np.dtype) -> int:
    """A tile has no 64-bit types."""
    return min(dtype.itemsize, 4)


def vector_width(dtype: np.dtype) -> int:
    return VECTOR_BYTES // tile_bytes(dtype)


def native(dtype: np.dtype) -> Format:
    """The format that `dtype` is costed as."""
    return _FLOATS[tile_bytes(dtype)] if is_float(dtype) else "int"


@cache
def held_as(dtype: np.dtype) -> np.dtype:
    """The type of the arrays that kernels see. Narrow floats sit in float32, where BLAS and SIMD can reach them."""
    if is_float(dtype):
        return FLOAT if dtype.itemsize < 4 else dtype
    return dtype if dtype.kind in "biu" else np.dtype(np.int8)


def widened(dtype: np.dtype) -> np.dtype:
    """The type in which sums of `dtype` are kept."""
    return held_as(dtype) if is_float(dtype) else dtype
