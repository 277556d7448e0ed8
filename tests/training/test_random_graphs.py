"""Training steps of awkward graphs: the tiles agree with the fast path, and the gradient with the forward pass."""

import numpy as np
import pytest

import ipusim
from oracles import assert_match, device, onnxruntime_outputs
from random_graphs import RandomGraph


@pytest.mark.filterwarnings("ignore::ipusim.DoesNotFitWarning")
@pytest.mark.parametrize("seed", range(24))
def test_random_graphs(seed):
    net = RandomGraph(seed)
    model, train = net.model(), {"momentum": 0.5, "learning_rate": 1e-4}
    results = []
    for on_tiles in False, True:
        step = ipusim.compile(model, device(14), train=train, outputs=["Gradient___x0"], recompute=on_tiles)
        results.append(step.run(net.feeds, tile_exact=on_tiles) | dict(step.variables))
    # One tolerance for all: some true gradients are zero, and there only rounding noise is left.
    assert_match(*({"all": np.concatenate([x.ravel() for x in each.values()])} for each in results), 1e-3)

    def loss(x):
        outputs = onnxruntime_outputs(model, net.feeds | {"x0": x.astype(np.float32)})
        return sum(np.square(y, dtype=float).sum() for y in outputs.values()) / 2

    x, gradient = net.feeds["x0"], results[0]["Gradient___x0"].astype(float)
    nudge = 1e-3 * gradient / max(np.abs(gradient).max(), 1e-9)
    change = (loss(x + nudge) - loss(x - nudge)) / 2
    assert change == pytest.approx(np.sum(gradient * nudge), rel=0.05, abs=1e-6 * loss(x))
