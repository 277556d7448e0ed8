"""Profiles for scripts that do not ask for one: JSON files, and a summary when the process exits."""

import atexit
import itertools
import json
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from popart.devices import named_device
from popart.exceptions import popart_exception

AUTO_REPORT_FILE = "profile.pop"
KEEP_REFUSED_PROFILE = "debug.allowOutOfMemory"
_AUTO_REPORT_SWITCHES = ("autoReport.all", "autoReport.outputGraphProfile", "autoReport.outputExecutionProfile")


def engine_options(from_script: Mapping[str, object]) -> dict[str, str]:
    """The script's engine options, overridden by `POPLAR_ENGINE_OPTIONS`."""
    text = os.environ.get("POPLAR_ENGINE_OPTIONS") or "{}"
    try:
        merged = {**from_script, **json.loads(text)}
    except (ValueError, TypeError):
        raise popart_exception(f"POPLAR_ENGINE_OPTIONS must be a JSON object, not {text!r}.") from None
    return {key: str(value) for key, value in merged.items()}


def is_on(engine: Mapping[str, str], key: str) -> bool:
    return engine.get(key, "").lower() == "true"


def report_paths(name: str, engine: Mapping[str, str], is_refused: bool = False) -> list[Path]:
    """Where this model's profile goes. In `IPUSIM_REPORT`, no profile replaces an earlier one."""
    stem = re.sub(r"[^\w-]", "_", name)
    paths = []
    if any(is_on(engine, key) for key in (*_AUTO_REPORT_SWITCHES, *[KEEP_REFUSED_PROFILE] * is_refused)):
        paths.append(Path(engine.get("autoReport.directory", "."), stem, AUTO_REPORT_FILE))
    if folder := os.environ.get("IPUSIM_REPORT"):
        candidates = (Path(folder, f"{stem}-{number}.json") for number in itertools.count(1))
        paths.append(next(path for path in candidates if not path.exists()))
    return paths


@dataclass
class Usage:
    """What the summary says of one compiled model. It holds no weights, so that models can be freed."""

    name: str
    device: str
    fits: bool
    seconds_per_run: float
    micro_batches_per_run: int
    batch_size: int | None
    without_effect: list[str]
    runs: int = 0

    def __str__(self) -> str:
        rate = self.micro_batches_per_run / self.seconds_per_run if self.seconds_per_run else float("inf")
        text = (
            f"ipusim: {self.name!r} on {self.device}{'' if self.fits else ' (does not fit)'}: "
            f"{self.seconds_per_run * 1e3:.4g} ms a run, {rate:,.1f} micro-batches/s"
        )
        if self.batch_size:
            text += f" ({rate * self.batch_size:,.1f} samples/s at batch size {self.batch_size})"
        text += f"; {self.runs} runs, {self.runs * self.seconds_per_run:.4g} s of simulated time"
        if self.without_effect:
            text += f"\nipusim:   options without effect: {', '.join(self.without_effect)}"
        return text


def summary_is_wanted() -> bool:
    return bool(os.environ.get("IPUSIM_REPORT") or named_device())


_usages: list[Usage] = []


def summarise_at_exit(usage: Usage) -> None:
    _usages.append(usage)


@atexit.register
def _print_summary() -> None:
    for usage in _usages:
        print(usage, file=sys.stderr)
