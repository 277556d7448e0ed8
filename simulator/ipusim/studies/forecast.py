"""Predicts, from one compilation, what other plans would do to cycles and memory. It only guides the search."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np

from ipucompiler.planner.plan import Plan
from ipucompiler.tiles.layout import ceil_div
from ipusim.studies.op_costs import OpCost

Plans = tuple[Plan, ...]
"""Of the ops under one name."""

_PRICES = 4.0 ** np.arange(-9, 6)
"""Of overflowing a tile by its whole size, in runs of the model. They rise slowly, so that cheap cures come first."""


@lru_cache(maxsize=2**14)
def _estimates(plans: Plans) -> tuple[int, int, float]:
    """The planner's cycles and temporary bytes, and how many elements of the result lie on the fullest tile."""
    first = plans[0]
    sizes, grain = first.problem.sizes, first.method.grain
    shares = (
        min(sizes[dim], grain(dim) * ceil_div(sizes[dim], grain(dim) * first.splits[dim]))
        for dim in first.problem.dims_of("result")
    )
    return sum(x.cycles for x in plans), max(x.temp_bytes for x in plans), max(math.prod(shares) / first.depth, 1)


class Forecast:
    """A plan moves its own op's peak through its temporaries, and later peaks through the layout of its result."""

    def __init__(
        self,
        costs: Mapping[str, OpCost],
        plans: Mapping[str, Plans],
        choices: Mapping[str, Sequence[Plans]],
        measured: Mapping[tuple[str, Plans], OpCost],
        tile_bytes: int,
        runs: int,
    ) -> None:
        self.tile_bytes = tile_bytes
        self.total_cycles = sum(cost.cycles for cost in costs.values())
        self.peaks = np.array([cost.peak_bytes for cost in costs.values()], float)
        self.current = {name: choices[name].index(plans[name]) for name in costs}
        holders: dict[str, dict[int, int]] = {name: {at: 0} for at, name in enumerate(costs)}
        for at, cost in enumerate(costs.values()):
            for name, size in cost.held_bytes.items():
                holders[name][at] = size

        self.cycles: dict[str, np.ndarray] = {}
        """For each choice, the cycles that it would add."""
        self.moves: dict[str, tuple[list[int], np.ndarray]] = {}
        """The peaks that an op has a part in, its own first; and for each choice, the bytes that it would add."""
        for name, now in costs.items():
            estimates = np.array([_estimates(choice) for choice in choices[name]])
            cycles, temp_bytes, _ = (estimates - estimates[self.current[name]]).T
            cycles *= runs
            for at, choice in enumerate(choices[name]):
                if at != self.current[name] and (seen := measured.get((name, choice))):
                    cycles[at], temp_bytes[at] = seen.cycles - now.cycles, seen.temp_bytes - now.temp_bytes
            growth = estimates[:, 2] / estimates[self.current[name], 2] - 1
            added = np.outer(growth, list(holders[name].values()))
            added[:, 0] += temp_bytes
            self.cycles[name], self.moves[name] = cycles, (list(holders[name]), added)

    def overflow(self, name: str) -> np.ndarray:
        """For each choice, the bytes of overflow that it would add if no other op moved."""
        peaks, added = self.moves[name]
        overflow = np.maximum(self.peaks[peaks] + added - self.tile_bytes, 0).sum(axis=1)
        return overflow - overflow[self.current[name]]

    def favoured(self, held: str | None = None) -> dict[str, int]:
        """A choice for every op but `held`, such that together they are predicted to be fast and to fit."""
        chosen, peaks = dict(self.current), self.peaks.copy()
        for price in _PRICES * self.total_cycles / self.tile_bytes:
            for name, (own_peaks, added) in self.moves.items():
                if name != held:
                    after = peaks[own_peaks] - added[chosen[name]] + added
                    overflow = np.maximum(after - self.tile_bytes, 0).sum(axis=1)
                    chosen[name] = int((self.cycles[name] + price * overflow).argmin())
                    peaks[own_peaks] = after[chosen[name]]
            if peaks.max(initial=0) <= self.tile_bytes:
                break
        return chosen
