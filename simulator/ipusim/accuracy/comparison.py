"""Predicted against measured, row by row and set by set."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np

from ipucompiler.errors import Error
from ipusim.accuracy.experiments import Experiment, NotModelled, experiment, predicted
from ipusim.accuracy.measurements import PUBLISHED, Row, read_measurements

_VERDICTS = {"1": 1.0, "0": 0.0, "yes": 1.0, "no": 0.0, "true": 1.0, "false": 0.0}


@dataclass(frozen=True)
class Comparison:
    set: str
    kind: str
    """How the figure was obtained, such as "hardware-measured" or "poplar-estimate"."""
    device: str
    experiment: str
    metric: str
    predicted: float
    measured: float

    @property
    def error(self) -> float:
        """Relative to the measurement. A verdict on fit is right (0) or wrong (1)."""
        return abs(self.predicted - self.measured) if self.metric == "fits" else self.predicted / self.measured - 1


@dataclass(frozen=True)
class Summary:
    set: str
    kind: str
    metric: str
    rows: int
    median_error: float
    p90_error: float
    worst_error: float
    wrong_verdicts: int | None


@dataclass(frozen=True)
class Validation:
    comparisons: list[Comparison]
    skipped: list[str]
    """The rows that could not be simulated, each with the reason."""

    @property
    def summaries(self) -> list[Summary]:
        errors = defaultdict(list)
        for one in self.comparisons:
            errors[one.set, one.kind, one.metric].append(abs(one.error))
        summaries = []
        for (name, kind, metric), found in errors.items():
            median, p90, worst = np.percentile(found, [50, 90, 100]).tolist()
            wrong = int(sum(found)) if metric == "fits" else None
            summaries.append(Summary(name, kind, metric, len(found), median, p90, worst, wrong))
        return summaries


def validate(measurements: str | PathLike[str] = PUBLISHED) -> Validation:
    """Simulate each row of a CSV file; by default, the published figures that ship with ipusim."""
    return compare(read_measurements(measurements))


def compare(rows: Iterable[Row], **figures: Any) -> Validation:
    """`figures` override those of every row's device."""
    skipped: list[str] = []
    comparisons, profiles = [], {}
    # Every row is checked before any is simulated.
    for row, run in list(_experiments(rows, skipped)):
        key = tuple(item for item in row.cells.items() if item[0] not in ("metric", "value", "unit"))
        try:
            if key not in profiles:
                profiles = {key: run.profile(**figures)}
            value = predicted(row, run, profiles[key])
        except NotModelled as reason:
            skipped.append(f"{row.where}: {reason}")
            continue
        except Error as error:
            raise row.blamed(error) from None
        labels = row.text("set", "measurements"), row.text("kind", "measured"), run.device.name, run.label
        comparisons.append(Comparison(*labels, row.text("metric").lower(), value, _measured(row)))
    return Validation(comparisons, skipped)


def _measured(row: Row) -> float:
    if row.text("metric").lower() == "fits":
        if (verdict := row.text("value").lower()) not in _VERDICTS:
            raise Error(f"{row.where}: the value of 'fits' is {verdict!r}, and not one of {', '.join(_VERDICTS)}.")
        return _VERDICTS[verdict]
    if row.number("value") == 0:
        raise Error(f"{row.where}: the value is 0, so no relative error can be found.")
    return row.number("value")


def _experiments(rows: Iterable[Row], skipped: list[str]) -> Iterator[tuple[Row, Experiment]]:
    for row in rows:
        _measured(row)
        try:
            yield row, experiment(row)
        except NotModelled as reason:
            skipped.append(f"{row.where}: {reason}")
        except Error as error:
            raise row.blamed(error) from None
