"""Combines partial results that lie on different tiles."""

import numpy as np

from ipucompiler.costs import vertices
from ipucompiler.lowering import Lowering
from ipucompiler.program import Placed
from ipucompiler.tiles.layout import Layout, ceil_div, remember
from ipucompiler.tiles.mapping import MIN_TILE_BYTES, even_grid, whole
from ipucompiler.tiles.traffic import Need


def combine_partials(
    lowering: Lowering, partials: Placed, combine: np.ufunc, dtype: np.dtype, layout: Layout | None = None
) -> Placed:
    """Reduce away the leading axis. The result takes `layout`, or else is spread evenly over the chip."""
    while True:
        depth, *rest = partials.shape
        fan_in = int(vertices.stage_fan_in(depth, max(int(vertices.reduction_stages(depth)), 1)))
        left = ceil_div(depth, fan_in)
        fewest = ceil_div(MIN_TILE_BYTES // partials.element_bytes, fan_in)
        if left == 1:
            result = even_grid(tuple(rest), lowering.num_tiles, fewest) if layout is None else layout
            return _stage(lowering, partials, result, fan_in, combine, dtype)
        result = even_grid((left, *rest), lowering.num_tiles, fewest)
        partials = _stage(lowering, partials, result, fan_in, combine, partials.dtype)


def _stage(
    lowering: Lowering, partials: Placed, result: Layout, fan_in: int, combine: np.ufunc, dtype: np.dtype
) -> Placed:
    def vertex(box: int, piece: np.ndarray) -> np.ndarray:
        combined = combine.reduceat(piece, np.arange(0, len(piece), fan_in), axis=0, dtype=piece.dtype)
        return combined.reshape(result.extents[:, box])

    pieces = lowering.fetch((partials, _need(result, partials.shape, fan_in)))
    cycles = vertices.combine_cycles(result.elements, fan_in, partials.element_bytes, lowering.device.workers)
    return lowering.compute(f"Combine {combine.__name__}", vertex, pieces, result, dtype, cycles)


@remember
def _need(result: Layout, shape: tuple[int, ...], fan_in: int) -> Need:
    axes = result.axes()
    lo, hi = axes.pop(0) if len(result.shape) == len(shape) else whole(1)
    return Need.exactly(result.with_axes(shape, [(lo * fan_in, np.minimum(hi * fan_in, shape[0])), *axes]))
