"""The host's convolution, whichever way it unrolls, against a sum over single elements."""

import itertools

import numpy as np
import pytest

from ipucompiler.ops import unrolling
from ipucompiler.tiles.windows import Window


def brute_force(x, w, windows, groups):
    result = np.zeros((len(x), len(w), *(window.outputs for window in windows)))
    x = np.repeat(x.reshape(len(x), groups, w.shape[1], *x.shape[2:]), len(w) // groups, axis=1)
    for outputs, taps in itertools.product(np.ndindex(result.shape[2:]), np.ndindex(w.shape[2:])):
        places = [
            divmod(output * v.stride + tap * v.dilation - v.pad_before, v.input_dilation)
            for v, output, tap in zip(windows, outputs, taps, strict=True)
        ]
        if all(not between and 0 <= at < v.inputs for v, (at, between) in zip(windows, places, strict=True)):
            result[..., *outputs] += (x[..., *(at for at, _ in places)] * w[..., *taps]).sum(axis=-1)
    return result


@pytest.mark.parametrize("seed", range(4))
def test_convolve_matches_brute_force(seed, monkeypatch):
    monkeypatch.setattr(unrolling, "_CACHED_ELEMENTS", 40 * 4**seed)
    rng = np.random.default_rng(seed)

    def draw(*choices):
        return int(rng.choice(choices))

    for _ in range(80):
        windows = [
            Window(*rng.integers(1, (9, 7, 5)).tolist(), draw(1, 1, 1, 2, 3), draw(1, 1, 2), draw(-1, 0, 0, 2), spread)
            for spread in rng.choice([1, 1, 1, 1, 2, 3, 4], draw(1, 2, 2, 3)).tolist()
        ]
        groups, channels = draw(1, 2, 5), draw(1, 3)
        x = rng.standard_normal((draw(1, 3), groups * channels, *(v.inputs for v in windows)))
        x = [x, np.asfortranarray(x), np.flip(x, -1)][draw(0, 0, 1, 2)]
        w = rng.standard_normal((groups * draw(1, 2, 9), channels, *(v.taps for v in windows)))
        got = unrolling.convolve(x, w, windows, groups, np.matmul, is_checked=False)
        np.testing.assert_allclose(got, brute_force(x, w, windows, groups), atol=1e-12)
