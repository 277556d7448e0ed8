"""Synthetic inputs. A shuffled stratified sample has the mean and spread of its distribution, whatever the seed."""

import math
from statistics import NormalDist

import numpy as np

from popart.enums import SyntheticDataMode

_QUANTILE_TABLE_SIZE = 1 << 14


def synthetic_data(
    mode: SyntheticDataMode, shape: tuple[int, ...], dtype: np.dtype, random: np.random.Generator
) -> np.ndarray:
    count = math.prod(shape)
    if mode is SyntheticDataMode.Zeros or count == 0:
        return np.zeros(shape, dtype)
    quantiles = (random.permutation(count) + random.uniform(0.25, 0.75, count)) / count
    values = _normal(quantiles) if mode is SyntheticDataMode.RandomNormal else _uniform(quantiles, dtype)
    if dtype.kind == "u":
        values = np.abs(values)
    return (np.rint(values) if dtype.kind in "iub" else values).astype(dtype).reshape(shape)


def _normal(quantiles: np.ndarray) -> np.ndarray:
    """Inverts the distribution through a table, since NumPy has no inverse of erf."""
    points = np.linspace(-6, 6, _QUANTILE_TABLE_SIZE)
    return np.interp(quantiles, [*map(NormalDist().cdf, points)], points)


def _uniform(quantiles: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Covers the whole range of the type on the device; signed types leave out their lowest value, to centre on 0."""
    if dtype.kind == "b":
        return quantiles
    if dtype.kind not in "iu":
        import ml_dtypes

        return (2 * quantiles - 1) * float(ml_dtypes.finfo(dtype).max)
    highest = np.iinfo(f"{dtype.kind}{min(dtype.itemsize, 4)}").max
    lowest = -highest if dtype.kind == "i" else 0
    return lowest + np.floor(quantiles * (highest - lowest + 1))
