"""The part of a profile that is about the system: its cuts, its stages, and how busy each IPU and link was."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from ipucompiler.costs.links import lone_cycles
from ipucompiler.program import Program, Repeat, Stage, Step, walk
from ipucompiler.sharding.placement import cuts_of
from ipusim.engine.timeline import ACTIVITIES, Timing


def system_profile(program: Program, timing: Timing) -> dict[str, Any]:
    total, stages = max(timing.total_cycles, 1), _stages(program)
    ipus = []
    for ipu, track in timing.ipus.items():
        cycles = {name: track.spent[name] for name in ACTIVITIES} | {"idle": timing.total_cycles - track.spent.total()}
        ipus.append({"ipu": ipu, "idle_share": cycles["idle"] / total, "cycles": cycles})
    return {
        "ipus_per_replica": len(program.trees),
        "cuts": cuts_of(program.graph) if len(program.trees) > 1 else [],
        "pipelined": _is_pipelined(program),
        "stages": stages,
        "slowest_stage": max(stages, key=lambda stage: stage["cycles"]),
        "ipus": ipus,
        "links": [
            {"name": name, "busy_share": sum(track.spent.total() for track in tracks) / total}
            for name, tracks in timing.links.items()
        ],
        "io_tiles": program.options.io_tiles,
        "streaming_bytes": sum(memory.streaming_bytes for memory in program.memory),
    }


def system_notes(program: Program, timing: Timing) -> Iterator[str]:
    capacity = program.device.streaming_memory.bytes_per_ipu
    for ipu, memory in enumerate(program.memory):
        if memory.streaming_bytes > capacity:
            yield f"IPU {ipu} needs {memory.streaming_bytes:,} bytes of streaming memory, and has {capacity:,}."
        if memory.io_tile_bytes > program.device.tile_bytes:
            yield f"The streams of IPU {ipu} overflow its {program.options.io_tiles} I/O tiles. Raise --io-tiles."
    if timing.extrapolated:
        yield "The system did not settle into an exact cycle, so most micro-batches are charged at its mean pace."


def _stages(program: Program) -> list[dict[str, int]]:
    """The cycles of one micro-batch, waits left out. Without a pipeline, each IPU's share counts as a stage."""
    cycles, pipelined = Counter[tuple[int, int]](), _is_pipelined(program)
    for ipu, tree in enumerate(program.trees):
        trip = _first_body(_first_body(tree))
        staged = [(step.number, step.body) for step in trip if isinstance(step, Stage)]
        for number, steps in staged if pipelined else [(ipu, trip)]:
            cycles[number, ipu] += sum(
                lone_cycles(step, program.device, program.options) * times for step, times in walk(steps)
            )
    return [{"stage": number, "ipu": ipu, "cycles": spent} for (number, ipu), spent in sorted(cycles.items())]


def _is_pipelined(program: Program) -> bool:
    return any(isinstance(step, Stage) for tree in program.trees for step in _first_body(_first_body(tree)))


def _first_body(steps: list[Step]) -> list[Step]:
    """A tree loops over weight updates, and within each over micro-batches."""
    assert isinstance(steps[0], Repeat)
    return list(steps[0].body)
