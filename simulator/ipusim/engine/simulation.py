"""Runs a Program on SimPy. Each IPU is a process and the host link a resource; tiles are lanes of the steps' arrays."""

import math
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field

import simpy

from ipucompiler.program import Branch, Exchange, HostCopy, Phase, Program, Repeat, Step
from ipucompiler.target import Device

ACTIVITIES = ("compute", "exchange", "sync", "inter_ipu", "host", "idle")

_TRIPS_SIMULATED = 2
"""With one IPU nothing contends, so every trip of a loop takes as long as the last."""

Process = Generator[simpy.Event, None, None]


@dataclass(frozen=True)
class Span:
    """One stretch of the timeline. A fast-forwarded stretch has the activity "repeat"."""

    ipu: int
    activity: str
    step: Step
    start: int
    cycles: int


@dataclass
class Timing:
    total_cycles: int
    by_activity: list[Counter[str]]
    spans: list[Span] = field(repr=False)


def simulate(program: Program) -> Timing:
    env = simpy.Environment()
    host_link, spans = simpy.Resource(env), list[Span]()
    ipus = [Ipu(env, index, program.device, host_link, spans) for index in range(len(program.trees))]
    for ipu, tree in zip(ipus, program.trees, strict=True):
        env.process(ipu.run(tree))
    env.run()
    return Timing(int(env.now), [ipu.spent for ipu in ipus], spans)


def phases(step: Phase, device: Device) -> Iterator[tuple[str, int]]:
    """Every tile waits at a sync before an exchange, and each phase lasts as long as its slowest tile."""
    if isinstance(step, Exchange):
        yield "sync", device.exchange.sync_cycles
    yield "exchange" if isinstance(step, Exchange) else "compute", step.cycles


@dataclass
class Ipu:
    env: simpy.Environment
    index: int
    device: Device
    host_link: simpy.Resource
    spans: list[Span]
    spent: Counter[str] = field(default_factory=Counter)

    def run(self, steps: Sequence[Step]) -> Process:
        for step in steps:
            if isinstance(step, Phase):
                for activity, cycles in phases(step, self.device):
                    yield self._spend(activity, step, cycles)
            elif isinstance(step, HostCopy) and step.bytes:
                yield from self._stream(step)
            elif isinstance(step, Repeat):
                yield from self._repeat(step)
            elif isinstance(step, Branch):
                yield from self.run(step.sides[0])

    def _spend(self, activity: str, step: Step, cycles: int) -> simpy.Event:
        self.spent[activity] += cycles
        self.spans.append(Span(self.index, activity, step, int(self.env.now), cycles))
        return self.env.timeout(cycles)

    def _stream(self, step: HostCopy) -> Process:
        link = self.device.host
        with self.host_link.request() as turn:
            yield turn
            seconds = link.latency_seconds + step.bytes / link.bytes_per_second
            yield self._spend("host", step, math.ceil(seconds * self.device.clock_hz))

    def _repeat(self, loop: Repeat) -> Process:
        trip: Counter[str] = Counter()
        for _ in range(min(loop.count, _TRIPS_SIMULATED)):
            before = self.spent.copy()
            yield from self.run(loop.body)
            trip = self.spent - before
        if (left := loop.count - _TRIPS_SIMULATED) > 0:
            self.spent.update({activity: left * cycles for activity, cycles in trip.items()})
            self.spans.append(Span(self.index, "repeat", loop, int(self.env.now), left * trip.total()))
            yield self.env.timeout(left * trip.total())
