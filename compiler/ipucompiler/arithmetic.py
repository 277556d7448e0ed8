"""Rounds the results of kernels as the chip would."""

from dataclasses import dataclass

import numpy as np

from ipucompiler.formats import FLOAT, HALF, QUARTER, held_as

HALF_MAX = float(np.finfo(np.float16).max)

_EXPONENT = np.uint32(0x7F80_0000)
_SMALLEST_NORMAL_HALF = np.float32(2.0**-14).view(np.uint32)
_SPARE_BITS = 13


@dataclass
class Arithmetic:
    stochastic: np.random.Generator | None = None
    """If given, rounding to half goes up or down at random, without bias."""

    def settle(self, result: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """Bring a kernel's result to values that `dtype` can store, in the type that holds them."""
        result, held = np.asarray(result), held_as(dtype)
        if dtype == HALF:
            return self.round_to_half(result.astype(held, copy=False))
        if dtype == QUARTER:
            return result
        return result.astype(dtype, copy=False).astype(held, copy=False)

    def round_to_half(self, values: np.ndarray) -> np.ndarray:
        if values.ndim and values.size and values.min() >= -HALF_MAX and values.max() <= HALF_MAX:
            return self._round_in_range(values)
        # Finite overflow saturates; infinities and NaNs pass through.
        rounded = self._round_in_range(np.atleast_1d(np.clip(np.nan_to_num(values), -HALF_MAX, HALF_MAX)))
        return np.where(np.isfinite(values), rounded.reshape(values.shape), values)

    def _round_in_range(self, values: np.ndarray) -> np.ndarray:
        binade = values.view(np.uint32) & _EXPONENT
        binade = np.maximum(binade, _SMALLEST_NORMAL_HALF, out=binade).view(np.float32)
        if self.stochastic:
            spacing = binade * np.float32(2.0**-10)
            lower = np.floor(values / spacing)
            return (lower + (self.stochastic.random(values.shape) < values / spacing - lower)) * spacing
        # Adding a large number pushes the spare bits off the end, several times faster than astype.
        binade *= np.float32(1.5 * 2**_SPARE_BITS)
        rounded = values + binade
        rounded -= binade
        return np.copysign(rounded, values, out=rounded)


def round_to_bits(values: np.ndarray, bits: int, min_exponent: int) -> np.ndarray:
    binade = np.clip((values.view(np.uint32) & _EXPONENT).view(FLOAT), 2.0**min_exponent, 2.0**100)
    binade *= np.float32(1.5 * 2 ** (23 - bits))
    return (values + binade) - binade


NEAREST = Arithmetic()


def from_host(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A copy of a user's array as kernels see it, converted if `precision=` changed its type."""
    converted = array if array.dtype == dtype else NEAREST.settle(array, dtype)
    return np.array(converted, held_as(dtype), order="C")
