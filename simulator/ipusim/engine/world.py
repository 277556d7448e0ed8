"""The SimPy environment and its links, with a record of everything that is under way."""

from collections import defaultdict
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import simpy

from ipucompiler.program import Step
from ipusim.engine.timeline import Skip, Span, Track

if TYPE_CHECKING:
    from ipusim.engine.actors import Actor

Process = Generator[simpy.Event, Any, None]


@dataclass
class Meeting:
    expected: Sequence["Actor"]
    over: simpy.Event
    arrived: list["Actor"] = field(default_factory=list)


class World:
    """SimPy's state is hidden in its generators. Fast-forwarding compares this record of it instead."""

    def __init__(self) -> None:
        self.env = simpy.Environment()
        self.actors: list[Actor] = []
        self.skips: list[Skip] = []
        self.links: dict[Hashable, simpy.Resource] = defaultdict(lambda: simpy.Resource(self.env))
        self.link_tracks: dict[Hashable, Track] = defaultdict(lambda: Track(skips=self.skips))
        self.timers: dict[Hashable, int] = {}
        """When each sleeper wakes, in the order in which they fell asleep, which is how SimPy breaks ties."""
        self.claims: dict[Hashable, None] = {}
        """Who holds or wants links, in the order in which they asked."""
        self.meetings: dict[Hashable, Meeting] = {}

    @property
    def now(self) -> int:
        return int(self.env.now)

    @property
    def elapsed_cycles(self) -> int:
        return self.now + sum(skip.cycles for skip in self.skips)

    def sleep(self, who: Hashable, cycles: int) -> Process:
        if cycles:
            self.timers[who] = self.now + cycles
            yield self.env.timeout(cycles)
            del self.timers[who]

    def occupy(
        self, who: Hashable, links: Sequence[Hashable], cycles: int, step: Step, tracks: Sequence[Hashable] = ()
    ) -> Process:
        """Hold all the links of a route. They are asked for in one go, so two routes never wait for each other."""
        self.claims[who] = None
        turns = [self.links[link].request() for link in links]
        for turn in turns:
            yield turn
        for track in (self.link_tracks[name] for name in tracks or links):
            track.spent["busy"] += cycles
            track.spans.append(Span("transfer", step, self.now, cycles))
        yield from self.sleep(who, cycles)
        for link, turn in zip(links, turns, strict=True):
            self.links[link].release(turn)
        del self.claims[who]

    def meet(self, key: Hashable, actor: "Actor", expected: Sequence["Actor"], act: Callable[[], Process]) -> Process:
        """Wait for the others. The last to arrive acts for them all."""
        if key not in self.meetings:
            self.meetings[key] = Meeting(expected, self.env.event())
        meeting = self.meetings[key]
        meeting.arrived.append(actor)
        if len(meeting.arrived) == len(expected):
            yield from act()
            del self.meetings[key]
            meeting.over.succeed()
        yield meeting.over

    def who_waits(self) -> Iterator[str]:
        for meeting in self.meetings.values():
            missing = ", ".join(other.name for other in meeting.expected if other not in meeting.arrived)
            yield from (f"{actor.name} waits for {missing}" for actor in meeting.arrived)
