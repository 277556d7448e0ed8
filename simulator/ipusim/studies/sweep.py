"""Profiles a model at every point of a grid of settings."""

import hashlib
import importlib.metadata
import itertools
import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from ipucompiler import limits
from ipucompiler.errors import Error
from ipucompiler.importer.graphs import import_model
from ipucompiler.importer.model_files import Model, ModelSource
from ipucompiler.target import Device
from ipusim import models
from ipusim.studies import executors
from ipusim.studies.grid import expand, varied_setup
from ipusim.studies.journal import Journal
from ipusim.studies.measures import RESULTS, Row, failure
from ipusim.studies.settings import Setup

_POINTS_IN_A_TASK = 12
_TASKS_WORTH_A_POOL = 4
_SHAPES_TRIED_FIRST = 32


def sweep(
    model: ModelSource | Model,
    device: Any = None,
    *,
    figures: Mapping[str, Any] | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    resume: str | os.PathLike[str] | None = None,
    progress: Callable[[int, int], None] | None = None,
    **options: Any,
) -> list[Row]:
    """One record for each combination of the settings that are given as lists. docs/studies.md has the details.

    `options` are those of `ipusim.compile`, and `figures` the overrides of `Device.load`. Finished points are kept
    in the file `resume`. `progress` is called with the number of points done and the number in all.
    """
    study = Sweep(model, varied_setup(device, figures, options))
    study.run(workers, scheduler, Path(resume) if resume else None, progress)
    return study.rows()


class Sweep:
    """A grid that has been checked, and the results so far."""

    def __init__(self, model: ModelSource | Model, varied: Setup, base: Setup | None = None) -> None:
        self.points = expand(varied, base or Setup(), reserved=RESULTS)
        self.model = models.resolve(model)
        self._source: executors.Source = model if isinstance(model, str) and self.model.generated else self.model
        self._results: dict[str, Row] = {}
        self._setups: dict[str, Setup] = {}
        self._keys = list(self._prepare())
        self._check_against_model()

    @property
    def fingerprint(self) -> str:
        """The same for the same model and grid."""
        return _digest(*self._keys)

    @property
    def tile_bytes(self) -> int | None:
        """None if it differs from point to point."""
        sizes = {setup.device.tile_bytes for setup in self._setups.values() if isinstance(setup.device, Device)}
        return sizes.pop() if len(sizes) == 1 else None

    def _prepare(self) -> Iterator[str]:
        """Give each point a key. Devices are loaded here, so that workers need none of the user's files."""
        model = hashlib.sha256(self.model.proto.SerializeToString(deterministic=True)).hexdigest()
        version = importlib.metadata.version("ipusim")
        devices: dict[str, tuple[Device, str]] = {}
        for point in self.points:
            setup, label = point.setup, repr((point.setup.device, point.setup.figures))
            try:
                if label not in devices:
                    devices[label] = (device := setup.load_device()), device.model_dump_json()
                device, figures = devices[label]
                key = _digest(version, model, figures, repr(setup.checked_options()))
                self._setups[key] = Setup(device, options=setup.options)
            except Error as error:
                key = str(error)
                self._results[key] = failure(key)
            yield key

    def _check_against_model(self) -> None:
        """Refuse a grid in which no point can work, or which names an op that the model lacks."""
        if not self._setups:
            raise Error(self._results[self._keys[0]]["error"])
        by_shape = {repr((x.options.get("dims"), x.options.get("shapes"))): x for x in self._setups.values()}
        sample, problems = list(by_shape.values())[:: 1 + len(by_shape) // _SHAPES_TRIED_FIRST], []
        for setup in sample:
            options = setup.checked_options()
            try:
                graph = import_model(models.resolve(self._source, options.dims), options)
            except Error as error:
                problems.append(str(error))
            else:
                options.check_scopes(graph, limits.IPUS)
                return
        # The shapes that were not tried may still work, unless the cause has nothing to do with their sizes.
        if len(sample) == len(by_shape) or len(set(problems)) == 1:
            raise Error(problems[-1])

    def run(
        self,
        workers: int | None = None,
        scheduler: str | None = None,
        journal_path: Path | None = None,
        progress: Callable[[int, int], None] | None = None,
    ) -> int:
        """Returns the number of points that the journal already held."""
        if workers is not None and (scheduler or not isinstance(workers, int) or not 1 <= workers <= 1024):
            raise Error("workers is a number of local processes from 1 to 1,024, and does not go with a scheduler.")
        journal = Journal(journal_path) if journal_path else None
        kept = {key: row for key, row in journal.read().items() if key in self._setups} if journal else {}
        self._results |= kept
        total = len(set(self._keys))
        for rows in itertools.chain([{}], self._execute(workers, scheduler)):
            if journal and rows:
                journal.add(rows)
            self._results |= rows
            if progress:
                progress(len(self._results), total)
        return len(kept)

    def _execute(self, workers: int | None, scheduler: str | None) -> Iterator[dict[str, Row]]:
        tasks = list(self._tasks())
        if scheduler:
            return executors.run_on(partial(executors.cluster, self._source, scheduler), tasks)
        if workers is None:
            workers = executors.usable_cores() if len(tasks) >= _TASKS_WORTH_A_POOL else 1
        if workers == 1:
            return executors.run_here(self._source, tasks)
        return executors.run_on(partial(executors.processes, self._source, min(workers, len(tasks))), tasks)

    def _tasks(self) -> Iterator[executors.Task]:
        """Points that differ only in their proportions go to the same worker, which has their frontiers cached."""
        waiting = (entry for entry in self._setups.items() if entry[0] not in self._results)
        for _, group in itertools.groupby(waiting, lambda entry: entry[1].with_options(memory_proportion=None)):
            entries = list(group)
            for start in range(0, len(entries), _POINTS_IN_A_TASK):
                yield dict(entries[start : start + _POINTS_IN_A_TASK])

    def rows(self) -> list[Row]:
        """The finished points, in the order of the grid."""
        finished = ((point, self._results.get(key)) for point, key in zip(self.points, self._keys, strict=True))
        return [{label: _cell(x) for label, x in point.settings.items()} | row for point, row in finished if row]


def _cell(value: Any) -> Any:
    """A setting as one value that a table can hold and sort."""
    if isinstance(value, Device):
        return value.name
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return value if isinstance(value, int | float | None) else str(value)


def _digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode(errors="backslashreplace")).hexdigest()[:24]
