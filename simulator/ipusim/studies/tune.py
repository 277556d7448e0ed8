"""Finds the fastest settings that fit: the best of the alternatives offered, each with its proportions tuned."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ipucompiler.errors import Error
from ipucompiler.importer.model_files import Model, ModelSource
from ipusim import models
from ipusim.executable import Executable
from ipusim.profile import Profile
from ipusim.studies import cuts
from ipusim.studies.grid import Point, expand, varied_setup
from ipusim.studies.measures import excess_bytes, samples_per_second
from ipusim.studies.proportions import ProportionSearch
from ipusim.studies.settings import Setup

MAX_ALTERNATIVES = 1_000

_MOST_TUNED = 8
_COST_OF_ROOM = 0.1
"""Only for ordering: fitting into half the memory is guessed to take 2 ** 0.1 times as long."""
_MOST_GAIN = 1.02
"""Tuning is not expected to beat the unbounded plans by more: it wins only what neighbours' layouts give."""


@dataclass(repr=False)
class Tuned:
    """The answer. If nothing fits, the settings that come nearest."""

    setup: Setup
    executable: Executable
    single_proportion: float
    """The best proportion for all ops alike, with the other settings as chosen."""
    single: Profile
    chosen: Mapping[str, Any] = field(default_factory=dict)
    """The pick from each setting that offered alternatives."""
    compilations: int = 0

    @property
    def profile(self) -> Profile:
        return self.executable.profile()

    @property
    def options(self) -> dict[str, Any]:
        """Keywords for `ipusim.compile`."""
        return dict(self.setup.options)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file for `ipusim run --settings`."""
        self.setup.save(path)

    def __repr__(self) -> str:
        return f"<Tuned: {self.profile!r}>"


def tune(
    model: ModelSource | Model,
    device: Any = None,
    *,
    figures: Mapping[str, Any] | None = None,
    move_cuts: bool = False,
    **options: Any,
) -> Tuned:
    """The settings with the most samples a second that fit. As in `sweep`, any setting may be a list to choose from."""
    return tune_grid(model, varied_setup(device, figures, options), Setup(), move_cuts)


def tune_grid(model: ModelSource | Model, varied: Setup, base: Setup, move_cuts: bool) -> Tuned:
    points = expand(varied, base)
    if len(points) > MAX_ALTERNATIVES:
        raise Error(f"there are {len(points):,} alternatives, past the limit of {MAX_ALTERNATIVES:,} for tuning.")
    opened = models.resolve(model)
    source = model if opened.generated else opened
    if len(points) == 1:
        return _finish(ProportionSearch(source, points[0].setup), points[0].setup, move_cuts)

    searches: list[tuple[ProportionSearch, Point]] = []
    best_rate = 0.0
    for ceiling, point in _most_promising(source, points):
        if best_rate and len(searches) >= _MOST_TUNED:
            break
        if ceiling * _MOST_GAIN >= best_rate:
            search = ProportionSearch(source, point.setup)
            searches.append((search, point))
            if search.can_beat(_rate_at(search, 1) / best_rate if best_rate else math.inf):
                best_rate = _rate_at(search, search.best.cycles)
    search, point = min(searches, key=lambda x: (x[0].best.excess_bytes, -_rate_at(x[0], x[0].best.cycles)))
    tuned = _finish(search, point.setup, move_cuts)
    tuned.chosen = {label: x for label, x in point.settings.items() if any(x != y.settings[label] for y in points)}
    tuned.compilations += len(points) + sum(len(other.trials) for other, _ in searches if other is not search)
    return tuned


def _rate_at(search: ProportionSearch, cycles: int) -> float:
    """Samples a second, if a run took so many cycles."""
    start = search.start.profile()
    return samples_per_second(start) * start.cycles / max(cycles, 1)


def _most_promising(model: ModelSource | Model, points: list[Point]) -> list[tuple[float, Point]]:
    """The alternatives in the order to tune them, each with its samples a second under the loosest bound."""
    screened, problems = [], []
    for point in points:
        try:
            profile = point.setup.with_options(memory_proportion=1.0).compile(model).profile()
        except Error as error:
            problems.append(error)
        else:
            overfill = 1 + excess_bytes(profile) / profile.data["device"]["tile_bytes"]
            screened.append((samples_per_second(profile), overfill, point))
    if not screened:
        raise problems[0]
    screened.sort(key=lambda entry: -entry[0] / entry[1] ** _COST_OF_ROOM)
    # The fastest that already fits goes first, so that the answer is never worse than it.
    sure = next((entry for entry in screened if entry[1] == 1), None)
    return [(ceiling, point) for ceiling, _, point in sorted(screened, key=lambda entry: entry is not sure)]


def _finish(search: ProportionSearch, setup: Setup, move_cuts: bool) -> Tuned:
    best = search.run()
    tuned = setup.with_options(**search.options_of(cuts.move_cuts(search) if move_cuts else best))
    proportion, _ = search.best_single
    single = setup.with_options(memory_proportion=proportion).compile(search.start.model)
    return Tuned(tuned, tuned.compile(search.start.model), proportion, single.profile(), {}, len(search.trials) + 2)
