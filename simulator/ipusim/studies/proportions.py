"""Searches for the proportion of each op that makes a model fastest while it fits.

Every trial is a real compilation, and measures every op at once. The search has three stages:
single proportions; then all ops moving together, each to the plan that its measurements favour;
then one op at a time, which catches what neighbours do to each other.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from ipucompiler.importer.model_files import Model, ModelSource
from ipucompiler.options import DEFAULT_PROPORTION
from ipucompiler.planner.plan import Plan
from ipucompiler.planner.search import choose
from ipusim.executable import Executable
from ipusim.studies.op_costs import OpCost, op_costs
from ipusim.studies.plans import planned_ops, turning_points
from ipusim.studies.settings import Setup

SINGLE_PROPORTIONS = (*(twentieths / 20 for twentieths in range(20, 0, -1)), 0.04, 0.03, 0.02, 0.01)

_JOINT_TRIALS = 12
_BEAM = 3
_LONE_MOVE_STEPS = 12_000
"""The last stage may compile so many steps in all: hundreds of trials of a small graph, or a few of a network."""
_WORTH_TRYING = 0.1
"""A lone move is tried unless it is predicted to lose more than this share of the op's cycles."""

Plans = tuple[Plan, ...]
"""Of the ops under one name."""


@dataclass(frozen=True, eq=False)
class Trial:
    scopes: Mapping[str, float]
    """The `memory_proportion` that was compiled."""
    proportions: Mapping[str, float]
    plans: Mapping[str, Plans]
    costs: Mapping[str, OpCost]
    cycles: int
    max_tile_bytes: int
    excess_bytes: int

    @property
    def fits(self) -> bool:
        return not self.excess_bytes

    @property
    def rank(self) -> tuple[int, int, int]:
        return self.excess_bytes, self.cycles, self.max_tile_bytes


class ProportionSearch:
    def __init__(self, model: ModelSource | Model, setup: Setup) -> None:
        self.start = setup.compile(model)
        self.setup, self.device = setup, self.start.device
        self.ops = planned_ops(self.start.graph)
        self.trials: dict[tuple[Plans, ...], Trial] = {}
        self._seen: dict[tuple[str, Plans], OpCost] = {}
        self._plans: dict[tuple[object, float], Plans] = {}
        self._problems = {name: tuple(op.plan.plan.problem for op in ops) for name, ops in self.ops.items()}
        self._record(self.start.options.memory_proportion, self.start)

    @property
    def best(self) -> Trial:
        return min(self.trials.values(), key=lambda trial: trial.rank)

    @property
    def hopeless(self) -> bool:
        """Even if the weights were spread evenly and nothing else took room, some IPU could not hold its own."""
        return any(
            sum(buffer.bytes.sum() for buffer in memory.lifetimes if buffer.use == "weights")
            > self.device.tile_bytes * self.device.tiles_per_ipu
            for memory in self.start.program.memory
        )

    def run(self) -> Trial:
        self.best_single  # noqa: B018
        if not self.hopeless:
            self._move_together()
            self._move_alone()
        return self.best

    @cached_property
    def best_single(self) -> tuple[float, Trial]:
        """The best of one proportion for all ops. Of equals, the nearest to the default."""
        tried: dict[float, Trial] = {}
        for proportion in [DEFAULT_PROPORTION] if self.hopeless else SINGLE_PROPORTIONS:
            trial = tried[proportion] = self.attempt({"default": proportion})
            fastest = min((other.cycles for other in tried.values() if other.fits), default=None)
            if fastest and trial.cycles > 1.25 * fastest:
                break
        return min(tried.items(), key=lambda entry: (entry[1].rank, abs(entry[0] - DEFAULT_PROPORTION)))

    def plans_at(self, name: str, proportion: float) -> Plans:
        problems = self._problems[name]
        if (problems, proportion) not in self._plans:
            self._plans[problems, proportion] = tuple(choose(x, self.device, proportion).plan for x in problems)
        return self._plans[problems, proportion]

    def resolve(self, scopes: Mapping[str, float]) -> dict[str, float]:
        """The proportion that each op gets."""
        options = self.start.options.model_copy(update={"memory_proportion": scopes})
        return {name: options.proportion_for(ops[0]) for name, ops in self.ops.items()}

    def _key(self, scopes: Mapping[str, float]) -> tuple[Plans, ...]:
        return tuple(self.plans_at(*entry) for entry in self.resolve(scopes).items())

    def attempt(self, scopes: Mapping[str, float]) -> Trial:
        """Settings that lead to the same plans are compiled only once."""
        return self.trials.get(self._key(scopes)) or self._record(
            scopes, self.setup.with_options(memory_proportion=scopes).compile(self.start.model)
        )

    def _record(self, scopes: Mapping[str, float], executable: Executable) -> Trial:
        profile, key = executable.profile(), self._key(scopes)
        plans, costs = dict(zip(self.ops, key, strict=True)), op_costs(executable.program)
        excess = max(0, profile.max_tile_bytes - self.device.tile_bytes)
        self._seen |= {(name, plans[name]): cost for name, cost in costs.items() if name in plans}
        self.trials[key] = Trial(
            scopes, self.resolve(scopes), plans, costs, profile.cycles, profile.max_tile_bytes, excess
        )
        return self.trials[key]

    @cached_property
    def _choices(self) -> dict[str, dict[Plans, float]]:
        """Each op's distinct plans, with a proportion that selects them. Some are reached only by a relaxed bound."""
        points = {problems: turning_points(problems, self.device) for problems in set(self._problems.values())}
        return {
            name: {trial.plans[name]: trial.proportions[name] for trial in self.trials.values()}
            | {self.plans_at(name, proportion): proportion for proportion in points[problems]}
            for name, problems in self._problems.items()
        }

    def _predict(self, trial: Trial, name: str, plans: Plans) -> tuple[float, int]:
        """The op's cycles, and the bytes by which it would overflow a tile, if it alone changed to `plans`."""
        now = trial.costs[name]
        if plans == trial.plans[name]:
            cycles, peak = now.cycles, now.peak_bytes
        elif seen := self._seen.get((name, plans)):
            cycles, peak = seen.cycles, seen.peak_bytes - seen.resident_bytes + now.resident_bytes
        else:
            old, runs = trial.plans[name], self.start.options.micro_batches
            cycles = now.cycles + runs * (sum(plan.cycles for plan in plans) - sum(plan.cycles for plan in old))
            peak = now.peak_bytes + max(plan.temp_bytes for plan in plans) - max(plan.temp_bytes for plan in old)
        return cycles, max(0, peak - self.device.tile_bytes)

    def _favoured(self, trial: Trial, name: str) -> float:
        plans = min(self._choices[name], key=lambda plans: self._predict(trial, name, plans)[::-1])
        return self._choices[name][plans]

    def _move_together(self) -> None:
        trial, visited = self.best, set()
        while trial not in visited and len(visited) < _JOINT_TRIALS:
            visited.add(trial)
            moves = {name: self._favoured(trial, name) for name in self.ops if name in trial.costs}
            trial = self.attempt({**trial.proportions, **moves})

    def _move_alone(self) -> None:
        steps = sum(len(memory.steps) for memory in self.start.program.memory)
        limit = len(self.trials) + _LONE_MOVE_STEPS // steps
        while len(self.trials) < limit and (scopes := next(self._untried_moves(), None)):
            trial = self.attempt(scopes)
            if not trial.fits and trial.cycles < self.best.cycles:
                # The move pays, if the ops that it crowds can give way.
                crowded = [x for x, cost in trial.costs.items() if cost.peak_bytes > self.device.tile_bytes]
                self.attempt({**scopes, **{name: self._favoured(trial, name) for name in crowded}})

    def _untried_moves(self) -> Iterator[dict[str, float]]:
        """The neighbours of the best trials, the most promising first."""
        for trial in sorted(self.trials.values(), key=lambda trial: trial.rank)[:_BEAM]:
            moves = []
            for name in trial.costs:
                now_cycles, now_excess = self._predict(trial, name, trial.plans[name])
                for plans, proportion in self._choices[name].items():
                    cycles, excess = self._predict(trial, name, plans)
                    if not trial.fits or cycles < (1 + _WORTH_TRYING) * now_cycles:
                        moves.append((excess - now_excess, cycles - now_cycles, name, proportion))
            for _, _, name, proportion in sorted(moves):
                if self._key(scopes := {**trial.proportions, name: proportion}) not in self.trials:
                    yield scopes

    def shortest(self, trial: Trial) -> dict[str, float]:
        """The trial's settings as a default and as few exceptions as a single proportion leaves."""

        def with_exceptions(default: float) -> dict[str, float]:
            scopes = {"default": default}
            while wrong := {
                name: trial.proportions[name]
                for name, proportion in self.resolve(scopes).items()
                if self.plans_at(name, proportion) != trial.plans[name]
            }:
                scopes |= wrong
            return scopes

        defaults = sorted(SINGLE_PROPORTIONS, key=lambda proportion: abs(proportion - DEFAULT_PROPORTION))
        return min(map(with_exceptions, defaults), key=len)
