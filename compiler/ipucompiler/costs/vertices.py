"""Vertices that copy, cast and add up. `elements` counts those on one tile."""

import numpy as np

from ipucompiler.formats import VECTOR_BYTES


def copy_cycles(elements: np.ndarray, element_bytes: int) -> np.ndarray:
    return 150 + elements * (element_bytes / VECTOR_BYTES)


def rearrange_cycles(elements: np.ndarray, element_bytes: int) -> np.ndarray:
    """Changing how a tensor is blocked: it crosses the exchange once, and is then copied in short runs."""
    return 250 + elements * (1.25 + element_bytes / 4)


def cast_cycles(elements: np.ndarray, from_bytes: int, to_bytes: int) -> np.ndarray:
    return 200 + elements * (max(from_bytes, to_bytes) / VECTOR_BYTES)


def dynamic_slice_cycles(elements: np.ndarray, element_bytes: int) -> np.ndarray:
    """Reading or writing one serial pass's slice, at an offset known only at run time."""
    return 403 + elements * (2 * element_bytes / VECTOR_BYTES)


def accumulate_cycles(elements: np.ndarray, element_bytes: int) -> np.ndarray:
    return 359 + elements * (3 * element_bytes / VECTOR_BYTES)


def combine_cycles(outputs: np.ndarray, fan_in: np.ndarray | int, partial_bytes: int, workers: int) -> np.ndarray:
    """One stage of a reduction: each worker adds `fan_in` partials into two vectors of outputs at a time."""
    rounds = np.ceil(outputs / (workers * 2 * VECTOR_BYTES / partial_bytes))
    return 153 + workers * rounds * (2 * fan_in + 6)


def reduce_cycles(inputs: np.ndarray, outputs: np.ndarray, element_bytes: int, workers: int) -> np.ndarray:
    """Reducing what a tile already holds, a vector a cycle."""
    return workers * 17 + inputs * (element_bytes / VECTOR_BYTES) + 12 * np.ceil(outputs * element_bytes / VECTOR_BYTES)


def reduction_stages(depth: np.ndarray | int) -> np.ndarray:
    """Deep reductions go in stages, so that no tile hears from too many others."""
    return np.searchsorted([2, 16, 125], depth, side="right")


def stage_fan_in(depth: np.ndarray | int, stages_left: np.ndarray | int) -> np.ndarray:
    # The nudge keeps an exact root from being rounded up.
    return np.ceil(depth ** (1 / stages_left) - 1e-9)
