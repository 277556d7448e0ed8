"""The trace, cut down to what a page can draw: one replica, the busiest links, and a bounded number of spans."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ipucompiler.program import Program
from ipusim.engine.timeline import Timing
from ipusim.reports.trace import chrome_trace

_MOST_SPANS = 30_000
_MOST_OTHER_LANES = 4


class Piece(NamedTuple):
    start: int
    cycles: int
    activity: str
    name: str


def timeline(timing: Timing, program: Program, number_of: Callable[[str], int]) -> dict[str, Any]:
    busiest = sorted(timing.links.items(), key=lambda link: -sum(track.spent.total() for track in link[1]))
    shown = replace(
        timing,
        ipus={ipu: timing.ipus[ipu] for ipu in program.ipus_of(0)},
        io_tiles=dict(list(timing.io_tiles.items())[:_MOST_OTHER_LANES]),
        links=dict(busiest[:_MOST_OTHER_LANES] if len(timing.ipus) > 1 else ()),
    )
    labels, lanes = [], defaultdict(list)
    for event in chrome_trace(shown, program.device.clock_hz)["traceEvents"]:
        if event["ph"] == "M":
            labels.append(event["args"]["name"])
        elif event["cat"] != "idle":
            start, name = round(event["ts"] * program.device.clock_hz / 1e6), event["name"].split(": ", 1)[-1]
            lanes[event["tid"]].append(Piece(start, event["args"]["cycles"], event["cat"], name))
    count = sum(map(len, lanes.values()))
    # Merging leaves one span for each of about three activities.
    most = 1 if count <= _MOST_SPANS else -(-3 * count // _MOST_SPANS)
    by_activity = defaultdict(list)
    for lane, pieces in lanes.items():
        for piece in merged(pieces, most):
            by_activity[piece.activity].append((lane, piece.start, piece.cycles, number_of(piece.name)))
    columns = {
        activity: dict(zip(("lane", "start", "cycles", "op"), zip(*rows, strict=True), strict=True))
        for activity, rows in by_activity.items()
    }
    return {"lanes": labels, "byActivity": columns, "merged": most > 1}


def merged(pieces: Sequence[Piece], most: int) -> Iterator[Piece]:
    """Up to `most` pieces that touch become one for each activity, laid end to end. Totals and gaps are kept."""
    at = 0
    while at < len(pieces):
        first, start, totals = pieces[at], pieces[at].start, Counter[str]()
        for piece in pieces[at : at + most]:
            if piece.start != start + totals.total():
                break
            totals[piece.activity] += piece.cycles
            at += 1
        for activity, cycles in totals.items():
            yield Piece(start, cycles, activity, first.name)
            start += cycles
