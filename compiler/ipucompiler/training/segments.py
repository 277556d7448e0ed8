"""Cuts a forward pass into segments for recomputation, after Chen et al. (2016).

What crosses a cut is kept. While the backward pass is in one segment, memory holds that segment's activations and the
checkpoints before it.
"""

from collections.abc import Container, Sequence

import numpy as np

from ipucompiler.formats import tile_bytes
from ipucompiler.graph import Op, Tensor
from ipucompiler.passes.aliases import Storage

_BUDGETS_TRIED = 24
_SMALLEST_BUDGET_SHARE = 1 / 64


def best_cuts(ops: Sequence[Op], saved: Container[Tensor], storage: Storage) -> tuple[int, set[Tensor]]:
    """The position of the last cut, and the tensors that cross any. `saved` are those that the backward pass reads."""
    born = {x: at for at, op in enumerate(ops) for x in op.outputs if x in storage[x]}
    last_read = born | {root: at for at, op in enumerate(ops) for x in op.inputs for root in storage[x] if root in born}
    # Entry p of each is for a cut just before op p.
    saved_bytes, crossing_bytes = np.zeros((2, len(ops) + 1))
    for tensor, at in born.items():
        size = tensor.size * tile_bytes(tensor.dtype)
        saved_bytes[at + 1 :] += size * (tensor in saved)
        crossing_bytes[at + 1 : last_read[tensor] + 1] += size

    budgets = saved_bytes[-1] * np.geomspace(1, _SMALLEST_BUDGET_SHARE, _BUDGETS_TRIED)
    cuts = min(
        (_cuts_within(budget, saved_bytes, crossing_bytes) for budget in budgets),
        key=lambda cuts: _peak_bytes(cuts, saved_bytes, crossing_bytes),
    )
    crossing = {x for x, at in born.items() if any(at < cut <= last_read[x] for cut in cuts)}
    return max(cuts, default=0), crossing


def _cuts_within(budget: float, saved_bytes: np.ndarray, crossing_bytes: np.ndarray) -> list[int]:
    """From the end backwards, cut at the narrowest place that leaves a segment of half the budget to all of it."""
    cuts, end = [], len(saved_bytes) - 1
    while saved_bytes[end] > budget:
        first = min(int(np.searchsorted(saved_bytes, saved_bytes[end] - budget)), end - 1)
        last = min(int(np.searchsorted(saved_bytes, saved_bytes[end] - budget / 2, "right")), end)
        end = first + int(crossing_bytes[first : max(last, first + 1)].argmin())
        cuts.append(end)
    return cuts[::-1]


def _peak_bytes(cuts: list[int], saved_bytes: np.ndarray, crossing_bytes: np.ndarray) -> float:
    edges = [0, *cuts, len(saved_bytes) - 1]
    return float((np.cumsum(crossing_bytes[edges[:-1]]) + np.diff(saved_bytes[edges])).max())
