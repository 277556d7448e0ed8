"""Finds the fewest cycles within a bound on temporary memory."""

import math
from collections.abc import Iterator
from functools import lru_cache, partial, reduce

import numpy as np

from ipucompiler.costs.vertices import reduction_stages
from ipucompiler.planner.estimate import Candidates
from ipucompiler.planner.methods import Method, methods
from ipucompiler.planner.plan import Choice, Plan, Serial
from ipucompiler.planner.problem import Problem
from ipucompiler.target import Device
from ipucompiler.tiles.layout import ceil_div
from ipucompiler.tiles.mapping import combine, pareto, useful_splits

PASS_COUNTS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)

_WORTHWHILE = 0.99
"""A serial plan earns more memory only by saving more than the estimate's own error."""

_UNEVEN_TABLE = 1.25
_SMALL_TABLE_BYTES = 2048
"""A tile holds at most this multiple of an even share of a table, unless the share is this small."""

_FEW_SPLITS = 64
"""With so few splits or tiles, pruning would cost more than scoring."""


def choose(problem: Problem, device: Device, proportion: float) -> Choice:
    budget_bytes = max(1, int(proportion * device.tile_bytes))
    bound: float = budget_bytes
    plan = fastest(problem, device)
    if plan.temp_bytes > bound:
        plans = frontier(problem, device)
        while plans[0].temp_bytes > bound:
            # As PopLibs does: double the bound until it passes two tiles' worth, then drop it.
            bound = math.inf if problem.is_lookup or bound >= 2 * device.tile_bytes else 2 * bound
        plan = [plan for plan in plans if plan.temp_bytes <= bound][-1]
    return Choice(plan, proportion, budget_bytes, bound)


def fastest(problem: Problem, device: Device) -> Plan:
    """Serial splits only add work, so most ops never need them scored."""
    return _single_pass_frontier(problem, device)[-1]


@lru_cache(maxsize=4096)
def frontier(problem: Problem, device: Device) -> list[Plan]:
    """Every plan that some bound would choose, from the least memory to the fewest cycles."""
    plans = list(_single_pass_frontier(problem, device))
    best = plans[-1]
    for method in methods(problem, device):
        if _ideal_cycles(problem, device, method) <= best.cycles:
            for candidates in serial_candidates(problem, device, method):
                plans += [plan for plan in _best_of(candidates) if plan.cycles > best.cycles]
    steps: list[Plan] = []
    for plan in _non_dominated(plans):
        if not steps or plan.passes == 1 or plan.cycles < _WORTHWHILE * steps[-1].cycles:
            steps.append(plan)
    return steps


@lru_cache(maxsize=4096)
def _single_pass_frontier(problem: Problem, device: Device) -> list[Plan]:
    plans: list[Plan] = []
    for method in methods(problem, device):
        if not plans or _ideal_cycles(problem, device, method) <= plans[-1].cycles:
            splits = parallel_splits(problem, device, method)
            candidates = _candidates(problem, device, method, splits, Serial(), np.ones(splits.shape[1]))
            plans = _non_dominated(plans + _best_of(candidates))
    return plans


def parallel_splits(problem: Problem, device: Device, method: Method) -> np.ndarray:
    """One column for each candidate, and one row for each of `problem.split_dims`."""
    tiles = device.tiles_per_ipu
    exhaustive = tiles <= _FEW_SPLITS

    def splits_of(dim: str) -> np.ndarray:
        grains = ceil_div(problem.sizes[dim], method.grain(dim))
        if exhaustive:
            return np.arange(1, min(grains, tiles) + 1)[None]
        parts = useful_splits(grains, tiles)
        if dim == method.held_dim:
            # An even count can win by letting neighbours share the bus.
            evens = parts + parts % 2
            parts = np.union1d(parts, evens[evens <= min(grains, tiles)])
        return parts[None]

    splits = splits_of("group")
    for dim in problem.summed_dims:
        splits = combine(splits, splits_of(dim), tiles)
    if problem.windows and not exhaustive:
        positions = _field_splits(problem, tiles)
    else:
        positions = reduce(partial(combine, most=tiles), map(splits_of, problem.position_dims))
    splits = combine(splits, combine(positions, splits_of("out"), tiles), tiles)
    by_dim = dict(zip(problem.split_dims, splits, strict=True))
    if problem.is_lookup:
        # The table lies where the plan reads it, and is no temporary: only this keeps it from piling up on a few tiles.
        used = splits.prod(axis=0)
        rows = problem.in_channels if problem.kind == "gather" else problem.batch
        share_bytes = rows * problem.out_channels * problem.w_bytes / used
        splits = splits[:, share_bytes <= max(_UNEVEN_TABLE * share_bytes.min(), _SMALL_TABLE_BYTES)]
    if problem.kind == "conv" and problem.groups > 1:
        # Groups and channels share an axis: a tile takes part of one group, or several whole ones.
        whole_groups = by_dim["in"] * by_dim["out"] == 1
        splits = splits[:, whole_groups | ((by_dim["group"] == problem.groups) & (method.grain("group") == 1))]
    return splits


@lru_cache(maxsize=16)
def _field_splits(problem: Problem, tiles: int) -> np.ndarray:
    """Of the splits of batch and field on so many tiles, those with the fewest positions or the smallest halo."""
    splits = useful_splits(problem.batch, tiles)[None]
    for done, window in enumerate(problem.windows, start=1):
        splits = combine(splits, useful_splits(window.outputs, tiles)[None], tiles)
        if splits.shape[1] > _FEW_SPLITS:
            windows = problem.windows[:done]
            sizes = ceil_div(np.array([problem.batch, *(w.outputs for w in windows)])[:, None], splits)
            spans = [w.span(size, w.taps) for w, size in zip(windows, sizes[1:], strict=True)]
            used, positions, inputs = splits.prod(axis=0), sizes.prod(axis=0), sizes[0] * np.prod(spans, axis=0)
            kept = pareto(used, positions, -sizes[-1], inputs), pareto(used, inputs, -sizes[-1], positions)
            splits = splits[:, np.union1d(*kept)]
    return splits


def serial_candidates(problem: Problem, device: Device, method: Method) -> Iterator[Candidates]:
    """Passes run over the summed channels or over the held dimension, and only once the tiles are well used."""
    splits = parallel_splits(problem, device, method)
    used = splits.prod(axis=0)
    splits = splits[:, 2 * used > used.max()]
    by_dim = dict(zip(problem.split_dims, splits, strict=True))
    shallow = reduction_stages(np.prod([by_dim[dim] for dim in problem.summed_dims], axis=0)) <= 1
    one_group = (by_dim["group"] == problem.groups) | (problem.kind != "conv")
    counts = np.array(PASS_COUNTS)[:, None]
    for serial in Serial("in"), Serial(method.held_dim), Serial(method.held_dim, hoisted=True):
        assert serial.dim
        grains = ceil_div(ceil_div(problem.sizes[serial.dim], method.grain(serial.dim)), by_dim[serial.dim])
        # All passes take as long as the largest, so counts that leave much of one empty are not worth scoring.
        usable = (counts <= grains) & (4 * counts * ceil_div(grains, counts) <= 5 * grains)
        count, column = np.nonzero(usable & (one_group | (serial.dim == "batch")) & (shallow | (serial.dim == "in")))
        if len(column):
            yield _candidates(problem, device, method, splits.take(column, axis=1), serial, counts[count, 0])


def _candidates(
    problem: Problem, device: Device, method: Method, splits: np.ndarray, serial: Serial, passes: np.ndarray
) -> Candidates:
    by_dim = dict(zip(problem.split_dims, splits.astype(float), strict=True))
    return Candidates(problem, device, method, by_dim, serial, passes.astype(float))


def _best_of(candidates: Candidates) -> list[Plan]:
    cycles, temp_bytes = candidates.cycles, candidates.temp_bytes
    # Sorting is the dear part, so first drop whatever the two extreme points already beat.
    near = np.flatnonzero((temp_bytes <= temp_bytes[cycles.argmin()]) & (cycles <= cycles[temp_bytes.argmin()]))
    return [
        Plan(
            candidates.problem,
            candidates.method,
            {dim: int(parts[at]) for dim, parts in candidates.splits.items()},
            candidates.serial,
            int(candidates.passes[at]),
            int(cycles[at]),
            int(temp_bytes[at]),
        )
        for at in near[pareto(temp_bytes[near], cycles[near])]
    ]


def _non_dominated(plans: list[Plan]) -> list[Plan]:
    temp_bytes, cycles = np.array([(plan.temp_bytes, plan.cycles) for plan in plans], float).T
    return [plans[at] for at in pareto(temp_bytes, cycles)]


def _ideal_cycles(problem: Problem, device: Device, method: Method) -> float:
    return problem.macs / (method.macs_per_cycle * device.tiles_per_ipu)
