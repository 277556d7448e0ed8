"""Reductions. The reduced axes stay, with size 1, and the result has the type `to`."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from ipucompiler.builder import Builder
from ipucompiler.costs.vertices import reduce_cycles
from ipucompiler.formats import is_float, widened
from ipucompiler.graph import Op, Tensor
from ipucompiler.lowering import Lowering
from ipucompiler.ops.registry import OpDefinition, Results, register
from ipucompiler.partials import combine_partials
from ipucompiler.program import Placed
from ipucompiler.tiles.layout import Layout, remember
from ipucompiler.tiles.mapping import MIN_TILE_BYTES, even_grid


def _infer(op: Op) -> Results:
    shape = tuple(1 if axis in op.attrs["axes"] else size for axis, size in enumerate(op.inputs[0].shape))
    return [(shape, op.attrs["to"])]


def _reduce(op: Op, x: np.ndarray, combine: np.ufunc, square: bool, mean: bool) -> np.ndarray:
    initial = combine.identity
    if initial is None:
        lowest, highest = (-np.inf, np.inf) if x.dtype.kind == "f" else _integer_range(x.dtype)
        initial = lowest if combine is np.maximum else highest
    dtype = op.output.dtype if op.output.dtype == np.float64 else x.dtype
    result = combine.reduce(x * x if square else x, op.attrs["axes"], dtype, keepdims=True, initial=initial)
    return result / _count(op) if mean else result


def _count(op: Op) -> int:
    return math.prod(op.inputs[0].shape[axis] for axis in op.attrs["axes"])


def _integer_range(dtype: np.dtype) -> tuple[int, int]:
    return (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def _lower(lowering: Lowering, op: Op, combine: np.ufunc, kernel: Callable[[Op, np.ndarray], np.ndarray]) -> Placed:
    """Each tile first reduces what it holds. Only if an output's inputs span tiles are partials exchanged."""
    x, axes, dtype = op.inputs[0], op.attrs["axes"], op.output.dtype
    if not x.size:
        return lowering.compute_whole(op.type, [lowering.place(x)], 0)[0]

    def regular() -> Layout:
        return even_grid(x.shape, lowering.num_tiles, MIN_TILE_BYTES // x.dtype.itemsize)

    source = lowering.place(x, regular)
    layout = _partials_layout(source.layout, axes)
    if layout is None:
        source = lowering.move(source, regular())
        layout = _partials_layout(source.layout, axes)
    assert layout is not None

    def vertex(box: int, piece: np.ndarray) -> np.ndarray:
        return kernel(op, piece).reshape(layout.extents[:, box])

    cycles = reduce_cycles(source.layout.elements, layout.elements, source.element_bytes, lowering.device.workers)
    if layout.shape == op.output.shape:
        return lowering.compute(op.type, vertex, [source], layout, dtype, cycles)
    partial_dtype = widened(x.dtype) if combine is np.add else x.dtype
    partials = lowering.compute(op.type, vertex, [source], layout, partial_dtype, cycles)
    return combine_partials(lowering, partials, combine, dtype)


@remember
def _partials_layout(source: Layout, axes: tuple[int, ...]) -> Layout | None:
    """Where local reductions leave their results; None unless the boxes line up along the reduced axes."""
    intervals, shape = source.axes(), list(source.shape)
    member, depth = np.zeros(len(source), np.int64), 1
    present = source.volumes > 0
    for axis in axes:
        lo, hi = intervals[axis]
        starts = np.unique(lo[present])
        at = np.minimum(np.searchsorted(starts, lo), len(starts) - 1)
        if (np.append(starts[1:], shape[axis])[at] != hi)[present].any():
            return None
        member, depth = member * len(starts) + at, depth * len(starts)
        intervals[axis], shape[axis] = (lo * 0, present.astype(np.int64)), 1
    if depth == 1:
        return source.with_axes(shape, intervals)
    return source.with_axes([depth, *shape], [(member, member + 1), *intervals])


def _spread(builder: Builder, op: Op, gradient: Tensor, _: int) -> Tensor:
    return builder.expand(builder.cast(gradient, op.inputs[0].dtype), op.inputs[0].shape)


def _square_gradient(builder: Builder, op: Op, gradient: Tensor, _: int) -> Tensor:
    """A vector of zeros gets zeros, even from under the root of a norm, whose slope there is infinite."""
    doubled = builder.op("Where", builder.op("Equal", op.output, 0), 0, builder.mul(gradient, 2))
    return builder.mul(op.inputs[0], builder.cast(doubled, op.inputs[0].dtype))


def _extreme_gradient(builder: Builder, op: Op, gradient: Tensor, _: int) -> Tensor:
    """Ties share the gradient equally."""
    winners = builder.cast(builder.op("Equal", op.inputs[0], op.output), gradient.dtype)
    return builder.mul(winners, builder.div(gradient, builder.reduce("ReduceSum", winners, op.attrs["axes"])))


def _product_gradient(builder: Builder, op: Op, gradient: Tensor, _: int) -> Tensor:
    """The product of the others, found without dividing by a zero."""
    x, axes = op.inputs[0], op.attrs["axes"]
    is_zero = builder.op("Equal", x, 0)
    safe, zeros = builder.op("Where", is_zero, 1, x), builder.cast(is_zero, x.dtype)
    others = builder.div(builder.mul(builder.reduce("ReduceProd", safe, axes), gradient), safe)
    return builder.op("Where", builder.op("Equal", builder.reduce("ReduceSum", zeros, axes), zeros), others, 0)


def _reduction(
    op_type: str, combine: np.ufunc, gradient: Callable[..., Tensor] | None, square: bool = False, mean: bool = False
) -> None:
    kernel = partial(_reduce, combine=combine, square=square, mean=mean)
    register(op_type, OpDefinition(_infer, kernel, partial(_lower, combine=combine, kernel=kernel), gradient=gradient))


_reduction("ReduceSum", np.add, _spread)
_reduction("ReduceSumSquare", np.add, _square_gradient, square=True)
_reduction("Mean", np.add, None, mean=True)
_reduction("MeanSquare", np.add, None, square=True, mean=True)
_reduction("ReduceProd", np.multiply, _product_gradient)
_reduction("ReduceMax", np.maximum, _extreme_gradient)
_reduction("ReduceMin", np.minimum, _extreme_gradient)


def _expand_mean(builder: Builder, op: Op) -> Tensor:
    """Floats are scaled by the reduction itself. Integers must be summed first."""
    x, axes = op.inputs[0], op.attrs["axes"]
    if is_float(x.dtype):
        return builder.reduce("Mean", x, axes, op.output.dtype)
    return builder.cast(builder.div(builder.reduce("ReduceSum", x, axes), _count(op)), op.output.dtype)


def _mean_gradient(builder: Builder, op: Op, gradient: Tensor, index: int) -> Tensor:
    return _spread(builder, op, builder.mul(gradient, 1 / _count(op)), index)


register("ReduceMean", OpDefinition(_infer, expand=_expand_mean, gradient=_mean_gradient))
