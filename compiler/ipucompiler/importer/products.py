"""Converters for matrix products."""

import math
from typing import Any

import numpy as np

from ipucompiler.builder import Builder
from ipucompiler.formats import FLOAT, is_float
from ipucompiler.graph import Tensor
from ipucompiler.importer.graphcore_serialisation import SERIALISATION_MODE, serialised_matmul
from ipucompiler.importer.nodes import Node, converter


def matmul(b: Builder, x: Tensor, w: Tensor, **attrs: Any) -> Tensor:
    """NumPy's matmul. Batch axes that both sides have become groups; broadcast ones fold into m or n."""
    if not (x.rank and w.rank):
        raise ValueError("a matrix product cannot take a scalar")
    batch = np.broadcast_shapes(x.shape[:-2], w.shape[:-2])
    shape = (*batch, *x.shape[-2:-1], *(w.shape[-1:] if w.rank > 1 else ()))
    rank = len(batch)
    x_shape = (*[1] * (rank + 2 - x.rank), *x.shape)
    w_shape = (*[1] * (rank + 2 - max(w.rank, 2)), *w.shape, *[1] * (w.rank == 1))
    both = [axis for axis in range(rank) if x_shape[axis] == w_shape[axis] != 1]
    x_only = [axis for axis in range(rank) if x_shape[axis] != 1 and axis not in both]
    w_only = [axis for axis in range(rank) if w_shape[axis] != 1 and axis not in both]
    rows, columns = rank, rank + 1
    x = _regroup(b, x, x_shape, [both, [*x_only, rows], [columns]])
    w = _regroup(b, w, w_shape, [both, [rows], [*w_only, columns]])
    result = b.op("MatMul", x, w, **attrs)
    order, sizes = [*both, *x_only, rows, *w_only, columns], (*batch, x_shape[rows], w_shape[columns])
    if order != sorted(order):
        result = b.transpose(b.reshape(result, [sizes[axis] for axis in order]), np.argsort(order).tolist())
    return b.reshape(result, shape)


def _regroup(b: Builder, x: Tensor, shape: tuple[int, ...], groups: list[list[int]]) -> Tensor:
    """Merge each group of axes into one. Axes in no group have size 1."""
    order = [axis for group in groups for axis in group]
    if order != sorted(order):
        x = b.transpose(b.reshape(x, shape), order + [axis for axis in range(len(shape)) if axis not in order])
    return b.reshape(x, [math.prod(shape[axis] for axis in group) for group in groups])


@converter("MatMul")
def matrix_product(b: Builder, node: Node) -> Tensor:
    if SERIALISATION_MODE in node.attrs:
        return serialised_matmul(b, node, matmul)
    return matmul(b, *node.inputs)


@converter("Gemm")
def gemm(b: Builder, node: Node) -> Tensor:
    x, w = (
        b.move_axis(node.inputs[at], -1, -2) if node.attr(flag) else node.inputs[at]
        for at, flag in enumerate(("transA", "transB"))
    )
    addend, alpha, beta = node.input(2), node.attr("alpha", 1), node.attr("beta", 1)
    dtype = x.dtype if is_float(x.dtype) or alpha % 1 == beta % 1 == 0 else FLOAT
    result = b.scale(b.cast(matmul(b, x, w), dtype), alpha)
    return b.cast(b.add(result, b.scale(b.cast(addend, dtype), beta)) if addend and beta else result, x.dtype)
