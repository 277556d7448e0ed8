"""Pooling: the maximum or the sum of each window. Averages are scaled sums."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import reduce

import numpy as np

from ipucompiler.builder import Builder
from ipucompiler.formats import vector_width
from ipucompiler.graph import Op, Shape, Tensor
from ipucompiler.lowering import Lowering
from ipucompiler.ops.registry import OpDefinition, Results, register
from ipucompiler.program import Placed
from ipucompiler.tiles.layout import Layout, ceil_div, remember
from ipucompiler.tiles.mapping import best_splits, share, whole
from ipucompiler.tiles.traffic import Need
from ipucompiler.tiles.windows import Window, patches


def _taps(x: np.ndarray, windows: Sequence[Window], fill: float) -> Iterator[np.ndarray]:
    view = patches(x, windows, fill)
    return (view[:, :, *tap] for tap in np.ndindex(*(window.taps for window in windows)))


def _max_pool(windows: Sequence[Window], x: np.ndarray) -> np.ndarray:
    return reduce(np.maximum, _taps(x, windows, -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min))


def _sum_pool(windows: Sequence[Window], x: np.ndarray) -> np.ndarray:
    return reduce(np.add, _taps(x, windows, 0))


def _max_tap(windows: Sequence[Window], x: np.ndarray) -> np.ndarray:
    """Which tap of each window is the first to hold its maximum."""
    largest = _max_pool(windows, x)
    winner, searching = np.zeros(largest.shape, np.int32), np.ones(largest.shape, bool)
    for tap in list(_taps(x, windows, np.nan if x.dtype.kind == "f" else np.iinfo(x.dtype).min))[:-1]:
        searching &= tap != largest
        winner += searching
    return winner


def _max_unpool(windows: Sequence[Window], gradient: np.ndarray, winner: np.ndarray) -> np.ndarray:
    """Adds each gradient at the place of its winning tap. The windows are the transposes of those that pooled."""
    field, (batch, channels) = [window.outputs for window in windows], gradient.shape[:2]
    size = math.prod(field)
    # One spare place at the end of each channel takes what falls outside the field.
    result = np.zeros((batch * channels, size + 1), gradient.dtype)
    if gradient.size:
        pooled = gradient[0, 0].size
        places = patches(np.arange(size).reshape(1, 1, *field), [window.transposed() for window in windows], size)
        targets = places.reshape(-1).take(winner.reshape(-1, pooled) * pooled + np.arange(pooled))
        targets += np.arange(0, result.size, size + 1)[:, None]
        np.add.at(result.reshape(-1), targets.reshape(-1), gradient.reshape(-1))
    return result[:, :size].reshape(batch, channels, *field)


def _infer(op: Op) -> Results:
    x = op.inputs[0]
    return [((*x.shape[:2], *(window.outputs for window in op.attrs["windows"])), op.attrs.get("to", x.dtype))]


@remember
def _split(shape: Shape, windows: tuple[Window, ...], grain: int, num_tiles: int) -> tuple[Layout, Need]:
    """Batch, vectors of channels and field are split; a window never is. Channels go first: they need no halo."""
    grains = (1, grain, *(1 for _ in windows))
    splits = best_splits(tuple(map(ceil_div, shape, grains)), num_tiles)
    tile = np.arange(math.prod(splits))
    at = np.unravel_index(tile, splits)
    axes = [share(whole(size), at[axis], splits[axis], grains[axis]) for axis, size in enumerate(shape)]
    result = Layout.of(shape, num_tiles, tile, axes)
    source_shape = (*shape[:2], *(window.inputs for window in windows))
    reach = [window.reach(outputs, whole(window.taps)) for window, outputs in zip(windows, axes[2:], strict=True)]
    private = [window.private_reach(at[axis], splits[axis]) for axis, window in enumerate(windows, start=2)]
    read, unshared = (result.with_axes(source_shape, axes[:2] + field) for field in (reach, private))
    return result, Need(read, unshared)


def _pooling(
    op_type: str,
    function: Callable[..., np.ndarray],
    slots_per_vector: int,
    gradient: Callable[..., Tensor] | None = None,
) -> None:
    def lower(lowering: Lowering, op: Op) -> Placed:
        windows, width = op.attrs["windows"], vector_width(op.inputs[0].dtype)
        layout, need = _split(op.output.shape, windows, width, lowering.num_tiles)
        operands = lowering.fetch(*((lowering.regroup(lowering.place(x), 1), need) for x in op.inputs))

        def vertex(box: int, *pieces: np.ndarray) -> np.ndarray:
            regions = zip(windows, need.layout.region(box)[2:], layout.region(box)[2:], strict=True)
            return function([w.local(inputs, outputs, slice(0, w.taps)) for w, inputs, outputs in regions], *pieces)

        batch, channels, *field = layout.extents
        taps = math.prod(window.taps / window.input_dilation for window in windows)
        rows = batch * ceil_div(channels, width) * np.prod(field[:-1], axis=0)
        cycles = 250 + layout.per_tile(rows * (30 + slots_per_vector * taps * field[-1]))
        return lowering.compute(op_type, vertex, operands, layout, op.output.dtype, cycles, minor=1)

    register(
        op_type,
        OpDefinition(_infer, lambda op, *arrays: function(op.attrs["windows"], *arrays), lower, gradient=gradient),
    )


def _transposed(op: Op) -> tuple[Window, ...]:
    return tuple(window.transposed() for window in op.attrs["windows"])


def _max_pool_gradient(builder: Builder, op: Op, gradient: Tensor, _: int) -> Tensor:
    winner = builder.op("MaxPoolTap", op.inputs[0], windows=op.attrs["windows"], to=np.dtype(np.int32))
    return builder.op("MaxPoolGrad", gradient, winner, windows=_transposed(op))


def _sum_pool_gradient(builder: Builder, op: Op, gradient: Tensor, _: int) -> Tensor:
    return builder.op("SumPool", gradient, windows=_transposed(op), to=op.inputs[0].dtype)


_pooling("MaxPool", _max_pool, 3, _max_pool_gradient)
_pooling("SumPool", _sum_pool, 3, _sum_pool_gradient)
_pooling("MaxPoolTap", _max_tap, 3)
_pooling("MaxPoolGrad", _max_unpool, 5)
