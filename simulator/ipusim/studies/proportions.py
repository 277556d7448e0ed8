"""Searches for the proportion of each op that makes a model fastest while it fits.

Every trial is a real compilation, and measures every op at once. The search has three stages:
single proportions; then all ops moving together, each to the plan that its measurements favour;
then one op at a time, which catches what neighbours do to each other. After the first stage a model keeps its
split over the IPUs, which `cuts` can then move.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ipucompiler.importer.model_files import Model, ModelSource
from ipucompiler.options import DEFAULT_PROPORTION
from ipucompiler.planner.search import choose
from ipucompiler.sharding.annotations import is_manual
from ipusim.executable import Executable
from ipusim.studies.forecast import Forecast, Plans
from ipusim.studies.liveness import step_count
from ipusim.studies.measures import excess_bytes
from ipusim.studies.op_costs import OpCost, cannot_fit, op_costs
from ipusim.studies.plans import planned_ops, turning_points
from ipusim.studies.settings import Setup

SINGLE_PROPORTIONS = (*(twentieths / 20 for twentieths in range(20, 0, -1)), 0.04, 0.03, 0.02, 0.01)

# Work is counted in compiled steps. These allow hundreds of trials of a small graph, or a few of a network.
_LOW_PROPORTION_STEPS = 10_000
_JOINT_STEPS = 20_000
_LONE_STEPS = 8_000
_JOINT_ROUNDS = 4
_MOST_EXPLORED = 12
_WORTH_TRYING = 0.2
"""A lone move is tried unless it is predicted to lose more than this share of the op's cycles."""


Cuts = tuple[str, ...] | None


@dataclass(frozen=True, eq=False)
class Trial:
    cuts: Cuts
    """None on one IPU, or where the model's annotations place its ops."""
    proportions: Mapping[str, float]
    plans: Mapping[str, Plans]
    costs: Mapping[str, OpCost]
    cycles: int
    max_tile_bytes: int
    excess_bytes: int
    critical_ipu: int
    """The one that overflows, or else the slowest."""

    @property
    def fits(self) -> bool:
        return not self.excess_bytes

    @property
    def rank(self) -> tuple[int, int, int]:
        return self.excess_bytes, self.cycles, self.max_tile_bytes


class ProportionSearch:
    def __init__(self, model: ModelSource | Model, setup: Setup, patience: float = 0.1) -> None:
        """Single proportions are tried until one is slower than the best that fits by the share `patience`."""
        self.patience = patience
        self.start = setup.compile(model)
        self.setup, self.device = Setup(self.start.device, options=setup.options), self.start.program.device
        self.ops = planned_ops(self.start.graph)
        self.hopeless = cannot_fit(self.start.program)
        self.steps = 0
        self.trials: dict[tuple[Cuts, tuple[Plans, ...]], Trial] = {}
        self._measured: dict[tuple[str, Plans], OpCost] = {}
        self._plans: dict[tuple[object, float], Plans] = {}
        self._problems = {name: tuple(op.plan.plan.problem for op in ops) for name, ops in self.ops.items()}
        self._record(self.start)

    @property
    def best(self) -> Trial:
        return min(self.trials.values(), key=lambda trial: trial.rank)

    def can_beat(self, cycles: float) -> bool:
        """A quick look, which leaves out the slow single proportions and the last stage."""
        if not self.hopeless:
            for proportion in SINGLE_PROPORTIONS[::2]:
                trial = self.attempt({"default": proportion}, self.start.options.cuts)
                if trial.fits or trial.cycles > (1 + self.patience) * cycles:
                    break
            self._move_together(rounds=2)
        return self.best.fits and self.best.cycles < cycles

    def run(self) -> Trial:
        self.best_single  # noqa: B018
        if not self.hopeless:
            self._move_together(_JOINT_ROUNDS)
            self._move_alone()
        return self.best

    @cached_property
    def best_single(self) -> tuple[float, Trial]:
        """The best of one proportion for all ops. Of equals, the nearest to the default."""
        tried: dict[float, Trial] = {}
        for proportion in [DEFAULT_PROPORTION] if self.hopeless else SINGLE_PROPORTIONS:
            if proportion < 0.05 and self.steps > _LOW_PROPORTION_STEPS:
                break
            trial = tried[proportion] = self.attempt({"default": proportion}, self.start.options.cuts)
            fastest = min((other.cycles for other in tried.values() if other.fits), default=None)
            if fastest and trial.cycles > (1 + self.patience) * fastest:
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

    def _plans_under(self, scopes: Mapping[str, float]) -> tuple[Plans, ...]:
        return tuple(self.plans_at(*entry) for entry in self.resolve(scopes).items())

    def attempt(self, scopes: Mapping[str, float], cuts: Cuts) -> Trial:
        """Settings that lead to the same plans are compiled only once."""
        return self.trials.get((cuts, self._plans_under(scopes))) or self._record(
            self.setup.with_options(memory_proportion=scopes, cuts=cuts).compile(self.start.model)
        )

    def _record(self, executable: Executable) -> Trial:
        program, profile, scopes = executable.program, executable.profile(), executable.options.memory_proportion
        plans, costs = dict(zip(self.ops, self._plans_under(scopes), strict=True)), op_costs(program)
        self._measured |= {(name, plans[name]): cost for name, cost in costs.items()}
        self.steps += step_count(program)
        system, annotated = profile.data["system"], is_manual(program.graph, program.options)
        critical = system["slowest_stage"] if profile.fits else profile.data["memory"]["worst_tile"]
        trial = self.trials[program.options.cuts, tuple(plans.values())] = Trial(
            cuts=program.options.cuts if annotated or not system["cuts"] else tuple(system["cuts"]),
            proportions=self.resolve(scopes),
            plans=plans,
            costs=costs,
            cycles=profile.cycles,
            max_tile_bytes=profile.max_tile_bytes,
            excess_bytes=excess_bytes(profile),
            critical_ipu=critical["ipu"],
        )
        return trial

    @cached_property
    def _choices(self) -> dict[str, dict[Plans, float]]:
        """Each op's distinct plans, with a proportion that selects them. Some are reached only by a relaxed bound."""
        points = {problems: turning_points(problems, self.device) for problems in set(self._problems.values())}
        return {
            name: {trial.plans[name]: trial.proportions[name] for trial in self.trials.values()}
            | {self.plans_at(name, proportion): proportion for proportion in points[problems]}
            for name, problems in self._problems.items()
        }

    def _forecast(self, trial: Trial) -> Forecast:
        choices = {name: list(by_plans) for name, by_plans in self._choices.items()}
        runs = self.start.options.micro_batches
        return Forecast(trial.costs, trial.plans, choices, self._measured, self.device.tile_bytes, runs)

    def _move(self, trial: Trial, choices: Mapping[str, int]) -> Trial:
        moves = {name: list(self._choices[name].values())[at] for name, at in choices.items()}
        return self.attempt({**trial.proportions, **moves}, trial.cuts)

    def move_all(self, trial: Trial, held: str | None = None) -> Trial:
        return self._move(trial, self._forecast(trial).favoured(held))

    def _move_together(self, rounds: int) -> None:
        trial, limit = self.best, self.steps + _JOINT_STEPS
        for _ in range(rounds):
            if self.steps < limit:
                trial = self.move_all(trial)
                self._retreat(trial, limit)

    def _retreat(self, trial: Trial, limit: int) -> None:
        """Ops that have a part in an overflow go back to their best known plans, until the rest fits.

        A forecast misses what depends on two plans at once, such as the copy that a residual addition needs
        when its operands are laid out differently.
        """
        safe = self.best
        while not trial.fits and self.steps < limit:
            overflowing = {x: cost for x, cost in trial.costs.items() if cost.peak_bytes > self.device.tile_bytes}
            involved = {*overflowing, *(name for cost in overflowing.values() for name in cost.held_bytes)}
            if all(trial.plans[name] == safe.plans[name] for name in involved):
                return
            trial = self.attempt(
                {**trial.proportions, **{name: safe.proportions[name] for name in involved}}, trial.cuts
            )

    def _move_alone(self) -> None:
        """Climbs from the best trial. When that is exhausted, the runners-up follow for as long as the work allows."""
        limit, explored = self.steps + _LONE_STEPS, set[Trial]()
        while self.steps < limit and len(explored) < min(len(self.trials), _MOST_EXPLORED):
            trial = min((x for x in self.trials.values() if x not in explored), key=lambda x: x.rank)
            best = self.best
            for name, choice in self._lone_moves(trial):
                moved = self._move(trial, {name: choice})
                if not moved.fits and moved.cycles < best.cycles:
                    # The move pays, if the ops that it crowds can give way.
                    self.move_all(moved, held=name)
                if self.steps >= limit or self.best is not best:
                    break
            else:
                explored.add(trial)

    def _lone_moves(self, trial: Trial) -> list[tuple[str, int]]:
        """The most promising first."""
        forecast = self._forecast(trial)
        moves = [
            (overflow, cycles, name, choice)
            for name, cost in trial.costs.items()
            for choice, (overflow, cycles) in enumerate(
                zip(forecast.overflow(name), forecast.cycles[name], strict=True)
            )
            if choice != forecast.current[name] and (not trial.fits or cycles < _WORTH_TRYING * cost.cycles)
        ]
        return [(name, choice) for _, _, name, choice in sorted(moves)]

    def options_of(self, trial: Trial) -> dict[str, Any]:
        """What compiles the trial again, with the default proportion that leaves the fewest exceptions."""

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
        scopes = min(map(with_exceptions, defaults), key=len)
        return {"memory_proportion": scopes} | ({"cuts": trial.cuts} if trial.cuts else {})
