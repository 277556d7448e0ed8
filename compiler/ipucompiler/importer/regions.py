"""Converters that pool regions of interest. The work depends on the regions' sizes, so its cost is estimated."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ipucompiler import host_memory
from ipucompiler.builder import Builder
from ipucompiler.graph import Tensor
from ipucompiler.importer.nodes import Node, converter
from ipucompiler.ops.opaque import opaque

_MOST_SAMPLES = 1024


def _image(x: np.ndarray, index: float) -> np.ndarray:
    if not 0 <= index < len(x):
        raise ValueError(f"a region names image {index} of {len(x)}")
    return x[int(index)]


@dataclass(frozen=True)
class _RegionMaxima:
    bins: tuple[int, ...]
    scale: float

    def __call__(self, x: np.ndarray, regions: np.ndarray) -> list[np.ndarray]:
        result = np.zeros((len(regions), x.shape[1], *self.bins), x.dtype)
        for pooled, region in zip(result, regions, strict=True):
            scaled = region[1:] * np.float32(self.scale)
            first, last = np.trunc(scaled + np.copysign(0.5, scaled)).reshape(2, 2)[:, ::-1]
            step = (np.maximum(last - first + 1, 1) / self.bins).astype(np.float32)
            for at in np.ndindex(self.bins):
                edges = (np.floor(np.array(at, np.float32) * step), np.ceil((np.array(at, np.float32) + 1) * step))
                lo, hi = (np.maximum(first + edge, 0).astype(int) for edge in edges)
                if (patch := _image(x, region[0])[:, lo[0] : hi[0], lo[1] : hi[1]]).size:
                    pooled[:, *at] = patch.max(axis=(1, 2))
        return [result]


@converter("MaxRoiPool")
def region_max_pool(b: Builder, node: Node) -> list[Tensor]:
    (x, regions), (rows, columns) = node.inputs, node.attrs["pooled_shape"]
    if x.rank != 4 or regions.shape[1:] != (5,):
        raise ValueError("it takes images, and five numbers for each region")
    pool = _RegionMaxima((rows, columns), node.attr("spatial_scale", 1))
    return opaque(b, pool, node.inputs, [((regions.shape[0], x.shape[1], rows, columns), x.dtype)])


@dataclass(frozen=True)
class _AlignedRegions:
    bins: tuple[int, int]
    scale: float
    samples: int
    """Along each side of a bin; 0 means about one for each pixel."""
    is_half_pixel: bool
    takes_largest: bool

    def _taps(self, start: float, end: float, bins: int, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Along one axis: the two pixels that each sample reads, and their weights, as [bin, sample x 2]."""
        if not np.isfinite(end - start):
            raise ValueError(f"a region runs from {start} to {end}")
        step = (end - start if self.is_half_pixel else max(end - start, 1)) / bins
        samples = self.samples or max(int(np.ceil(step)), 0)
        if samples > _MOST_SAMPLES:
            raise ValueError(f"a bin would take {samples:,} samples along a side, past the limit of {_MOST_SAMPLES:,}")
        at = start + step * (np.arange(bins)[:, None] + (np.arange(samples) + 0.5) / max(samples, 1))
        is_near, at = (at >= -1) & (at <= size), np.clip(at, 0, size - 1)
        low = at.astype(int)
        weights = np.hstack([(1 - (at - low)) * is_near, (at - low) * is_near])
        return np.hstack([low, np.minimum(low + 1, size - 1)]), weights

    def _samples(self, x: np.ndarray, regions: np.ndarray) -> Iterator[tuple[int, tuple[Any, ...], np.ndarray]]:
        """For each region: the pixels of an image that it reads, and their weights, as [bin, tap, bin, tap]."""
        for number, region in enumerate(regions):
            left, top, right, bottom = region * np.float32(self.scale) - np.float32(0.5 * self.is_half_pixel)
            rows, row_weights = self._taps(top, bottom, self.bins[0], x.shape[2])
            columns, column_weights = self._taps(left, right, self.bins[1], x.shape[3])
            if rows.size and columns.size:
                host_memory.require_bytes(16 * x.shape[1] * rows.size * columns.size, "sampling a region")
                weights = np.multiply.outer(row_weights, column_weights).astype(np.float32)
                yield number, (slice(None), rows[..., None, None], columns), weights

    def __call__(self, x: np.ndarray, regions: np.ndarray, images: np.ndarray) -> list[np.ndarray]:
        result = np.zeros((len(regions), x.shape[1], *self.bins), x.dtype)
        for number, pixels, weights in self._samples(x, regions):
            terms = _image(x, images[number])[pixels] * weights
            result[number] = terms.max(axis=(2, 4)) if self.takes_largest else 4 * terms.mean(axis=(2, 4))
        return [result]

    def slope(self, gradient: np.ndarray, x: np.ndarray, regions: np.ndarray, images: np.ndarray) -> list[np.ndarray]:
        result = np.zeros(x.shape, np.float32)
        for number, pixels, weights in self._samples(x, regions):
            shares = 4 / (weights.shape[1] * weights.shape[3])
            if self.takes_largest:
                terms = _image(x, images[number])[pixels] * weights
                is_largest = terms == terms.max(axis=(2, 4), keepdims=True)
                shares = is_largest / is_largest.sum(axis=(2, 4), keepdims=True)
            np.add.at(_image(result, images[number]), pixels, gradient[number][:, :, None, :, None] * weights * shares)
        return [result]


@converter("RoiAlign")
def aligned_regions(b: Builder, node: Node) -> list[Tensor]:
    (x, regions, images), bins = node.inputs, (node.attr("output_height", 1), node.attr("output_width", 1))
    if x.rank != 4 or 0 in x.shape[2:] or regions.shape != (images.size, 4):
        raise ValueError("it takes images, and four numbers and an image for each region")
    is_half_pixel = node.opset >= 16 and node.attr("coordinate_transformation_mode", "half_pixel") == "half_pixel"
    scale, samples = node.attr("spatial_scale", 1), node.attr("sampling_ratio", 0)
    pool = _AlignedRegions(bins, scale, samples, is_half_pixel, node.attr("mode") == "max")
    shape = (images.size, x.shape[1], *bins)
    return opaque(b, pool, node.inputs, [(shape, x.dtype)], math.prod(shape) * (samples or 2) ** 2, pool.slope)
