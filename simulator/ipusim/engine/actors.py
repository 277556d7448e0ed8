"""The SimPy processes: each IPU, and its I/O tiles. Tiles are lanes of the steps' arrays, and no process."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import simpy

from ipucompiler.costs import links
from ipucompiler.program import HostCopy, LinkCopy, RemoteCopy, Repeat, Ring, Stage, Step, Sync, walk
from ipucompiler.topology import Hop
from ipusim.engine.fast_forward import Loop
from ipusim.engine.routes import Routes
from ipusim.engine.timeline import Span, Track
from ipusim.engine.work import Work
from ipusim.engine.world import Process, World


@dataclass
class Setting:
    """What the actors of one world share."""

    world: World
    routes: Routes
    ring_claims: Mapping[int, Sequence[Hop]]
    on_trip: Callable[["Actor", Loop], None]
    replicas: list[list["Ipu"]]


class Actor:
    def __init__(self, name: str, ipu: int, setting: Setting) -> None:
        self.name = name
        self.ipu = ipu
        """The device's number for its chip."""
        self.setting, self.world = setting, setting.world
        self.device, self.options = setting.routes.device, setting.routes.program.options
        self.track = Track(skips=self.world.skips)
        self.loops: list[Loop] = []
        self.step: Step | None = None
        self.activity = "idle"
        self._since = 0
        self._prefetched: tuple[Step, ...] = ()
        self.world.actors.append(self)

    def state(self) -> Hashable:
        return self.step, self.activity, self._prefetched

    def turn_to(self, activity: str) -> None:
        self.book_time()
        self.activity = activity

    def book_time(self) -> None:
        """Work is booked as it starts, since it is made of several activities."""
        if (cycles := self.world.now - self._since) and self.activity not in ("idle", "work"):
            self.track.spent[self.activity] += cycles
            self.track.spans.append(Span(self.activity, self.step, self._since, cycles))
        self._since = self.world.now

    def run(self, steps: Sequence[Step]) -> Process:
        for step in steps:
            self.step = step
            if isinstance(step, Repeat):
                yield from self._repeat(step)
            elif isinstance(step, Stage):
                yield from self.run(step.body if self.loops[-1].trip in step.trips else ())
            else:
                yield from self.take(step)
                self.turn_to("idle")
        self.step = None

    def take(self, step: Step) -> Process:
        raise NotImplementedError

    def _repeat(self, repeat: Repeat) -> Process:
        self.loops.append(loop := Loop(repeat))
        while loop.trip < repeat.count:
            self.setting.on_trip(self, loop)
            yield from self.run(repeat.body)
            loop.trip += 1
        self.loops.pop()

    def stream(self, step: HostCopy | RemoteCopy) -> Process:
        link = links.outside_link(step, self.device)
        self.turn_to("host")
        if step not in self._prefetched:
            yield from self.world.sleep(self, links.cycles_of(link.latency_seconds, self.device))
            if links.is_prefetched(step, self.options):
                self._prefetched += (step,)
        cycles = links.moving_cycles(step, link.bytes_per_second, self.device)
        yield from self.world.occupy(self, [self.setting.routes.outside_link(step, self.ipu)], cycles, step)


class IoTiles(Actor):
    """Streams one way between the host and a buffer of one micro-batch, while the other tiles compute."""

    def __init__(self, name: str, ipu: int, setting: Setting, copy: HostCopy) -> None:
        super().__init__(name, ipu, setting)
        self.copy = replace(copy, busiest_tile_bytes=math.ceil(copy.bytes / self.options.io_tiles))
        self.empty, self.full = (simpy.Container(self.world.env, 1, level) for level in (1, 0))

    def state(self) -> Hashable:
        return super().state(), self.empty.level, self.full.level

    def take(self, step: Step) -> Process:
        before, after = (self.empty, self.full) if step.writes else (self.full, self.empty)
        yield before.get(1)
        yield from self.stream(self.copy)
        after.put(1)


class Ipu(Actor):
    def __init__(self, index: int, ipus: range, team: list["Ipu"], setting: Setting, tree: Sequence[Step]) -> None:
        super().__init__(f"IPU {ipus[index]}", ipus[index], setting)
        self.index = index
        self.team = team
        """The IPUs of its replica."""
        self.io_tiles: dict[Step, IoTiles] = {}
        self.process = self.world.env.process(self.run(tree))
        for step, times in walk(tree) if self.options.io_tiles else ():
            if isinstance(step, HostCopy):
                name = f"{self.name} I/O tiles {'in' if step.writes else 'out'}"
                self.io_tiles[step] = IoTiles(name, self.ipu, setting, step)
                self.world.env.process(self.io_tiles[step].run([Repeat(count=times, body=[step])]))

    def take(self, step: Step) -> Process:
        if isinstance(step, Work):
            yield from self._work(step)
        elif isinstance(step, HostCopy) and self.io_tiles:
            yield from self._trade_with_io_tiles(step)
        elif isinstance(step, HostCopy | RemoteCopy):
            yield from self.stream(step)
        elif isinstance(step, Sync):
            members = self.team if len(step.ipus) == len(self.team) else [self.team[ipu] for ipu in step.ipus]
            yield from self.world.meet((step, self.team[0]), self, members, lambda: self._sync(step, members))
        elif isinstance(step, Ring):
            members = [team[self.index] for team in self.setting.replicas]
            yield from self.world.meet(step, self, members, lambda: self._ring(step, members))

    def _work(self, work: Work) -> Process:
        self.turn_to("work")
        self.track.spent.update(work.spent)
        self.track.spans.append(Span("work", work, self.world.now, work.spent.total()))
        yield from self.world.sleep(self, work.spent.total())

    def _trade_with_io_tiles(self, step: HostCopy) -> Process:
        tiles = self.io_tiles[step]
        before, after = (tiles.full, tiles.empty) if step.writes else (tiles.empty, tiles.full)
        self.turn_to("host")
        yield before.get(1)
        self.turn_to("exchange")
        yield from self.world.sleep(self, links.io_tile_exchange_cycles(step, self.options.io_tiles, self.device))
        after.put(1)

    def _sync(self, step: Sync, members: Sequence["Ipu"]) -> Process:
        for member in members:
            member.turn_to("sync")
        yield from self.world.sleep(self, self.setting.routes.sync_cycles[step.ipus])
        for member in members:
            member.turn_to("inter_ipu")
        due = [x for x in step.copies if not isinstance(x, Stage) or self.loops[-1].trip in x.trips]
        copies = [copy for copy, _ in walk(due) if isinstance(copy, LinkCopy) and copy.bytes]
        yield self.world.env.all_of([self.world.env.process(self._copy(copy)) for copy in copies])

    def _copy(self, copy: LinkCopy) -> Process:
        routes, ends, who = self.setting.routes, (copy.source, copy.destination), (copy, self.team[0])
        replica = self.ipu // (self.device.num_ipus // self.options.replicas)
        yield from self.world.sleep(who, routes.latency_cycles[ends])
        yield from self.world.occupy(who, routes.copy_routes[replica][ends], routes.holding_cycles(copy, replica), copy)

    def _ring(self, step: Ring, members: Sequence["Ipu"]) -> Process:
        """The steps follow each other with no gap, so the ring keeps its links until the last."""
        ring = self.setting.routes.rings[self.index]
        for member in members:
            member.turn_to("inter_ipu")
        cycles = self.setting.routes.holding_cycles(step)
        yield from self.world.occupy(self, self.setting.ring_claims[self.index], cycles, step, tracks=[ring])
