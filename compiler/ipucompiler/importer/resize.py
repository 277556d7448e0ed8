"""Resize and Upsample. One axis at a time, each output is a weighted sum of a few inputs known at compile time."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import numpy as np

from ipucompiler import host_memory
from ipucompiler.builder import Builder, resized
from ipucompiler.formats import BOOL, FLOAT, is_float
from ipucompiler.graph import Tensor
from ipucompiler.importer.nodes import Node, checked_axis, converter
from ipucompiler.importer.shapes import take_known

_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
    "pytorch": np.floor,
}
_NEGLIGIBLE = 1e-6
"""Of a pixel. Scales are stored as floats, so a coordinate that should be whole or half is only nearly so."""


@dataclass(frozen=True)
class _Axis:
    index: int
    inputs: int
    outputs: int
    scale: float
    region: tuple[float, float]


def _axes(node: Node) -> list[_Axis]:
    x, is_old = node.inputs[0], node.type == "Upsample" or node.opset < 11
    axes = [checked_axis(axis, x.rank) for axis in node.attr("axes", range(x.rank))]
    lengths, sizes = np.array([x.shape[axis] for axis in axes]), node.setting("sizes", 3)
    if not sizes:
        scales = np.array(node.setting("scales", 1 if is_old else 2) or (), FLOAT)
        if len(scales) != len(axes) or not (np.isfinite(scales) & (scales > 0)).all():
            raise ValueError(f"it needs {len(axes)} positive scales, or as many sizes")
        sizes = [int(size) for size in scales * lengths.astype(FLOAT)]
    elif (policy := node.attr("keep_aspect_ratio_policy", "stretch")) == "stretch":
        scales = sizes / np.maximum(lengths, 1)
    else:
        scales = np.full(len(axes), {"not_larger": min, "not_smaller": max}[policy](sizes / lengths))
        sizes = [int(size + 0.5) for size in scales * lengths]
    is_cropped = node.attr("coordinate_transformation_mode") == "tf_crop_and_resize"
    roi = (is_cropped and node.setting("roi", 1)) or [0] * len(axes) + [1] * len(axes)
    regions = zip(roi[: len(axes)], roi[len(axes) :], strict=True)
    return [_Axis(*fields) for fields in zip(axes, lengths.tolist(), sizes, scales.tolist(), regions, strict=True)]


def _coordinates(mode: str, axis: _Axis) -> np.ndarray:
    """Where each output lies among the inputs."""
    at, last = np.arange(axis.outputs, dtype=float), axis.inputs - 1
    centred = (at + 0.5) / axis.scale - 0.5
    match mode:
        case "half_pixel":
            return centred
        case "half_pixel_symmetric":
            return centred + (axis.inputs - axis.outputs / axis.scale) / 2
        case "pytorch_half_pixel":
            return centred * (axis.outputs > 1)
        case "tf_half_pixel_for_nn":
            return centred + 0.5
        case "asymmetric":
            return at / axis.scale
        case "align_corners":
            return at * last / max(axis.outputs - 1, 1)
        case "tf_crop_and_resize":
            start, end = axis.region
            return last * (start + (end - start) * (at / (axis.outputs - 1) if axis.outputs > 1 else at + 0.5))
    raise ValueError(f"there is no coordinate transformation {mode!r}")


def _cubic_weights(distance: np.ndarray, a: float) -> np.ndarray:
    """Keys' cubic convolution kernel."""
    near, far = ((a + 2) * distance - (a + 3)) * distance**2 + 1, a * (((distance - 5) * distance + 8) * distance - 4)
    return np.where(distance <= 1, near, far * (distance < 2))


def _nearest(b: Builder, x: Tensor, axis: _Axis, sources: np.ndarray) -> Tensor:
    repeats = axis.outputs // axis.inputs
    if not np.array_equal(sources, np.arange(axis.inputs).repeat(repeats)):
        return take_known(b, x, axis.index, sources)
    column = b.reshape(x, (*x.shape[: axis.index + 1], 1, *x.shape[axis.index + 1 :]))
    repeated = b.expand(column, resized(column.shape, axis.index + 1, repeats))
    return b.reshape(repeated, resized(x.shape, axis.index, axis.outputs))


def _interpolated(b: Builder, node: Node, x: Tensor, axis: _Axis, at: np.ndarray) -> Tensor:
    is_cubic, squeeze = node.attr("mode") == "cubic", min(axis.scale, 1) if node.attr("antialias") else 1
    reach = math.ceil((2 if is_cubic else 1) / squeeze)
    taps = np.floor(at).astype(int) + np.arange(1 - reach, reach + 1)[:, None]
    distance = np.abs(taps - at) * squeeze
    weights = _cubic_weights(distance, node.attr("cubic_coeff_a", -0.75)) if is_cubic else np.maximum(1 - distance, 0)
    if node.attr("exclude_outside"):
        weights *= (taps >= 0) & (taps < axis.inputs)
    totals = weights.sum(axis=0)
    weights /= np.where(totals, totals, 1)
    terms = (
        b.mul(take_known(b, x, axis.index, np.clip(tap, 0, axis.inputs - 1)), _along(b, weight, x, axis, x.dtype))
        for tap, weight in zip(taps, weights, strict=True)
        if weight.any() or not weights.any()
    )
    return reduce(b.add, terms)


def _along(b: Builder, values: np.ndarray, x: Tensor, axis: _Axis, dtype: np.dtype) -> Tensor:
    return b.constant(values.reshape(resized((1,) * x.rank, axis.index, -1)), dtype)


@converter("Resize", "Upsample")
def resize(b: Builder, node: Node) -> Tensor:
    source, mode, is_old = node.inputs[0], node.attr("mode", "nearest"), node.type == "Upsample" or node.opset < 11
    if mode not in ("nearest", "linear", "bilinear", "cubic"):
        raise ValueError(f"there is no mode {mode!r}")
    # PopART's own nearest mode picks the elements that torch's `interpolate` does.
    as_torch = mode == "nearest" and node.attr("nearest_mode") == "pytorch"
    transformation = "asymmetric" if is_old or as_torch else node.attr("coordinate_transformation_mode", "half_pixel")
    x, outside = source if mode == "nearest" or is_float(source.dtype) else b.cast(source, FLOAT), []
    # Shrinking first leaves less work for the other axes.
    for axis in sorted(_axes(node), key=lambda axis: axis.scale):
        if not axis.outputs:
            x = b.slice(x, axis.index, 0, 0)
            continue
        host_memory.require_bytes(256 * axis.outputs, f"laying out {b.origin}")
        at = _coordinates(transformation, axis)
        halves = np.round(2 * at) / 2
        at = np.where(np.abs(at - halves) < _NEGLIGIBLE * np.maximum(np.abs(at) / 8, 1), halves, at)
        if transformation == "tf_crop_and_resize":
            outside.append(_along(b, (at < 0) | (at > axis.inputs - 1), x, axis, BOOL))
        if np.array_equal(at, np.arange(axis.inputs)) or (as_torch and axis.outputs == axis.inputs):
            continue
        if mode == "nearest":
            by_default = ("ceil" if axis.scale < 1 else "floor") if is_old else "round_prefer_floor"
            rounding = node.attr("nearest_mode", by_default)
            x = _nearest(b, x, axis, np.clip(_ROUNDINGS[rounding](at), 0, axis.inputs - 1).astype(int))
        else:
            x = _interpolated(b, node, x, axis, at)
    for is_outside in outside:
        x = b.op("Where", is_outside, node.attr("extrapolation_value", 0), x)
    if x.dtype != source.dtype:
        limits = np.iinfo(source.dtype)
        x = b.cast(b.op("Clip", b.op("Round", x), limits.min, limits.max), source.dtype)
    return x
