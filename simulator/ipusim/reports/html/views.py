"""The data behind the report's views, for one compilation. Series are columns, which compress well."""

import base64
import gzip
import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import astuple
from typing import Any

import numpy as np

from ipucompiler.graph import Op
from ipucompiler.memory import IpuMemory
from ipucompiler.options import Options
from ipucompiler.planner.problem import Problem
from ipucompiler.planner.search import frontier
from ipucompiler.program import Program, Use
from ipucompiler.target import Device
from ipusim.profile import Profile
from ipusim.profiler import row_name
from ipusim.reports import words
from ipusim.reports.explanation import in_prose
from ipusim.reports.html.timeline import timeline
from ipusim.studies.liveness import live_bytes
from ipusim.studies.measures import samples_per_second
from ipusim.studies.plans import least_proportion, matrices

_MOST_LIVENESS_POINTS = 1_500


class Views:
    """Names and frontiers are the same at every stop of the slider, so they are stored once and given by number."""

    def __init__(self) -> None:
        self.packed: list[str] = []
        self.names: dict[str, int] = {}
        self.frontiers: list[list[Any]] = []
        self._frontier_numbers: dict[Problem, int] = {}

    def add(self, profile: Profile) -> int:
        text = json.dumps(self._view(profile), separators=(",", ":"))
        self.packed.append(base64.b64encode(gzip.compress(text.encode(), compresslevel=4, mtime=0)).decode())
        return len(self.packed) - 1

    def _view(self, profile: Profile) -> dict[str, Any]:
        program, timing, data = profile.program, profile.timing, profile.data
        assert program and timing
        worst = data["memory"]["worst_tile"]
        planned = defaultdict(list)
        for op in program.graph.all_ops():
            if op.plan:
                planned[row_name(op), op.ipu].append(op)
        return {
            "facts": _facts(profile),
            "advice": words.advice(data),
            "notes": words.notes(data),
            "cycles": data["cycles"],
            "worst": worst,
            "ipus": [self._memory(memory) for memory in program.memory],
            "system": data["system"] | {"ipus": data["system"]["ipus"][: len(program.trees)]},
            "timeline": timeline(timing, program, self._name),
            "ops": [self._op(row, planned[row["name"], row["ipu"]], program) for row in data["ops"]],
        }

    def _name(self, name: str) -> int:
        return self.names.setdefault(name, len(self.names))

    def _memory(self, memory: IpuMemory) -> dict[str, Any]:
        tile = int(memory.peak_bytes.argmax())
        names = np.array([self._name(row_name(step.op)) for step in memory.steps], int)
        series = np.array(
            [[total.max(), *(by_use[use][tile] for use in Use)] for total, by_use in live_bytes(memory)], int
        ).reshape(-1, 1 + len(Use))
        # A long program shows the fullest step of each stretch, so that no peak is lost.
        stride = -(-len(series) // _MOST_LIVENESS_POINTS) or 1
        shown = [at + int(series[at : at + stride, 0].argmax()) for at in range(0, len(series), stride)]
        return {
            "tile": tile,
            "peak": memory.peak_bytes.tolist(),
            "peakOp": (names[memory.peak_step] if len(names) else memory.peak_step).tolist(),
            "byKind": {use: sizes.tolist() for use, sizes in memory.bytes_by_use().items()},
            "live": {
                "step": shown,
                "op": names[shown].tolist(),
                "fullest": series[shown, 0].tolist(),
                "byKind": dict(zip(Use, series[shown, 1:].T.tolist(), strict=True)),
            },
        }

    def _op(self, row: dict[str, Any], planned: Sequence[Op], program: Program) -> dict[str, Any]:
        shown = {key: row[key] for key in ("type", "ipu", "phase", "cycles", "temp_bytes", "cycles_by_kind")}
        shown |= {"name": self._name(row["name"]), "plan": words.plan(row)}
        if row["plan"] and (op := next((op for op in planned if op.plan.to_dict() == row["plan"]), None)):
            plan, device = op.plan.plan, program.device
            shown["choice"] = {
                "frontier": self._frontier(plan.problem, device),
                "tempBytes": plan.temp_bytes,
                "cycles": plan.cycles,
                "ownProportion": _own_proportion(op, program.options),
                "prose": in_prose(plan, device),
                "matrices": {name: list(map(astuple, cuts)) for name, cuts in matrices(plan).items()},
            }
        return shown

    def _frontier(self, problem: Problem, device: Device) -> int:
        if problem not in self._frontier_numbers:
            self._frontier_numbers[problem] = len(self.frontiers)
            self.frontiers.append(
                [
                    [plan.temp_bytes, plan.cycles, least_proportion(plan.temp_bytes, device), plan.in_words()]
                    for plan in frontier(problem, device)
                ]
            )
        return self._frontier_numbers[problem]


def _own_proportion(op: Op, options: Options) -> float | None:
    """None for an op that follows the default, and so the slider."""
    marked = options.model_copy(update={"memory_proportion": options.memory_proportion | {"default": -1}})
    return proportion if (proportion := marked.proportion_for(op)) > 0 else None


def _facts(profile: Profile) -> list[tuple[str, str, str]]:
    """A label, a headline figure and a line beneath it."""
    data = profile.data
    used, capacity = data["memory"]["max_tile_bytes"], data["device"]["tile_bytes"]
    micro_batches = words.rate(profile.micro_batches_per_second)
    return [
        ("Worst tile", words.size(used), f"{used / capacity:.0%} of {words.size(capacity)}"),
        ("Time", words.duration(data["seconds"]), f"{data['cycles']['total']:,} cycles"),
        ("Samples/s", words.rate(samples_per_second(profile)), f"{micro_batches} micro-batches/s"),
        ("TFLOP/s", f"{data['flops_per_second'] / 1e12:,.3g}", f"{data['share_of_peak']:.0%} of peak"),
    ]
