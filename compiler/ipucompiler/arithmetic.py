"""Rounds the results of kernels as the chip would."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ipucompiler.float_checks import check_result
from ipucompiler.formats import BLOCK_ELEMENTS, FLOAT, HALF, QUARTER, held_as, is_float
from ipucompiler.graph import Op

HALF_MAX = float(np.finfo(HALF).max)
_HALF_BITS, _HALF_MIN_EXPONENT = np.finfo(HALF).nmant, np.finfo(HALF).minexp
_EXPONENT = np.uint32(0x7F80_0000)


@dataclass
class Arithmetic:
    stochastic: np.random.Generator | None = None
    """If given, rounding to half goes up or down at random, without bias."""
    checks: bool = False
    """Whether overflow, division by zero and invalid operations are errors."""

    def store(
        self, op: Op, operands: Sequence[np.ndarray], result: np.ndarray, dtype: np.dtype, overwrite: bool = False
    ) -> np.ndarray:
        """Check and settle what an op, or one vertex of it, computed from these operands."""
        if self.checks and is_float(dtype):
            check_result(op, operands, np.asarray(result), dtype)
        return self.settle(result, dtype, overwrite)

    def settle(self, result: np.ndarray, dtype: np.dtype, overwrite: bool = False) -> np.ndarray:
        """Bring a kernel's result to values that `dtype` can store, in the type that holds them."""
        result = np.asarray(result)
        if dtype == HALF:
            return self._to_half(result, overwrite)
        if dtype == QUARTER or result.dtype is dtype is FLOAT:
            return result
        return result.astype(dtype, copy=False).astype(held_as(dtype), copy=False)

    def _to_half(self, values: np.ndarray, overwrite: bool) -> np.ndarray:
        """Several times faster than `astype`, since each step is vectorised and each block stays in the cache."""
        if values.dtype == np.float64:
            values = _narrowed(values)
        if not (overwrite and values.dtype == FLOAT and values.flags.forc and values.flags.writeable):
            values = values.astype(FLOAT)
        flat = values.ravel("K")
        for start in range(0, flat.size, BLOCK_ELEMENTS):
            block = flat[start : start + BLOCK_ELEMENTS]
            binades = _binades(block)
            if binades.max() >= HALF_MAX / 2:
                # Finite overflow saturates; infinities and NaNs pass through.
                np.clip(block, -HALF_MAX, HALF_MAX, out=block, where=np.isfinite(block))
                binades = _binades(block)
            _round(block, binades, _HALF_BITS, _HALF_MIN_EXPONENT, self.stochastic)
        return values


NEAREST = Arithmetic()


def round_to_bits(values: np.ndarray, bits: int, min_exponent: int) -> np.ndarray:
    """The nearest floats with this many bits of fraction, which are subnormal below `2**min_exponent`."""
    rounded = np.array(values, FLOAT, ndmin=1)
    _round(rounded, _binades(rounded), bits, min_exponent, None)
    return rounded.reshape(values.shape)


def from_host(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A copy of a user's array as kernels see it, converted if `precision=` changed its type."""
    converted = array if array.dtype == dtype else NEAREST.settle(array, dtype)
    return np.array(converted, held_as(dtype), order="C")


def _binades(values: np.ndarray) -> np.ndarray:
    """The power of two at or below each magnitude."""
    return (values.view(np.uint32) & _EXPONENT).view(FLOAT)


def _round(
    values: np.ndarray, binades: np.ndarray, bits: int, min_exponent: int, stochastic: np.random.Generator | None
) -> None:
    """Measure each value in units of its last place, and round that to a whole number. Both arrays are overwritten."""
    spacing = binades.clip(np.float32(2.0**min_exponent), np.float32(2.0**127), out=binades)
    spacing *= np.float32(2.0**-bits)
    values /= spacing
    if stochastic:
        lower = np.floor(values)
        np.add(lower, stochastic.random(values.shape, FLOAT) < values - lower, out=values)
    else:
        np.rint(values, out=values)
    values *= spacing


def _narrowed(doubles: np.ndarray) -> np.ndarray:
    """Floats that round to the same halves as these doubles: finite if they were, and off a tie if they were."""
    doubles = np.where(np.isfinite(doubles), doubles.clip(-HALF_MAX, HALF_MAX), doubles)
    floats = doubles.astype(FLOAT)
    is_inexact_and_even = (floats != doubles) & (floats.view(np.uint32) & 1 == 0)
    towards = np.where(doubles > floats, np.inf, -np.inf).astype(FLOAT)
    return np.where(is_inexact_and_even, np.nextafter(floats, towards), floats)
