"""The links between chips, and the routes over them."""

from collections import deque
from collections.abc import Iterator
from functools import lru_cache
from typing import Annotated, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from ipucompiler import limits
from ipucompiler.validation import Settings, not_boolean

IpuNumber = Annotated[int, Field(ge=0, lt=limits.IPUS), BeforeValidator(not_boolean)]
IpuCount = Annotated[int, Field(ge=1, le=limits.IPUS), BeforeValidator(not_boolean)]


class Wires(Settings):
    """A pattern of two-way links. Those with an end past the last IPU are left out."""

    link: Literal["ipu_link", "gateway_link"] = "ipu_link"
    pairs: tuple[tuple[IpuNumber, IpuNumber], ...]
    every: IpuCount | None = None
    """The pattern repeats, shifted by this many IPUs each time."""
    wraps_at: IpuCount | None = None
    """It stays inside blocks of this many IPUs, and closes each into a loop."""

    def ends(self, num_ipus: int) -> Iterator[tuple[int, int]]:
        for shift in range(0, num_ipus, self.every or num_ipus):
            for pair in self.pairs:
                a, b = (ipu + shift for ipu in pair)
                if self.wraps_at:
                    b = a - a % self.wraps_at + b % self.wraps_at
                if a != b and max(a, b) < num_ipus:
                    yield a, b


class Hop(NamedTuple):
    """One direction of one link."""

    source: int
    destination: int
    link: str


class Topology:
    def __init__(self, num_ipus: int, wiring: tuple[Wires, ...]) -> None:
        self.hops_from: list[dict[int, Hop]] = [{} for _ in range(num_ipus)]
        for wires in wiring:
            for a, b in wires.ends(num_ipus):
                self.hops_from[a][b], self.hops_from[b][a] = Hop(a, b, wires.link), Hop(b, a, wires.link)
        self._routes: dict[tuple[int, int], tuple[Hop, ...]] = {}

    def route(self, source: int, destination: int) -> tuple[Hop, ...]:
        """The fewest hops. Among equal routes, the wires that are listed first are taken first."""
        if (source, destination) not in self._routes:
            last_hop, hops, at = self._search(source, destination), [], destination
            while hop := last_hop[at]:
                hops.append(hop)
                at = hop.source
            self._routes[source, destination] = tuple(reversed(hops))
        return self._routes[source, destination]

    def unreachable(self) -> list[int]:
        reached = self._search(0)
        return [ipu for ipu in range(len(self.hops_from)) if ipu not in reached]

    def _search(self, source: int, until: int | None = None) -> dict[int, Hop | None]:
        """Breadth first: the hop by which each IPU is first reached."""
        last_hop: dict[int, Hop | None] = {source: None}
        frontier = deque([source])
        while frontier and until not in last_hop:
            for neighbour, hop in self.hops_from[frontier.popleft()].items():
                if neighbour not in last_hop:
                    last_hop[neighbour] = hop
                    frontier.append(neighbour)
        return last_hop


topology = lru_cache(maxsize=16)(Topology)
