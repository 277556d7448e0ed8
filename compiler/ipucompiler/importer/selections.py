"""Converters for ops whose result is as long as the data makes it.

Each computes a result padded to an upper bound, and a count; the program is specialised on the count.
"""

import math
from dataclasses import dataclass

import numpy as np

from ipucompiler import folding
from ipucompiler.builder import Builder, resized
from ipucompiler.formats import BOOL, FLOAT, INDEX
from ipucompiler.graph import Tensor
from ipucompiler.importer.nodes import Node, converter
from ipucompiler.importer.shapes import take
from ipucompiler.ops.opaque import opaque
from ipucompiler.ops.registry import Results

_COUNT: Results = [((), INDEX)]


def _padded(values: np.ndarray, length: int) -> np.ndarray:
    return np.pad(values, [(0, length - len(values)), *[(0, 0)] * (values.ndim - 1)])


@dataclass(frozen=True)
class _TruePositions:
    def __call__(self, mask: np.ndarray) -> list[np.ndarray]:
        found = np.flatnonzero(mask)
        return [_padded(found, mask.size), np.array(len(found))]


def _true_positions(b: Builder, node: Node, x: Tensor) -> Tensor:
    positions, count = opaque(b, _TruePositions(), [b.cast(x, BOOL)], [((x.size,), INDEX), *_COUNT])
    return b.slice(positions, 0, 0, node.importer.count(count, x.size))


@converter("NonZero")
def non_zero(b: Builder, node: Node) -> Tensor:
    x = node.inputs[0]
    flat = _true_positions(b, node, x)
    rest, coordinates = b.reshape(flat, (1, flat.size)), list[Tensor]()
    for size in reversed(x.shape[1:]):
        outer = b.div(rest, size)
        rest, coordinates = outer, [b.sub(rest, b.mul(outer, size)), *coordinates]
    return b.slice(b.concat([rest, *coordinates], 0), 0, 0, x.rank)


@converter("Compress")
def compress(b: Builder, node: Node) -> Tensor:
    x, condition = node.inputs
    x, axis = (x, node.axis(0)) if "axis" in node.attrs else (b.flatten(x), 0)
    return take(b, x, axis, _true_positions(b, node, b.slice(condition, 0, 0, x.shape[axis])))


@dataclass(frozen=True)
class _Unique:
    is_sorted: bool

    def __call__(self, rows: np.ndarray) -> list[np.ndarray]:
        keys = rows if rows.dtype.kind in "biuf" else rows.astype(FLOAT)
        along = 0 if rows.shape[1] > 1 else None
        _, first, inverse, counts = np.unique(keys, True, True, True, along)
        order = np.arange(len(first)) if self.is_sorted else np.argsort(first)
        padded = [_padded(values[order], len(rows)) for values in (first, counts)]
        return [*padded, np.argsort(order)[inverse.ravel()], np.array(len(first))]


@converter("Unique")
def unique(b: Builder, node: Node) -> list[Tensor]:
    x = node.inputs[0]
    x, axis = (x, node.axis(0)) if "axis" in node.attrs else (b.flatten(x), 0)
    rows, length = b.flatten(b.move_axis(x, axis, 0), 1), x.shape[axis]
    search = _Unique(bool(node.attr("sorted", 1)))
    first, counts, inverse, count = opaque(
        b, search, [rows], [((length,), INDEX)] * 3 + _COUNT, rows.size * length.bit_length()
    )
    first, counts = (b.slice(padded, 0, 0, node.importer.count(count, length)) for padded in (first, counts))
    return [take(b, x, axis, first), first, inverse, counts]


@dataclass(frozen=True)
class _Suppression:
    is_centred: bool
    bound: int

    def __call__(
        self, boxes: np.ndarray, scores: np.ndarray, most: np.ndarray, overlap: np.ndarray, lowest: np.ndarray
    ) -> list[np.ndarray]:
        first, second = boxes[..., :2], boxes[..., 2:]
        corners = (first - second / 2, first + second / 2) if self.is_centred else (first, second)
        lo, hi = np.minimum(*corners), np.maximum(*corners)
        areas, chosen = (hi - lo).prod(axis=-1), []
        for image, kind in np.ndindex(scores.shape[:2]):
            left = np.argsort(-scores[image, kind], kind="stable")
            left = left[scores[image, kind, left] > lowest]
            for _ in range(min(int(most), len(left))):
                best, left = left[0], left[1:]
                chosen.append((image, kind, best))
                sides = np.minimum(hi[image, best], hi[image, left]) - np.maximum(lo[image, best], lo[image, left])
                shared = np.maximum(sides, 0).prod(axis=-1)
                left = left[~(shared / (areas[image, best] + areas[image, left] - shared) > overlap)]
                if not len(left):
                    break
        return [_padded(np.array(chosen, INDEX).reshape(-1, 3), self.bound), np.array(len(chosen))]


@converter("NonMaxSuppression")
def non_max_suppression(b: Builder, node: Node) -> Tensor:
    boxes, scores = node.inputs[:2]
    if scores.rank != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise ValueError(f"boxes of shape {list(boxes.shape)} do not go with scores of shape {list(scores.shape)}")
    defaults = [b.constant(0, INDEX), b.constant(0, FLOAT), b.constant(-np.inf, FLOAT)]
    settings = [b.reshape(node.input(at) or default, ()) for at, default in enumerate(defaults, start=2)]
    most = max(folding.evaluate(settings[0]).item(), 0) if folding.is_constant(settings[0]) else scores.shape[2]
    bound = math.prod(resized(scores.shape, 2, min(most, scores.shape[2])))
    search = _Suppression(bool(node.attr("center_point_box")), bound)
    chosen, count = opaque(
        b, search, [boxes, scores, *settings], [((bound, 3), INDEX), *_COUNT], bound * scores.shape[2]
    )
    return b.slice(chosen, 0, 0, node.importer.count(count, bound))
