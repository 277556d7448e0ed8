"""PopTorch's latency counters, in simulated time."""

import abc
import math
from collections.abc import Mapping
from typing import Any

from popart.compiled_model import CompiledModel

Latency = tuple[float, float, float]
"""The least, greatest and mean seconds over a call's iterations. They are equal, as a simulator has no jitter."""


class Timing(abc.ABC):
    @property
    @abc.abstractmethod
    def _compiled(self) -> CompiledModel: ...

    @property
    def _iterations(self) -> int:
        """Replicas run side by side, so these are the micro-batches of one."""
        return self._compiled.batches // self._compiled.replicas

    def _iteration_seconds(self) -> tuple[float, float, float]:
        """Input, compute and output. The time on the host link is shared between its directions by bytes."""
        compiled = self._compiled
        cycles = compiled.profile.to_dict()["cycles"]
        seconds = compiled.profile.seconds / self._iterations
        host = seconds * cycles["host"] / max(cycles["total"], 1)
        sent, received = _bytes(compiled.executable.inputs), _bytes(compiled.executable.outputs)
        inbound = host * sent / max(sent + received, 1)
        return inbound, seconds - host, host - inbound

    def getHostIpuLatency(self) -> Latency:
        return _steady(self._iteration_seconds()[0])

    def getComputeLatency(self) -> Latency:
        return _steady(self._iteration_seconds()[1])

    def getIpuHostLatency(self) -> Latency:
        return _steady(self._iteration_seconds()[2])

    def getLatency(self) -> Latency:
        return _steady(sum(self._iteration_seconds()))

    def getPerfCounters(self) -> dict[str, list[list[float]]]:
        """For each input or output, the seconds from the start of a call at which its transfers begin and end."""
        inbound, compute, outbound = self._iteration_seconds()
        period, executable = inbound + compute + outbound, self._compiled.executable
        events = {
            "input": (executable.inputs, 0.0),
            "input_complete": (executable.inputs, inbound),
            "output": (executable.outputs, inbound + compute),
            "output_complete": (executable.outputs, period),
        }
        return {
            name: [[iteration * period + offset for iteration in range(self._iterations)] for _ in streams]
            for name, (streams, offset) in events.items()
        }


def _steady(seconds: float) -> Latency:
    return seconds, seconds, seconds


def _bytes(streams: Mapping[str, Any]) -> int:
    return sum(math.prod(stream.shape) * stream.dtype.itemsize for stream in streams.values())
