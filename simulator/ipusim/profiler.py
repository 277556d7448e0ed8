"""Gathers what the engine and the memory model found into a Profile."""

from collections import Counter, defaultdict
from functools import cache, partial
from typing import Any

import numpy as np

from ipucompiler import graph as ir
from ipucompiler.costs.links import lone_cycles
from ipucompiler.memory import IpuMemory
from ipucompiler.program import Exchange, LinkCopy, Phase, Program, Ring, Step, Transfer, Use, phases, walk
from ipucompiler.target import Device
from ipusim.engine.routes import Routes
from ipusim.engine.simulation import simulate
from ipusim.engine.timeline import ACTIVITIES, Timing
from ipusim.garbage import collector_paused
from ipusim.profile import SCHEMA_VERSION, Profile
from ipusim.system_profile import system_notes, system_profile

_LARGEST_SHOWN = 8

RowKey = tuple[ir.Origin, ir.Phase, int]


@collector_paused()
def profile_program(program: Program, model_name: str) -> Profile:
    device, options, timing = program.device, program.options, simulate(program)
    seconds = timing.total_cycles / device.clock_hz
    rows, steps = _ops_and_steps(program)
    flops = sum(row["flops"] for row in rows)
    data = {
        "schema_version": SCHEMA_VERSION,
        "model": model_name,
        "device": {key: getattr(device, key) for key in ("name", "num_ipus", "tiles_per_ipu", "tile_bytes", "clock_hz")}
        | {"tiles_per_ipu": device.tiles_per_ipu + options.io_tiles},
        "inputs": {name: list(tensor.shape) for name, tensor in program.graph.inputs.items()},
        "micro_batches": options.micro_batches,
        "replicas": options.replicas,
        "cycles": _cycles(timing),
        "seconds": seconds,
        "micro_batches_per_second": options.micro_batches * options.replicas / seconds if seconds else 0.0,
        "flops_per_second": flops * options.replicas / seconds if seconds else 0.0,
        "share_of_peak": sum(row.pop("peak_seconds") for row in rows) / seconds / len(program.trees)
        if seconds
        else 0.0,
        "memory": _memory(program),
        "system": system_profile(program, timing),
        "ops": rows,
        "steps": steps,
        "notes": [*program.graph.notes, *system_notes(program, timing)],
    }
    return Profile(data, program, timing)


def _cycles(timing: Timing) -> dict[str, int]:
    """Means over the IPUs, in whole cycles. Idle takes the remainder, so that the parts sum to the total."""
    ipus = [track.spent for track in timing.ipus.values()]
    busy = {name: sum(ipu[name] for ipu in ipus) // len(ipus) for name in ACTIVITIES if name != "idle"}
    return {"total": timing.total_cycles, **busy, "idle": timing.total_cycles - sum(busy.values())}


def row_key(op: ir.Op) -> RowKey:
    return op.origin, op.phase, op.ipu


def row_name(op: ir.Op | None) -> str:
    if op is None:
        return "host streams"
    return op.name if op.phase is ir.Phase.FORWARD else f"{op.name} ({op.phase})"


def _ops_and_steps(program: Program) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """One row for each of the model's nodes, however many ops it became; and one for each phase that takes time."""
    parts: dict[RowKey, list[ir.Op]] = defaultdict(list)
    for op in program.graph.all_ops():
        parts[row_key(op)].append(op)
    spent: dict[RowKey, Counter[str]] = defaultdict(lambda: Counter(compute=0, exchange=0, sync=0))
    runs: dict[ir.Op, int] = defaultdict(int)
    steps, routes = [], cache(lambda: Routes(program))
    for ipu, tree in enumerate(program.trees):
        for step, times in walk(tree):
            if step.op and isinstance(step, Transfer) and step.bytes and step.op.ipu == ipu:
                if isinstance(step, LinkCopy | Ring):
                    spent[row_key(step.op)]["inter_ipu"] += times * routes().holding_cycles(step)
                else:
                    spent[row_key(step.op)]["host"] += times * lone_cycles(step, program.device, program.options)
            elif step.op and isinstance(step, Phase):
                runs[step.op] = times
                for activity, cycles in phases(step, program.device):
                    spent[row_key(step.op)][activity] += times * cycles
                    name = getattr(step, "codelet", activity)
                    steps.append(
                        {
                            "op": row_name(step.op),
                            "ipu": ipu,
                            "kind": activity,
                            "name": name,
                            "cycles": cycles,
                            "times": times,
                        }
                    )
    return [_row(program, ops, spent[key], runs) for key, ops in parts.items()], steps


def _row(program: Program, ops: list[ir.Op], spent: dict[str, int], runs: dict[ir.Op, int]) -> dict[str, Any]:
    first = ops[0]
    planned = [op for op in ops if op.plan]
    # A node may hold several matmuls. The one that strains the bound most speaks for it.
    choice = max((op.plan for op in planned), key=lambda c: (c.budget_relaxed, c.plan.temp_bytes), default=None)
    flops = peak_seconds = 0.0
    for op in planned:
        problem = op.plan.plan.problem
        flops += (op_flops := 2 * problem.macs * runs[op])
        peak_seconds += op_flops / (program.device.peak_flops(problem.inputs, problem.partials) or np.inf)
    return {
        "name": row_name(first),
        "type": first.origin.type + ("Grad" if first.phase is ir.Phase.BACKWARD else ""),
        "ipu": first.ipu,
        "phase": str(first.phase),
        "cycles": sum(spent.values()),
        "cycles_by_kind": dict(spent),
        "flops": int(flops),
        "peak_seconds": peak_seconds,
        "temp_bytes": choice.plan.temp_bytes
        if choice
        else max(_temp_bytes(program.lowered.steps.get(op, [])) for op in ops),
        "estimated": any(op.estimated for op in ops),
        "plan": choice.to_dict() if choice else None,
    }


def _temp_bytes(steps: list[Step]) -> int:
    """The most scratch memory that one step of an op touches on one tile."""
    largest = 0
    for step in steps:
        scratch = {b for x in (*step.reads, *step.writes) for b in x.buffers if b.use is Use.TEMPORARIES}
        if scratch and not isinstance(step, Exchange):
            largest = max(largest, int(np.max(sum(buffer.bytes for buffer in scratch))))
    return largest


def _memory(program: Program) -> dict[str, Any]:
    """I/O tiles come last on each IPU."""
    io_tiles = program.options.io_tiles
    tile_bytes = np.array([np.append(ipu.peak_bytes, np.full(io_tiles, ipu.io_tile_bytes)) for ipu in program.memory])
    ipu, tile = map(int, np.unravel_index(tile_bytes.argmax(), tile_bytes.shape))
    replicas = program.options.replicas
    unused = [[0] * tile_bytes.shape[1]] * (program.device.num_ipus // replicas - len(tile_bytes))
    at_peak = _at_peak if tile < program.device.tiles_per_ipu else partial(_on_io_tile, program.device)
    return {
        "fits": program.fits,
        "max_tile_bytes": int(tile_bytes.max()),
        "total_bytes": int(tile_bytes.sum()) * replicas,
        "tile_bytes": (tile_bytes.tolist() + unused) * replicas,
        "worst_tile": {"ipu": ipu, "tile": tile, **at_peak(program.memory[ipu], tile)},
    }


def _on_io_tile(device: Device, memory: IpuMemory, tile: int) -> dict[str, Any]:
    stream_bytes = memory.io_tile_bytes - device.code.base_bytes
    by_kind = {Use.ACTIVATIONS: stream_bytes, Use.CODE: device.code.base_bytes}
    return {
        "peak_op": row_name(None),
        "bytes_by_kind": {str(use): by_kind.get(use, 0) for use in Use},
        "largest": [{"name": "buffers of the I/O tiles", "kind": str(Use.ACTIVATIONS), "bytes": stream_bytes}],
    }


def _at_peak(memory: IpuMemory, tile: int) -> dict[str, Any]:
    live = [(int(buffer.elements[tile]) * buffer.element_bytes, buffer) for buffer in memory.live_at_peak(tile)]
    by_kind = {str(use): sum(size for size, buffer in live if buffer.use is use) for use in Use}
    by_kind[Use.CODE] += int(memory.code_bytes[tile])
    largest = sorted(live, key=lambda entry: -entry[0])[:_LARGEST_SHOWN]
    return {
        "peak_op": row_name(memory.steps[memory.peak_step[tile]].op),
        "bytes_by_kind": by_kind,
        "largest": [
            {"name": ir.readable(buffer.name), "kind": str(buffer.use), "bytes": size}
            for size, buffer in largest
            if size
        ],
    }
