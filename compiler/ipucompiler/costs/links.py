"""How long it takes to cross the links: to other IPUs, to the host and to streaming memory."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ipucompiler.options import Options
from ipucompiler.program import HostCopy, Phase, RemoteCopy, Step, Transfer, phases
from ipucompiler.target import ChipLink, Device, HostLink
from ipucompiler.topology import Hop

Route = Sequence[Hop]


def cycles_of(seconds: float, device: Device) -> int:
    return math.ceil(seconds * device.clock_hz)


def moving_cycles(step: Transfer, bytes_per_second: float, device: Device) -> int:
    """Data leaves and enters a tile by the exchange, so a tensor on few tiles cannot fill a link."""
    on_tiles = math.ceil(step.busiest_tile_bytes / device.exchange.bytes_per_cycle)
    return max(cycles_of(step.bytes / bytes_per_second, device), on_tiles, 1)


def outside_link(step: HostCopy | RemoteCopy, device: Device) -> HostLink:
    return device.host if isinstance(step, HostCopy) else device.streaming_memory


def io_tile_exchange_cycles(step: HostCopy, io_tiles: int, device: Device) -> int:
    """Passing a stream between the I/O tiles and the others."""
    fabric, busiest_bytes = device.exchange, max(step.busiest_tile_bytes, step.bytes / io_tiles)
    return fabric.sync_cycles + fabric.latency_cycles + math.ceil(busiest_bytes / fabric.bytes_per_cycle)


def is_prefetched(step: Step, options: Options) -> bool:
    """From the second micro-batch on, such an input is ready to flow when it is asked for."""
    return options.prefetch and options.micro_batches > 1 and isinstance(step, HostCopy) and bool(step.writes)


def lone_cycles(step: Step, device: Device, options: Options) -> int:
    """What a step takes in the steady state, if it waits for no other IPU and no link."""
    if isinstance(step, HostCopy) and step.bytes and options.io_tiles:
        return io_tile_exchange_cycles(step, options.io_tiles, device)
    if isinstance(step, HostCopy | RemoteCopy) and step.bytes:
        link = outside_link(step, device)
        latency = 0 if is_prefetched(step, options) else cycles_of(link.latency_seconds, device)
        return latency + moving_cycles(step, link.bytes_per_second, device)
    return sum(cycles for _, cycles in phases(step, device)) if isinstance(step, Phase) else 0


def _link(hop: Hop, device: Device) -> ChipLink:
    return getattr(device, hop.link)


def route_latency_cycles(route: Route, device: Device) -> int:
    """Packets are passed on as they arrive, so further hops add latency but do not slow the flow."""
    first, *further = (_link(hop, device) for hop in route)
    return cycles_of(first.latency_seconds + sum(link.hop_seconds for link in further), device)


def route_bytes_per_second(route: Route, device: Device) -> float:
    """A link that is crossed several times at once is shared between the crossings."""
    return min(_link(hop, device).bytes_per_second / crossings for hop, crossings in Counter(route).items())


def sync_cycles(ipus: Sequence[int], device: Device) -> int:
    """After the tiles of each chip have met, a signal goes from the first IPU to the farthest, and back."""
    routes = (device.topology.route(ipus[0], ipu) for ipu in ipus)
    seconds = max(sum(_link(hop, device).sync_seconds for hop in route) for route in routes)
    return max(device.exchange.sync_cycles + cycles_of(2 * seconds, device), 1)


@dataclass(frozen=True)
class RingRoute:
    hops: tuple[Hop, ...]
    bytes_per_second: float
    step_latency_cycles: int
    """All members take each step together, so the longest leg sets it."""


def ring_route(ipus: Sequence[int], device: Device) -> RingRoute:
    """The better of two rings: in order, which suits a loop; or out by the even and back by the odd, for a ladder."""

    def through(order: Sequence[int]) -> RingRoute:
        legs = list(zip(order, [*order[1:], order[0]], strict=True))
        routes = [device.topology.route(*leg) for leg in legs]
        hops = tuple(hop for route in routes for hop in route)
        latency = max(
            sync_cycles(leg, device) + route_latency_cycles(route, device)
            for leg, route in zip(legs, routes, strict=True)
        )
        return RingRoute(hops, route_bytes_per_second(hops, device), latency)

    rings = through(ipus), through([*ipus[::2], *reversed(ipus[1::2])])
    return min(rings, key=lambda ring: (-ring.bytes_per_second, ring.step_latency_cycles))
