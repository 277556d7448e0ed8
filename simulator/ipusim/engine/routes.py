"""Which links each replica uses, and which replicas are bound to behave alike."""

from collections import defaultdict
from collections.abc import Hashable
from functools import cached_property

from ipucompiler.costs import links
from ipucompiler.program import HostCopy, LinkCopy, Program, RemoteCopy, Ring, Sync
from ipucompiler.topology import Hop

Group = list[int]
"""Replicas that share links, directly or through each other."""


def link_name(link: Hashable) -> str:
    return f"link {link.source} to {link.destination}" if isinstance(link, Hop) else str(link)


class Routes:
    def __init__(self, program: Program) -> None:
        self.program, self.device = program, program.device
        steps = [(ipu, step) for ipu, memory in enumerate(program.memory) for step in memory.steps]
        self.ring_ipus = sorted({ipu for ipu, step in steps if isinstance(step, Ring) and step.bytes})
        self._replicas = [program.ipus_of(replica) for replica in range(program.options.replicas)]
        copies = dict.fromkeys((x.source, x.destination) for _, x in steps if isinstance(x, LinkCopy))
        route = self.device.topology.route
        self.copy_routes = [{(a, b): route(ipus[a], ipus[b]) for a, b in copies} for ipus in self._replicas]
        # All replicas run one program, which is timed for the one whose IPUs lie farthest apart.
        self.latency_cycles = {
            ends: max(links.route_latency_cycles(routes[ends], self.device) for routes in self.copy_routes)
            for ends in copies
        }
        self.sync_cycles = {
            synced: max(links.sync_cycles([ipus[ipu] for ipu in synced], self.device) for ipus in self._replicas)
            for synced in {step.ipus for _, step in steps if isinstance(step, Sync)}
        }
        outside = ((ipu, step) for ipu, step in steps if isinstance(step, HostCopy | RemoteCopy) and step.bytes)
        self._outside = {(ipu, self.outside_link(step, ipu)): step for ipu, step in outside}

    def outside_link(self, step: HostCopy | RemoteCopy, ipu: int) -> str:
        """A host link carries both ways at once. Streaming memory either reads or writes."""
        number = ipu // links.outside_link(step, self.device).ipus_per_link
        if isinstance(step, RemoteCopy):
            return f"streaming memory {number}"
        return f"host link {number} {'in' if step.writes else 'out'}"

    @cached_property
    def links_of(self) -> list[list[Hashable]]:
        """For each replica, in an order that is the same for all."""
        return [
            [
                *(self.outside_link(step, ipus[ipu]) for (ipu, _), step in self._outside.items()),
                *(hop for route in routes.values() for hop in route),
            ]
            for ipus, routes in zip(self._replicas, self.copy_routes, strict=True)
        ]

    @cached_property
    def rings(self) -> dict[int, links.RingRoute]:
        """Each IPU of a replica has a ring with the same IPU of all the others."""
        return {ipu: links.ring_route([ipus[ipu] for ipus in self._replicas], self.device) for ipu in self.ring_ipus}

    def holding_cycles(self, step: LinkCopy | Ring, replica: int = 0) -> int:
        """How long a copy or a collective keeps its links."""
        if isinstance(step, LinkCopy):
            route = self.copy_routes[replica][step.source, step.destination]
            return links.moving_cycles(step, links.route_bytes_per_second(route, self.device), self.device)
        assert step.op
        ring = self.rings[step.op.ipu]
        return step.count * (ring.step_latency_cycles + links.moving_cycles(step, ring.bytes_per_second, self.device))

    def ring_claims(self, replicas: Group) -> dict[int, list[Hop]]:
        """The links that each ring must hold. Of those that have the same users, one stands for all."""
        users: dict[Hop, set[Hashable]] = defaultdict(set)
        for ipu, ring in self.rings.items():
            for hop in ring.hops:
                users[hop].add(ipu)
        for link in (link for replica in replicas for link in self.links_of[replica] if link in users):
            users[link].add(link)
        return {
            ipu: list({frozenset(users[hop]): hop for hop in ring.hops}.values()) for ipu, ring in self.rings.items()
        }

    def alike_groups(self) -> list[list[Group]]:
        """The groups, gathered by how they are wired. Only one of each kind needs to be simulated."""
        kinds = defaultdict(list)
        for group in self._groups():
            numbers: dict[Hashable, int] = {}
            sharing = [numbers.setdefault(link, len(numbers)) for replica in group for link in self.links_of[replica]]
            routes = (route for replica in group for route in self.copy_routes[replica].values())
            kinds[tuple(sharing), tuple(tuple(hop.link for hop in route) for route in routes)].append(group)
        return list(kinds.values())

    def _groups(self) -> list[Group]:
        group_of = {replica: [replica] for replica in range(len(self.links_of))}
        first_user: dict[Hashable, int] = {}
        for replica, used in enumerate(self.links_of):
            for other in (first_user.setdefault(link, replica) for link in used):
                if group_of[other] is not group_of[replica]:
                    merged = sorted(group_of[other] + group_of[replica])
                    group_of |= dict.fromkeys(merged, merged)
        return [group for replica, group in group_of.items() if replica == group[0]]
