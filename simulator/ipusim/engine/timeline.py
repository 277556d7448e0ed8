"""What the engine found: how each IPU and link spent its time."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ipucompiler.program import Step
from ipucompiler.target import Device

ACTIVITIES = ("compute", "exchange", "sync", "inter_ipu", "host", "idle")


class Span(NamedTuple):
    """One stretch of a timeline. A fast-forwarded stretch has the activity "repeat"."""

    activity: str
    step: Step | None
    start: int
    cycles: int


class Skip(NamedTuple):
    at: int
    """On SimPy's clock, which does not count what is skipped."""
    cycles: int


@dataclass
class Track:
    """The record of one IPU, group of I/O tiles or link."""

    spent: Counter[str] = field(default_factory=Counter)
    spans: list[Span] = field(default_factory=list, repr=False)
    """On SimPy's clock."""
    skips: Sequence[Skip] = ()


def with_skips(spans: Sequence[Span], skips: Sequence[Skip]) -> Iterator[Span]:
    """The spans on the real clock. One that was under way at a skip goes on after it."""
    for span in spans:
        start, end, skipped = span.start, span.start + span.cycles, 0
        for skip in (skip for skip in skips if skip.at < end):
            if skip.at > start:
                yield span._replace(start=start + skipped, cycles=skip.at - start)
            start, skipped = max(start, skip.at), skipped + skip.cycles
        yield span._replace(start=start + skipped, cycles=end - start)
    skipped = 0
    for skip in skips:
        yield Span("repeat", None, skip.at + skipped, skip.cycles)
        skipped += skip.cycles


@dataclass
class Timing:
    device: Device = field(repr=False)
    total_cycles: int = 0
    ipus: dict[int, Track] = field(default_factory=dict)
    """Those in use. Replicas that behave alike share their tracks."""
    io_tiles: dict[str, Track] = field(default_factory=dict)
    links: dict[str, list[Track]] = field(default_factory=dict)
    """One direction of each link in use: a track for the copies that cross it, and one for each ring."""
    extrapolated: bool = False
    """Some loop never repeated itself exactly, and was finished at its mean pace."""
