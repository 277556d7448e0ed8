"""The automatic split: of the cuts with which every IPU fits, those that give the shortest trip of a pipeline."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from ipucompiler.costs.links import route_latency_cycles
from ipucompiler.graph import Graph, Origin, Phase
from ipucompiler.options import Options
from ipucompiler.sharding.placement import Split, flowing_nodes, spread
from ipucompiler.sharding.survey import Spans, Survey
from ipucompiler.sharding.trial import try_split
from ipucompiler.target import Device

_MOST_BLOCKS = 128
"""A longer model is first gathered into about this many blocks, which end where it is narrowest."""
_MOST_ROUNDS = 24
_SEARCH_ENTRIES = 2 * 10**8
"""One search reads at most about this many entries of the cost arrays."""
_TRIAL_OPS = 6000
"""Splits that may or may not fit are compiled to find out, until this many ops have been."""
_SURE_SHARE = 0.97
"""An estimate that is this far from a tile's capacity, on either side, needs no trial."""

Edges = list[int]
"""The block at which each IPU begins, and then the number of blocks."""


def automatic_split(graph: Graph, device: Device, options: Options, available: int) -> Split:
    nodes = list(flowing_nodes(graph))
    node_of = spread(graph, {node: at for at, node in enumerate(nodes)})
    allowed = _allowed_cuts(graph, nodes, node_of, options.pipeline)
    parts = min(available, int(allowed.sum()) + 1)
    if parts == 1:
        return Split({}, [0])
    settings = [_as_if_first(options, ipu) for ipu in range(parts)]
    surveys = {
        key: Survey(try_split(graph, Split({}, [0]), device, each), node_of, len(nodes))
        for key, each in dict(settings).items()
    }
    first = surveys[settings[0][0]]
    starts = _block_starts(first, allowed, max(_MOST_BLOCKS, 2 * parts))
    spans = {key: survey.spans(starts) for key, survey in surveys.items()}
    choice = Choice([spans[key] for key, _ in settings[: len(starts)]], first, starts, graph, options)

    def split_at(edges: Edges) -> Split:
        return Split.at(nodes, [starts[edge] for edge in edges[1:-1]])

    def peak_bytes(edges: Edges) -> list[int]:
        return [int(ipu.peak_bytes.max()) for ipu in try_split(graph, split_at(edges), device, options).memory]

    return split_at(choice.best(peak_bytes, trials=max(2, _TRIAL_OPS // (len(graph.ops) + 100))))


class Choice:
    """Each list has an array for each IPU, which is indexed by its first block and its end block."""

    def __init__(
        self, spans: Sequence[Spans], survey: Survey, starts: Sequence[int], graph: Graph, options: Options
    ) -> None:
        device, edges = survey.device, [*starts, -1]
        self.capacity = device.tile_bytes
        self.cycles = [ipu.cycles for ipu in spans]
        routes = [device.topology.route(ipu, ipu + 1) for ipu in range(len(spans) - 1)]
        self.copy_cycles = [route_latency_cycles(route, device) + survey.crossing_cycles[edges] for route in routes]
        """By the end block alone."""
        self.copy_cycles.append(np.zeros(len(edges)))
        arriving = survey.crossing_tile_bytes[edges]
        self.least, self.most = [], []
        for ipu, span in enumerate(spans):
            in_flight = 2 * (len(spans) - 1 - ipu) if options.pipeline and graph.training else 0
            stashes = np.nan_to_num(span.saved_bytes, posinf=0)
            received = arriving[:, None] + arriving[None, :] * bool(graph.training)
            self.least.append((span.least_bytes + stashes * in_flight).astype(np.float32))
            self.most.append((span.most_bytes + stashes * (in_flight + bool(in_flight)) + received).astype(np.float32))

    def best(self, peak_bytes: Callable[[Edges], list[int]], trials: int) -> Edges:
        """If no split fits, the one that comes nearest."""
        may_fit = [least * _SURE_SHARE <= self.capacity for least in self.least]
        must_fit = [most <= self.capacity * _SURE_SHARE for most in self.most]
        for _ in range(trials):
            if not (edges := self._fastest(may_fit)):
                break
            if all(must_fit[ipu][span] for ipu, span in enumerate(pairwise(edges))):
                return edges
            peaks = peak_bytes(edges)
            if max(peaks) <= self.capacity:
                return edges
            for ipu, ((first, end), peak) in enumerate(zip(pairwise(edges), peaks, strict=False)):
                may_fit[ipu][first, end] &= peak <= self.capacity
        safe = [may & must for may, must in zip(may_fit, must_fit, strict=True)]
        return self._fastest(safe) or _cheapest_path(self.most, np.maximum)[1]

    def _fastest(self, fits: Sequence[np.ndarray]) -> Edges | None:
        """A trip takes the slowest stage and then the longest copy. Each round rules out the last one's longest."""
        best_trip, copy_limit, best = np.inf, np.inf, None
        for _ in range(min(_MOST_ROUNDS, 1 + _SEARCH_ENTRIES // sum(each.size for each in self.cycles))):
            cycles = [
                np.where(fit & (copies < copy_limit), each, np.inf)
                for fit, copies, each in zip(fits, self.copy_cycles, self.cycles, strict=True)
            ]
            slowest, edges = _cheapest_path(cycles, np.maximum)
            if slowest >= best_trip:
                break
            copy_limit = max(copies[end] for copies, end in zip(self.copy_cycles, edges[1:], strict=True))
            if slowest + copy_limit < best_trip:
                best_trip = slowest + copy_limit
                best = [
                    np.where((each <= slowest) & (copies <= copy_limit), each, np.inf)
                    for copies, each in zip(self.copy_cycles, cycles, strict=True)
                ]
        # Of the splits that are equally fast, the most even one.
        return _cheapest_path([each**2 for each in best], np.add)[1] if best else None


def _cheapest_path(costs: Sequence[np.ndarray], combine: np.ufunc) -> tuple[float, Edges]:
    """Dynamic programming: `best[j]` is the least that the IPUs so far can cost if they cover the first j blocks."""
    best, came_from = np.full(len(costs[0]), np.inf), []
    best[0] = 0
    for cost in costs:
        totals = combine(best[:, None], cost)
        came_from.append(totals.argmin(axis=0))
        best = totals.min(axis=0)
    edges = [len(best) - 1]
    for previous in reversed(came_from):
        edges.append(int(previous[edges[-1]]))
    return float(best[-1]), edges[::-1]


def _as_if_first(options: Options, ipu: int) -> tuple[str, Options]:
    """Options under which IPU 0 has this IPU's settings, and a key that IPUs with equal settings share."""
    scoped = {
        name: {scope: value for scope, value in given.items() if scope != "IPU0"}
        | ({"IPU0": given[f"IPU{ipu}"]} if f"IPU{ipu}" in given else {})
        for name, given in (("memory_proportion", options.memory_proportion), ("partials", options.partials))
    }
    return str([settings.get("IPU0") for settings in scoped.values()]), options.model_copy(update=scoped)


def _allowed_cuts(graph: Graph, nodes: Sequence[Origin], node_of: dict[Origin, int], pipelined: bool) -> np.ndarray:
    """Whether an IPU may begin at each node. A cut is pinned by its name, which must therefore be its own."""
    names = Counter(node.name for node in nodes)
    allowed = np.array([at > 0 and names[node.name] == 1 for at, node in enumerate(nodes)], bool)
    if pipelined:
        # A variable's next value cannot flow back to an earlier stage.
        first_reader = {x: node_of[op.origin] for op in reversed(graph.ops) for x in op.inputs}
        for op in graph.ops:
            if op.type == "Assign" and op.phase is Phase.FORWARD:
                allowed[first_reader[op.inputs[0]] + 1 : node_of[op.origin] + 1] = False
    return allowed


def _block_starts(survey: Survey, allowed: np.ndarray, most: int) -> list[int]:
    """In each of `most` stretches, equal in their share of time, weights and nodes, the narrowest place to cut."""
    candidates = np.flatnonzero(allowed)
    if len(candidates) < most:
        return [0, *candidates.tolist()]
    shares = sum(load / max(load.sum(), 1) for load in (survey.node_cycles, survey.node_weight_bytes, allowed))
    before = (np.cumsum(shares) - shares)[candidates] / np.sum(shares)
    stretch = (before * most).astype(int)
    order = np.lexsort((survey.crossing_cycles[candidates], stretch))
    return [0, *candidates[order[np.diff(stretch[order], prepend=-1) > 0]].tolist()]
