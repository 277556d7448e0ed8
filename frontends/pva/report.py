"""A profile as pva's tree of records. The simulator leaves no gaps in memory, so both totals of a tile agree."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from types import SimpleNamespace as Record
from typing import Any

import ipusim


class IPU(Record):
    Architecture = Enum("Architecture", "Ipu1 Ipu2 Ipu21")


_ARCHITECTURES = {"mk1": IPU.Architecture.Ipu1, "c600": IPU.Architecture.Ipu21}


class ProgramVisitor:
    """Define `visit<type>(self, program)` for the types of program that are of interest."""


@dataclass(frozen=True)
class Program:
    Type = Enum("Type", "OnTileExecute DoExchange Sync GlobalExchange StreamCopyMid")

    type: Type
    name: str

    @property
    def computeset(self) -> Record:
        return Record(name=self.name)

    def accept(self, visitor: ProgramVisitor) -> None:
        if visit := getattr(visitor, f"visit{self.type.name}", None):
            visit(self)


_PROGRAM_TYPES = dict(zip(("compute", "exchange", "sync", "inter_ipu", "host"), Program.Type, strict=True))


def _program(step: dict[str, Any]) -> Program:
    return Program(_PROGRAM_TYPES[step["kind"]], f"{step['op']}/{step['name']}")


class Report:
    """`run_names` has one name for each run of the program; every run takes the same cycles."""

    def __init__(self, profile: "ipusim.Profile", run_names: Sequence[str] = ("",)) -> None:
        self.profile = profile
        self.poplarVersion = Record(string="none: ipusim made this report")
        self._run_names = list(run_names)

    @cached_property
    def compilation(self) -> Record:
        device, memory = self.profile.data["device"], self.profile.data["memory"]
        per_ipu, architecture = device["tiles_per_ipu"], _ARCHITECTURES.get(device["name"], IPU.Architecture.Ipu2)
        ipus = [
            IPU(architecture=architecture, tiles=[_tile(ipu * per_ipu + at, at, used) for at, used in enumerate(row)])
            for ipu, row in enumerate(memory["tile_bytes"])
        ]
        target = Record(
            architecture=architecture,
            numIPUs=device["num_ipus"],
            tilesPerIpu=per_ipu,
            numTiles=per_ipu * device["num_ipus"],
            bytesPerTile=device["tile_bytes"],
            bytesPerIPU=device["tile_bytes"] * per_ipu,
            totalMemory=device["tile_bytes"] * per_ipu * device["num_ipus"],
            clockFrequency=device["clock_hz"],
            numReplicas=self.profile.data["replicas"],
        )
        programs = [_program(step) for step in self._steps]
        compute_sets = [program.computeset for program in programs if program.type is Program.Type.OnTileExecute]
        return Record(
            target=target,
            ipus=ipus,
            tiles=[tile for ipu in ipus for tile in ipu.tiles],
            programs=programs,
            computeSets=compute_sets,
            graph=Record(numComputeSets=len(compute_sets)),
        )

    @cached_property
    def execution(self) -> Record:
        runs = [self._run(name, index * self.profile.cycles) for index, name in enumerate(self._run_names)]
        totals = Record(**{kind: cycles * len(runs) for kind, cycles in self.profile.data["cycles"].items()})
        return Record(runs=runs, steps=[step for run in runs for step in run.steps], totalCycles=totals)

    def _run(self, name: str, start: int) -> Record:
        """A step in a loop stands once, with the cycles of all its trips; so does the host's streaming."""
        entries = [(_program(step), step["ipu"], step["cycles"] * step["times"]) for step in self._steps]
        if host_cycles := self.profile.data["cycles"]["host"]:
            entries.insert(0, (Program(Program.Type.StreamCopyMid, "host streams"), 0, host_cycles))
        clocks, steps = [start] * self.profile.data["device"]["num_ipus"], []
        for program, ipu, cycles in entries:
            spans = [_span(clock, cycles * (at == ipu)) for at, clock in enumerate(clocks)]
            steps.append(Record(program=program, ipus=spans))
            clocks[ipu] += cycles
        return Record(name=name, steps=steps)

    @property
    def _steps(self) -> list[dict[str, Any]]:
        return self.profile.data["steps"]


def _tile(tile_id: int, relative_id: int, used_bytes: int) -> Record:
    total = Record(includingGaps=used_bytes, excludingGaps=used_bytes)
    return Record(tileId=tile_id, relativeId=relative_id, memory=Record(total=total))


def _span(start: int, cycles: int) -> Record:
    """The tiles start together, and a step lasts as long as the slowest."""
    begin, end = (Record(min=cycle, max=cycle, average=cycle) for cycle in (start, start + cycles))
    span = Record(cyclesFrom=begin, cyclesTo=end)
    return Record(cycles=cycles, activeCycles=span, allCycles=span)


class OperationAnalysis:
    """One operation for each node of the model."""

    def __init__(self, report: Report) -> None:
        self.operations = [_operation(op) for op in report.profile.data["ops"]]


def _operation(op: dict[str, Any]) -> Record:
    """A node keeps its identity through every pass, so it replaces no other."""
    described = {"layer": "popart", "category": "op", "name": op["name"], "opid": op["type"]}
    context = Record(name=op["name"], layer="popart", json=json.dumps(described))
    figures = {key: op[key] for key in ("name", "type", "cycles", "flops")}
    return Record(**figures, debugContext=context, replacedDebugContext=[])
