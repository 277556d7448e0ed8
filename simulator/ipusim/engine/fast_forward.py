"""Skips the trips of a loop once the whole system has come back to a state that it was in before.

The engine is deterministic, so what happened between the two states would happen again, exactly, until some loop
ends or some pipeline stage starts or stops. The loops' counters, the clock and the books move on by whole periods.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from ipucompiler.program import Repeat, Stage, Step
from ipusim.engine.timeline import Skip, Track
from ipusim.engine.world import World

if TYPE_CHECKING:
    from ipusim.engine.actors import Actor

_PATIENCE = 20_000
"""In trips of all the actors together. A loop that has not repeated itself by then is finished at its mean pace."""


class Loop:
    """One actor's progress through one run of a Repeat."""

    def __init__(self, repeat: Repeat) -> None:
        self.repeat = repeat
        self.trip = 0
        self.seen: dict[Hashable, Snapshot] = {}
        self.roughly_seen: dict[Hashable, Snapshot] = {}
        self.looks_before_trip = -1

    @cached_property
    def _changes(self) -> list[int]:
        ends = (end for stage in _stages(self.repeat.body) for end in (stage.trips.start, stage.trips.stop))
        return sorted({*ends, self.repeat.count})

    @property
    def next_change(self) -> int:
        """The first trip that is not like this one."""
        return self._changes[bisect_right(self._changes, self.trip)]


def _stages(steps: Sequence[Step]) -> Iterator[Stage]:
    for step in steps:
        if isinstance(step, Stage):
            yield step
        elif not isinstance(step, Repeat):
            for body in step.bodies:
                yield from _stages(body)


@dataclass
class Snapshot:
    elapsed_cycles: int
    trips: list[list[int]]
    """Of each actor's loops, from the outermost in."""
    books: dict[int, Counter[str]]
    """What each track had spent, by its id."""


class FastForward:
    def __init__(self, world: World) -> None:
        self.world = world
        self.extrapolated = False
        self.due: list[Loop] = []
        self._watched: Actor | None = None
        self._looks = 0

    def on_trip(self, actor: Actor, loop: Loop) -> None:
        """The system is looked at whenever one actor starts a trip. If that one stands still, another takes over."""
        if self._watched is None or loop.looks_before_trip == self._looks:
            self._watched = actor
        loop.looks_before_trip = self._looks
        if actor is self._watched:
            self._looks += 1
            if loop.next_change - loop.trip > 1:
                self.due.append(loop)

    def look(self) -> None:
        """Called between two instants, when nothing is pending but timers."""
        for loop in self.due:
            (places, waits), now = self._state(), self._snapshot()
            earlier, loop.seen[places, waits] = loop.seen.get((places, waits)), now
            if earlier:
                self._skip(earlier, now)
            elif len(loop.seen) * len(self.world.actors) > _PATIENCE / 2:
                self._skip_roughly(loop, places, now)
        self.due.clear()

    def _skip_roughly(self, loop: Loop, places: Hashable, now: Snapshot) -> None:
        """The first half of the patience lets the system settle, and the second measures its pace."""
        earlier = loop.roughly_seen.setdefault(places, now)
        if len(loop.seen) * len(self.world.actors) > _PATIENCE and earlier is not now:
            self.extrapolated |= self._skip(earlier, now)

    def _state(self) -> tuple[Hashable, Hashable]:
        """Where every actor stands, apart from its count of trips; and what all are waiting for."""
        world = self.world
        places = tuple((actor.state(), *((x.repeat, x.next_change) for x in actor.loops)) for actor in world.actors)
        timers = tuple((who, due - world.now) for who, due in sorted(world.timers.items(), key=lambda timer: timer[1]))
        meetings = frozenset((key, *meeting.arrived) for key, meeting in world.meetings.items())
        return places, (timers, tuple(world.claims), meetings)

    def _tracks(self) -> list[Track]:
        return [*(actor.track for actor in self.world.actors), *self.world.link_tracks.values()]

    def _snapshot(self) -> Snapshot:
        for actor in self.world.actors:
            actor.book_time()
        trips = [[loop.trip for loop in actor.loops] for actor in self.world.actors]
        return Snapshot(self.world.elapsed_cycles, trips, {id(track): track.spent.copy() for track in self._tracks()})

    def _skip(self, earlier: Snapshot, now: Snapshot) -> bool:
        advances: list[tuple[Loop, int]] = []
        for actor, before, after in zip(self.world.actors, earlier.trips, now.trips, strict=True):
            moved = [(loop, b - a) for loop, a, b in zip(actor.loops, before, after, strict=True) if a != b]
            if len(moved) > 1:
                # An outer loop went round, but an inner one is not where it was: this is no whole period.
                return False
            advances += moved
        periods = min(((loop.next_change - 1 - loop.trip) // trips for loop, trips in advances), default=0)
        if periods <= 0:
            return False
        for loop, trips in advances:
            loop.trip += periods * trips
        for track in self._tracks():
            period = track.spent - earlier.books.get(id(track), Counter())
            track.spent.update({activity: periods * cycles for activity, cycles in period.items()})
        self.world.skips.append(Skip(self.world.now, periods * (now.elapsed_cycles - earlier.elapsed_cycles)))
        return True
