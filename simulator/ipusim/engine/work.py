"""Gathers the steps that an IPU takes on its own into single events."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from ipucompiler.program import Phase, Repeat, Stage, Step, Sync, Transfer, phases, walk
from ipucompiler.target import Device


@dataclass(eq=False, kw_only=True)
class Work(Step):
    """Steps that wait for nothing outside the chip, so their time is a plain sum."""

    steps: Sequence[Step]
    spent: Counter[str]


def gather_work(steps: Sequence[Step], device: Device) -> list[Step]:
    gathered: list[Step] = []
    for is_shared, run in groupby(steps, _is_shared):
        if is_shared:
            gathered += [
                replace(step, body=gather_work(step.body, device)) if isinstance(step, Repeat | Stage) else step
                for step in run
            ]
            continue
        work = Work(steps=list(run), spent=Counter())
        for step, times in walk(work.steps):
            for activity, cycles in phases(step, device) if isinstance(step, Phase) else ():
                work.spent[activity] += cycles * times
        gathered.append(work)
    return gathered


def _is_shared(step: Step) -> bool:
    if isinstance(step, Transfer):
        return step.bytes > 0
    return isinstance(step, Sync | Stage) or (isinstance(step, Repeat) and any(map(_is_shared, step.body)))
