"""Shares a compiled program's cycles and memory out among its planned ops."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ipucompiler.memory import IpuMemory
from ipucompiler.program import Phase, Program, Use, phases, walk
from ipusim.studies.liveness import live_bytes


@dataclass(frozen=True)
class OpCost:
    """An op answers for itself and for what follows up to the next planned op, since that runs in its layout."""

    cycles: float
    peak_bytes: int
    """The fullest that any tile gets in that stretch."""
    temp_bytes: int
    """The temporaries in that peak."""
    held_bytes: Mapping[str, int]
    """The activations in that peak, by the op that laid them out."""


def op_costs(program: Program) -> dict[str, OpCost]:
    cycles: dict[str, float] = defaultdict(float)
    costs: dict[str, OpCost] = {}
    for tree, memory in zip(program.trees, program.memory, strict=True):
        if not (owners := _owners(memory)):
            continue
        owner_of = dict(zip(memory.steps, owners, strict=True))
        for step, times in walk(tree):
            if isinstance(step, Phase) and step in owner_of:
                cycles[owner_of[step]] += times * sum(spent for _, spent in phases(step, program.device))
        activations = [buffer for buffer in memory.lifetimes if buffer.use is Use.ACTIVATIONS]
        first, last = np.array([memory.lifetimes[buffer] for buffer in activations], int).reshape(-1, 2).T
        for owner, (peak, temporaries, position, tile) in _peaks(memory, owners).items():
            held = Counter[str]()
            for at in np.flatnonzero((first <= position) & (position <= last)):
                held[owners[first[at]]] += int(activations[at].elements[tile]) * activations[at].element_bytes
            if owner not in costs or peak > costs[owner].peak_bytes:
                costs[owner] = OpCost(cycles[owner], peak, temporaries, held)
    return costs


def _owners(memory: IpuMemory) -> list[str]:
    """For each step; empty if the IPU has no planned op."""
    planned = [step.op.name if step.op and step.op.plan else None for step in memory.steps]
    owner, owners = next(filter(None, planned), None), []
    for name in planned:
        if owner := name or owner:
            owners.append(owner)
    return owners


def _peaks(memory: IpuMemory, owners: list[str]) -> dict[str, tuple[int, int, int, int]]:
    """Each owner's peak: its bytes, the temporaries among them, the step and the tile."""
    peaks: dict[str, tuple[int, int, int, int]] = {}
    for position, (owner, (total, by_use)) in enumerate(zip(owners, live_bytes(memory), strict=True)):
        tile = int(total.argmax())
        if owner not in peaks or total[tile] > peaks[owner][0]:
            peaks[owner] = int(total[tile]), int(by_use[Use.TEMPORARIES][tile]), position, tile
    return peaks


def cannot_fit(program: Program) -> bool:
    """Even if all were spread evenly and no op had temporaries, some IPU could not hold its tensors."""
    for memory in program.memory:
        changes = np.zeros(len(memory.steps) + 1)
        for buffer, (first, last) in memory.lifetimes.items():
            if buffer.use is not Use.TEMPORARIES:
                changes[[first, last + 1]] += buffer.bytes.sum() * np.array([1, -1])
        if changes.cumsum().max() > program.device.tile_bytes * program.device.tiles_per_ipu:
            return True
    return False
