"""Shares a compiled program's cycles and memory out among its planned ops."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from ipucompiler.memory import IpuMemory
from ipucompiler.program import Phase, Program, Use, walk
from ipusim.engine.simulation import phases
from ipusim.studies.liveness import live_bytes


@dataclass(frozen=True)
class OpCost:
    """An op answers for itself and for what follows up to the next planned op, since that runs in its layout."""

    cycles: float
    peak_bytes: int
    """The fullest that any tile gets in that stretch."""
    resident_bytes: int
    """The part of that peak that is always live, and so depends on every other op's plan too."""


def op_costs(program: Program) -> dict[str, OpCost]:
    cycles: dict[str, float] = Counter()
    peaks: dict[str, tuple[int, int]] = {}
    for tree, memory in zip(program.trees, program.memory, strict=True):
        owners = _owners(memory)
        owner_of = dict(zip(memory.steps, owners, strict=False))
        for step, times in walk(tree):
            if isinstance(step, Phase) and step in owner_of:
                cycles[owner_of[step]] += times * sum(spent for _, spent in phases(step, program.device))
        for owner, (total, by_use) in zip(owners, live_bytes(memory), strict=False):
            tile = int(np.argmax(total))
            if total[tile] > peaks.get(owner, (-1,))[0]:
                peaks[owner] = int(total[tile]), int(by_use[Use.WEIGHTS][tile] + by_use[Use.CODE][tile])
    return {name: OpCost(cycles[name], *peak) for name, peak in peaks.items()}


def _owners(memory: IpuMemory) -> list[str]:
    """For each step; empty if the IPU has no planned op."""
    planned = [step.op.name if step.op and step.op.plan else None for step in memory.steps]
    owner, owners = next(filter(None, planned), None), []
    for name in planned:
        if owner := name or owner:
            owners.append(owner)
    return owners
