"""The short-time Fourier transform. Exporters give it signals of two dimensions, which the reference refuses."""

from dataclasses import dataclass

import numpy as np

from ipucompiler.builder import Builder
from ipucompiler.graph import Tensor
from ipucompiler.importer.nodes import Node, converter
from ipucompiler.ops.opaque import opaque


@dataclass(frozen=True)
class _Spectra:
    step: int
    bins: int

    def __call__(self, signal: np.ndarray, window: np.ndarray) -> list[np.ndarray]:
        samples = signal.astype(float) @ np.array([1, 1j])[: signal.shape[2]]
        frames = np.lib.stride_tricks.sliding_window_view(samples, len(window), axis=1)[:, :: self.step]
        spectra = np.fft.fft(frames * window.astype(float))[..., : self.bins]
        return [np.stack([spectra.real, spectra.imag], axis=-1)]


@converter("STFT")
def short_time_transform(b: Builder, node: Node) -> list[Tensor]:
    x, window, step = node.inputs[0], node.input(2), np.asarray(node.setting("frame_step", 1)).item()
    x = b.reshape(x, (*x.shape, 1)) if x.rank == 2 else x
    batch, samples, parts = x.shape
    length = np.asarray(node.setting("frame_length", 3, window.size if window else samples)).item()
    if parts not in (1, 2) or step < 1 or not 0 < length <= samples:
        raise ValueError(f"a signal of shape {list(x.shape)} has no frames of {length} samples, {step} apart")
    window = b.reshape(window, (length,)) if window else b.full((length,), 1, x.dtype)
    bins = length // 2 + 1 if node.attr("onesided", 1) else length
    frames = (samples - length) // step + 1
    steps = batch * frames * length * length.bit_length()
    return opaque(b, _Spectra(step, bins), [x, window], [((batch, frames, bins, 2), x.dtype)], steps)
