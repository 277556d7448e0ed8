"""The planner's answer."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ipucompiler.planner.methods import Method
from ipucompiler.planner.problem import Problem

_DIM_NAMES = {
    "matmul": {"group": "groups", "batch": "m", "in": "k", "out": "n"},
    "conv": {"group": "groups", "in": "in_channels", "out": "out_channels", "tap0": "kernel"},
    "gather": {"batch": "indices", "in": "rows", "out": "columns"},
    "scatter": {"batch": "rows", "in": "indices", "out": "columns"},
}


@dataclass(frozen=True)
class Serial:
    """A split in time: the dimension that the passes run over, if any."""

    dim: str | None = None
    hoisted: bool = False
    """The operand that every pass reads is exchanged once, and then stays live."""


@dataclass(frozen=True, eq=False)
class Plan:
    problem: Problem
    method: Method
    splits: Mapping[str, int]
    serial: Serial
    passes: int
    cycles: int
    temp_bytes: int

    @property
    def tiles(self) -> int:
        return math.prod(self.splits.values())

    @property
    def depth(self) -> int:
        """The number of tiles that hold a partial sum of each result."""
        return math.prod(self.splits[dim] for dim in self.problem.summed_dims)

    @property
    def partial_sums(self) -> int:
        return self.depth * (self.passes if self.serial.dim == "in" else 1)

    def dim_name(self, dim: str) -> str:
        spatial = ("depth", "height", "width")[-len(self.problem.windows) :]
        fields = dict(zip(self.problem.per_window("field"), spatial, strict=False))
        return (fields | _DIM_NAMES[self.problem.kind]).get(dim, dim)

    def in_words(self) -> str:
        splits = ", ".join(f"{self.dim_name(dim)}/{parts}" for dim, parts in self.splits.items() if parts > 1)
        words = f"{self.method.name} on {self.tiles:,} tile{'s' * (self.tiles > 1)}" + (f": {splits}" if splits else "")
        return words + (f"; {self.passes} passes over {self.dim_name(self.serial.dim)}" if self.serial.dim else "")

    def to_dict(self) -> dict[str, Any]:
        shown = [dim for dim in self.splits if dim != "group" or not self.problem.is_lookup]
        return {
            "method": self.method.name,
            "swapped": self.method.swapped and not self.problem.is_lookup,
            "unrolled": self.method.unrolled,
            "partials": self.problem.partials,
            "tiles": self.tiles,
            "sizes": {self.dim_name(dim): self.problem.sizes[dim] for dim in shown},
            "splits": {self.dim_name(dim): self.splits[dim] for dim in shown},
            "serial_splits": {self.dim_name(self.serial.dim): self.passes} if self.serial.dim else {},
            "estimated_cycles": self.cycles,
            "words": self.in_words(),
        }


@dataclass(frozen=True)
class Choice:
    """A plan, and the bound that it was chosen under."""

    plan: Plan
    proportion: float
    budget_bytes: int
    relaxed_to_bytes: float
    """The first doubling of the budget that some plan meets; infinite if the bound was dropped."""

    @property
    def budget_relaxed(self) -> bool:
        return self.relaxed_to_bytes > self.budget_bytes

    def to_dict(self) -> dict[str, Any]:
        bounded = self.budget_relaxed and self.relaxed_to_bytes < math.inf
        return self.plan.to_dict() | {
            "memory_proportion": self.proportion,
            "budget_bytes": self.budget_bytes,
            "budget_relaxed": self.budget_relaxed,
            "relaxed_to_bytes": int(self.relaxed_to_bytes) if bounded else None,
        }
