"""Casts with ONNX's `saturate` and `round_mode`, which bear only on floats of a byte or less."""

import ml_dtypes
import numpy as np
from onnx.numpy_helper import to_float8e8m0

from ipucompiler.builder import Builder
from ipucompiler.formats import is_float
from ipucompiler.graph import Tensor
from ipucompiler.ops.elementwise import Rates, elementwise


def onnx_cast(builder: Builder, x: Tensor, dtype: np.dtype, saturate: bool = True, round_mode: str = "up") -> Tensor:
    if round_mode not in ("up", "down", "nearest"):
        raise ValueError(f"round_mode must be up, down or nearest, not {round_mode!r}")
    if x.dtype == dtype or not is_float(dtype) or dtype.itemsize > 1:
        return builder.cast(x, dtype)
    return builder.op("NarrowCast", x, to=dtype, saturate=bool(saturate), round_mode=round_mode)


def _narrow_cast(x: np.ndarray, to: np.dtype, saturate: bool, round_mode: str) -> np.ndarray:
    """`Arithmetic.settle` then rounds to nearest, and makes NaN or infinity of what is still out of range."""
    if to == ml_dtypes.float8_e8m0fnu:
        return to_float8e8m0(x, saturate, round_mode).astype(np.float32)
    largest = float(ml_dtypes.finfo(to).max)
    return np.clip(x, -largest, largest) if saturate else x


elementwise("NarrowCast", _narrow_cast, Rates(2, 2, 2), lambda b, g, z, x: b.cast(g, x.dtype))
