"""The boxes that a plan gives each tile."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from ipucompiler.planner.estimate import scratch_bytes, vertex_cycles
from ipucompiler.planner.methods import Work
from ipucompiler.planner.plan import Plan
from ipucompiler.tiles.layout import Intervals, Layout, PerTile, ceil_div
from ipucompiler.tiles.mapping import best_splits, share, subdivide, whole
from ipucompiler.tiles.traffic import Need

Part = dict[str, Intervals]
"""Each tile's interval of each dimension."""


@dataclass(frozen=True)
class Pass:
    part: Part
    needs: dict[str, Need]
    partials: Layout
    """With a leading axis over the tiles that share a result, if the plan has more than one."""
    results: Layout


class Geometry:
    """Box i of every layout here belongs to tile i."""

    def __init__(self, plan: Plan, num_tiles: int) -> None:
        self.plan, self.problem, self.num_tiles = plan, plan.problem, num_tiles
        self.tile = np.arange(plan.tiles)
        # Neighbours differ in the held dimension, so they stream the same data and can share a bus.
        fastest = self.problem.position_dims if plan.method.swapped else ["out"]
        order = [dim for dim in plan.splits if dim not in fastest] + fastest
        self.at = dict(zip(order, np.unravel_index(self.tile, [plan.splits[dim] for dim in order]), strict=True))
        self.part: Part = {dim: whole(size) for dim, size in self.problem.sizes.items()}
        for dim, parts in plan.splits.items():
            self.part[dim] = share(self.part[dim], self.at[dim], parts, plan.method.grain(dim))
        for axis, window in enumerate(self.problem.windows):
            self.part[f"input{axis}"] = window.reach(self.part[f"field{axis}"], self.part[f"tap{axis}"])

    @cached_property
    def passes(self) -> list[Pass]:
        return [self._pass(index) for index in range(self.plan.passes)]

    @cached_property
    def result(self) -> Layout:
        """Where a single reduction stage leaves the results of all passes."""
        return self._shared_out(self._layout("result", self.part))

    @cached_property
    def work(self) -> Work:
        """Every pass runs the same loop body, and so costs as much as the first, which is the largest."""
        return Work(self.problem, {dim: np.maximum(hi - lo, 1.0) for dim, (lo, hi) in self.passes[0].part.items()})

    @cached_property
    def scratch_bytes(self) -> PerTile:
        """What a vertex holds beyond its operands and partials: the zeros that pad them, and unrolled windows."""
        problem, padded = self.problem, self.plan.method.pad(self.work)
        sizes = {"x": problem.x_bytes, "w": problem.w_bytes, "result": problem.partial_bytes}
        padding = sum((padded.elements(name) - self.work.elements(name)) * size for name, size in sizes.items())
        scratch = padding + scratch_bytes(self.plan.method, padded)
        return np.bincount(self.tile, scratch, self.num_tiles).astype(np.int64)

    @cached_property
    def tile_cycles(self) -> PerTile:
        replicas = {name: np.array(self._replica(name)[1]) for name in self.problem.axes}
        cycles = vertex_cycles(self.plan.method, self.work, self.plan.serial, replicas)
        return np.bincount(self.tile, cycles, self.num_tiles)

    @cached_property
    def homes(self) -> dict[str, Layout]:
        """Each operand, spread evenly over the tiles that read each part of it."""
        return {name: self._home(name) for name in "xw"}

    def _home(self, operand: str) -> Layout:
        part = dict(self.part)
        for axis, window in enumerate(self.problem.windows):
            field = f"field{axis}"
            part[f"input{axis}"] = share(whole(window.inputs), self.at[field], self.plan.splits[field])
        cores = self._layout(operand, part)
        member, replicas = self._replica(operand)
        sizes = cores.extents.max(axis=1).tolist()
        for axis, dims in enumerate(self.problem.axes[operand]):
            if self.plan.serial.dim in dims:
                # The serial axis is cut no more than balance needs, so that most tiles hold some of each pass.
                sizes[axis] = min(sizes[axis], ceil_div(4 * replicas * sizes[axis], math.prod(sizes)))
        splits = best_splits(tuple(sizes), replicas)
        return cores.with_axes(cores.shape, subdivide(cores.axes(), member, splits)).without_empty_boxes()

    def _pass(self, index: int) -> Pass:
        plan, part = self.plan, dict(self.part)
        if dim := plan.serial.dim:
            part[dim] = share(part[dim], index, plan.passes, plan.method.grain(dim))
        partials = self._layout("result", part)
        results = self._shared_out(partials)
        if plan.depth > 1:
            member = self._member(self.problem.summed_dims)
            partials = partials.with_axes((plan.depth, *partials.shape), [(member, member + 1), *partials.axes()])
        return Pass(part, {name: self._need(name, part) for name in "xw"}, partials, results)

    def _need(self, operand: str, part: Part) -> Need:
        layout = self._layout(operand, part)
        private = None
        if self._replica(operand)[1] == 1:
            inner = {
                f"input{axis}": window.private_reach(self.at[f"field{axis}"], self.plan.splits[f"field{axis}"])
                for axis, window in enumerate(self.problem.windows)
            }
            private = self._layout(operand, part | inner) if operand == "x" and inner else layout
        for axis, dims in enumerate(self.problem.axes[operand]):
            if self.plan.serial.dim in dims:
                starts, first = np.unique(np.where(layout.extents[axis] > 0, layout.lo[axis], -1), return_index=True)
                intervals = zip(starts.tolist(), layout.hi[axis][first].tolist(), strict=True)
                return Need(layout, private, (axis, tuple((lo, hi) for lo, hi in intervals if lo >= 0)))
        return Need(layout, private)

    def _shared_out(self, partials: Layout) -> Layout:
        """The tiles that hold partial sums of a box each take a slice of it, along the axis that cuts most evenly."""
        depth, lengths = self.plan.depth, partials.extents[:, 0].tolist()
        if depth == 1:
            return partials
        free = [axis for axis, dims in enumerate(self.problem.axes["result"]) if self.plan.serial.dim not in dims]
        axis = min(free, key=lambda at: ceil_div(lengths[at], depth) / lengths[at])
        axes = partials.axes()
        axes[axis] = share(axes[axis], self._member(self.problem.summed_dims), depth)
        return partials.with_axes(partials.shape, axes)

    def _layout(self, tensor: str, part: Part) -> Layout:
        shape, axes = [], []
        for outer, *inner in self.problem.axes[tensor]:
            size, (lo, hi) = self.problem.sizes[outer], part[outer]
            for dim in inner:
                width = self.problem.sizes[dim]
                size, lo, hi = size * width, lo * width + part[dim][0], (hi - 1) * width + part[dim][1]
            shape.append(size)
            axes.append((lo, hi))
        return Layout.of(shape, self.num_tiles, self.tile, axes)

    def _replica(self, operand: str) -> tuple[np.ndarray, int]:
        dims = self.problem.replica_dims(operand)
        return self._member(dims), math.prod(self.plan.splits[dim] for dim in dims)

    def _member(self, dims: list[str]) -> np.ndarray:
        """Numbers the tiles that differ only in these dimensions."""
        return np.ravel_multi_index(tuple(self.at[dim] for dim in dims), [self.plan.splits[dim] for dim in dims])


geometry = lru_cache(maxsize=64)(Geometry)
