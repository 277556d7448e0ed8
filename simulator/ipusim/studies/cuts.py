"""Moves the cuts between IPUs, judging each split by simulating it with its proportions tuned."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from ipucompiler.errors import Error
from ipucompiler.sharding.placement import flowing_nodes
from ipusim.studies.proportions import Cuts, ProportionSearch, Trial

_STEPS = 60_000
_STRIDES = (1, 2, 4, 8, 16, 32)


def move_cuts(search: ProportionSearch) -> Trial:
    """The automatic split rests on estimates, under one proportion. This climbs from it, one cut at a time."""
    nodes = [node.name for node in flowing_nodes(search.start.graph)]
    limit, start = search.steps + _STEPS, None
    while search.best is not start and search.best.cuts:
        start = search.best
        for cuts in _other_splits(search, start, nodes):
            if search.steps >= limit or search.best is not start:
                break
            # Some nodes cannot begin a stage.
            with suppress(Error):
                trial = search.attempt(start.proportions, cuts)
                if not trial.fits and (trial.cycles < start.cycles or not start.fits):
                    search.move_all(trial)
    return search.best


def _other_splits(search: ProportionSearch, trial: Trial, nodes: Sequence[str]) -> Iterator[Cuts]:
    """The automatic split for these proportions; those of other trials; then nudges, the critical IPU's first."""
    assert trial.cuts
    yield None
    yield from dict.fromkeys(other.cuts for other in search.trials.values() if other.cuts != trial.cuts)
    edges = [0, *map(nodes.index, trial.cuts), len(nodes)]
    shrinking = [(trial.critical_ipu, 1), (trial.critical_ipu + 1, -1)]
    others = [(edge, way) for edge in range(len(edges)) for way in (1, -1) if (edge, way) not in shrinking]
    for moves in shrinking, others:
        for stride in _STRIDES:
            for edge, way in moves:
                if 0 < edge < len(edges) - 1 and edges[edge - 1] < (to := edges[edge] + way * stride) < edges[edge + 1]:
                    yield *trial.cuts[: edge - 1], nodes[to], *trial.cuts[edge:]
