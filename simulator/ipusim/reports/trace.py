"""The timeline in Chrome's trace event format, with a track for each IPU and each link."""

from collections.abc import Iterator, Sequence
from typing import Any

from ipucompiler.program import HostCopy, Phase, Repeat, Step, phases
from ipucompiler.target import Device
from ipusim.engine.timeline import Span, Timing, Track, with_skips
from ipusim.engine.work import Work
from ipusim.profiler import row_name

_TRIPS_SHOWN = 2
_DETAILED_SPANS = 200_000
"""Once the trace has this many spans, a run of compute and exchange phases becomes one span."""


def chrome_trace(timing: Timing, clock_hz: float) -> dict[str, Any]:
    microseconds, device = 1e6 / clock_hz, timing.device
    tracks = {f"IPU {ipu}": [track] for ipu, track in timing.ipus.items()}
    tracks |= {name: [track] for name, track in timing.io_tiles.items()} | timing.links
    events: list[dict[str, Any]] = []
    for number, (name, parts) in enumerate(tracks.items()):
        events.append({"ph": "M", "name": "thread_name", "pid": 0, "tid": number, "args": {"name": name}})
        spans = [span for track in parts for span in _spans(track, device, _DETAILED_SPANS - len(events))]
        events += [
            {
                "ph": "X",
                "name": _name(span),
                "cat": span.activity,
                "pid": 0,
                "tid": number,
                "ts": span.start * microseconds,
                "dur": span.cycles * microseconds,
                "args": {"cycles": span.cycles, "codelet": getattr(span.step, "codelet", None)},
            }
            for span in sorted(with_skips(spans, parts[0].skips), key=lambda span: span.start)
            if span.cycles
        ]
    return {"traceEvents": events, "displayTimeUnit": "ns"}


def _name(span: Span) -> str:
    if span.activity == "repeat":
        return "further trips"
    if span.step and (span.step.op or isinstance(span.step, HostCopy)):
        return f"{span.activity}: {row_name(span.step.op)}"
    return span.activity


def _spans(track: Track, device: Device, room: int) -> list[Span]:
    spans: list[Span] = []
    for span in track.spans:
        detailed = isinstance(span.step, Work) and len(spans) < room
        spans += _phases(span.step.steps, span.start, device) if isinstance(span.step, Work) and detailed else [span]
    return spans


def _phases(steps: Sequence[Step], start: int, device: Device) -> Iterator[Span]:
    for step in steps:
        spans: list[Span] = []
        if isinstance(step, Phase):
            for activity, cycles in phases(step, device):
                spans.append(Span(activity, step, start + sum(span.cycles for span in spans), cycles))
        elif isinstance(step, Repeat):
            spans += _phases([*step.body] * min(step.count, _TRIPS_SHOWN), start, device)
            shown = sum(span.cycles for span in spans)
            spans.append(Span("repeat", step, start + shown, shown // _TRIPS_SHOWN * max(step.count - _TRIPS_SHOWN, 0)))
        elif step.bodies:
            spans += _phases(step.bodies[0], start, device)
        start += sum(span.cycles for span in spans)
        yield from spans
