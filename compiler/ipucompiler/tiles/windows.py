"""The geometry of a sliding window, shared by convolution and pooling."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from ipucompiler.tiles.layout import Integers, Intervals, ceil_div
from ipucompiler.tiles.mapping import share, whole


@dataclass(frozen=True)
class Window:
    """Along one axis: tap t of output o reads position o * stride + t * dilation - pad_before.

    Input i lies at position i * input_dilation, and every other position is padding.
    """

    inputs: int
    outputs: int
    taps: int
    stride: int = 1
    dilation: int = 1
    pad_before: int = 0
    input_dilation: int = 1

    def span(self, outputs: Integers, taps: Integers | int) -> Integers:
        return (outputs - 1) * self.stride + (taps - 1) * self.dilation + 1

    def outputs_per_tap(self, outputs: np.ndarray) -> np.ndarray:
        """At most how many of so many consecutive outputs read a real input through any one tap."""
        return np.minimum(outputs / self.input_dilation, ceil_div(self.inputs, self.stride))

    def reach(self, outputs: Intervals, taps: Intervals) -> Intervals:
        """The inputs that these outputs read through these taps."""
        first = self._position(outputs[0], taps[0])
        last = self._position(outputs[1] - 1, taps[1] - 1)
        lo = np.clip(ceil_div(first, self.input_dilation), 0, self.inputs)
        return lo, np.clip(last // self.input_dilation + 1, lo, self.inputs)

    def private_reach(self, part: np.ndarray, parts: int) -> Intervals:
        """What a share of the outputs reads, less the halos that its neighbours read too."""
        lo, hi = self.reach(share(whole(self.outputs), np.arange(parts), parts), whole(self.taps))
        start = np.maximum(lo, np.append(0, hi[:-1]))
        return start[part], np.maximum(np.minimum(hi, np.append(lo[1:], self.inputs)), start)[part]

    def local(self, inputs: slice, outputs: slice, taps: slice) -> "Window":
        """The window as one tile sees it."""
        pad_before = inputs.start * self.input_dilation - self._position(outputs.start, taps.start)
        lengths = (part.stop - part.start for part in (inputs, outputs, taps))
        return replace(self, **dict(zip(("inputs", "outputs", "taps"), lengths, strict=True)), pad_before=pad_before)

    def transposed(self) -> "Window":
        """The window that takes outputs back to inputs, once the taps are reversed."""
        pad_before = (self.taps - 1) * self.dilation - self.pad_before
        return Window(self.outputs, self.inputs, self.taps, self.input_dilation, self.dilation, pad_before, self.stride)

    def phases(self) -> Iterator[tuple[slice, slice, "Window"]]:
        """With dilated inputs, every so many outputs meet real inputs through the same few taps.

        Gives each such set of outputs, its taps, and the window that joins them with no input dilation.
        """
        period = self.input_dilation
        tap_step = period // math.gcd(self.dilation, period)
        for output, tap in product(range(min(period, self.outputs)), range(min(tap_step, self.taps))):
            first, misses = divmod(self._position(output, tap), period)
            if not misses:
                outputs, taps = ceil_div(self.outputs - output, period), ceil_div(self.taps - tap, tap_step)
                dense = Window(self.inputs, outputs, taps, self.stride, self.dilation * tap_step // period, -first)
                yield slice(output, None, period), slice(tap, None, tap_step), dense

    def _position(self, output: Integers, tap: Integers) -> Integers:
        return output * self.stride + tap * self.dilation - self.pad_before


def patches(x: np.ndarray, windows: Sequence[Window], fill: float = 0) -> np.ndarray:
    """A view of x[batch, channel, ...] as [batch, channel, *taps, *outputs]."""
    spans = tuple(int(window.span(window.outputs, window.taps)) for window in windows)
    pairs = list(zip(windows, spans, strict=True))
    if any(window.pad_before or window.input_dilation > 1 or span > window.inputs for window, span in pairs):
        source, target = [slice(None)] * 2, [slice(None)] * 2
        for window, span in pairs:
            step = window.input_dilation
            first = max(0, ceil_div(-window.pad_before, step))
            count = max(0, min(window.inputs, ceil_div(span - window.pad_before, step)) - first)
            start = window.pad_before + first * step
            source.append(slice(first, first + count))
            target.append(slice(start, start + count * step, step))
        padded = np.full((*x.shape[:2], *spans), fill, x.dtype)
        padded[tuple(target)] = x[tuple(source)]
        x = padded
    steps = list(zip(windows, x.strides[2:], strict=True))
    return np.lib.stride_tricks.as_strided(
        x,
        (*x.shape[:2], *(window.taps for window in windows), *(window.outputs for window in windows)),
        (*x.strides[:2], *(w.dilation * step for w, step in steps), *(w.stride * step for w, step in steps)),
        writeable=False,
    )
