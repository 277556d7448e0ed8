"""The timeline in Chrome's trace event format."""

from typing import Any

from ipusim.engine.simulation import Timing
from ipusim.profiler import row_name


def chrome_trace(timing: Timing, clock_hz: float) -> dict[str, Any]:
    microseconds = 1e6 / clock_hz
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "thread_name", "pid": 0, "tid": ipu, "args": {"name": f"IPU {ipu}"}}
        for ipu in range(len(timing.by_activity))
    ]
    for span in timing.spans:
        name = "further trips" if span.activity == "repeat" else f"{span.activity}: {row_name(span.step.op)}"
        events.append(
            {
                "ph": "X",
                "name": name,
                "cat": span.activity,
                "pid": 0,
                "tid": span.ipu,
                "ts": span.start * microseconds,
                "dur": span.cycles * microseconds,
                "args": {"cycles": span.cycles, "codelet": getattr(span.step, "codelet", None)},
            }
        )
    return {"traceEvents": events, "displayTimeUnit": "ns"}
