"""Gradients of the composed ops, against central differences in double precision."""

import numpy as np
import pytest

import ipusim
from oracles import Net

F, STEP = np.float32, 1e-6
PLACES = np.array([[2, 0, 2], [2, 3, 2]])


def with_zeros(net, *shape):
    return net.feed(net.random(*shape) * (net.rng.random(shape) < 0.7))


CASES = {
    "Einsum": lambda n: n.op("Einsum", n.input(2, 3, 3), n.input(3, 4), equation="aii,ik->ka"),
    "Resize": lambda n: n.op("Resize", n.input(1, 2, 5, 40), "", F([1, 1, 1.5, 0.6]), mode="cubic", antialias=1),
    "GridSample": lambda n: n.op("GridSample", n.input(2, 2, 4, 5), n.input(2, 3, 3, 2), padding_mode="reflection"),
    "DeformConv": lambda n: n.op("DeformConv", n.input(1, 2, 4, 4), n.input(3, 2, 2, 2), n.input(1, 8, 3, 3)),
    "Col2Im": lambda n: n.op("Col2Im", n.input(1, 8, 20), [3, 4], [2, 2], pads=[1] * 4),
    "CumProd": lambda n: n.op("CumProd", with_zeros(n, 6, 7), 1),
    "ScatterND": lambda n: n.op("ScatterND", n.input(4, 3), [[3], [0]], n.input(2, 3)),
    "Scatter mul": lambda n: n.op("ScatterElements", n.input(4, 3), PLACES, with_zeros(n, 2, 3), reduction="mul"),
    "Scatter max": lambda n: n.op("ScatterElements", n.input(4, 3), PLACES, n.input(2, 3), reduction="max"),
    "Scatter mean": lambda n: n.op("ScatterElements", n.input(4, 3), PLACES, n.input(2, 3), reduction="mean"),
    "LpPool": lambda n: n.op("LpPool", n.input(1, 2, 7), kernel_shape=[3], p=3),
    "Compress": lambda n: n.op("Compress", n.input(4, 3), n.feed([True, False, True, True]), axis=0),
    "Rotary": lambda n: n.op(
        "RotaryEmbedding", n.input(2, 2, 3, 4), n.input(4, 2), n.input(4, 2), PLACES, interleaved=1
    ),
    "Attention": lambda n: n.op(
        "Attention", n.input(2, 4, 3, 4), n.input(2, 2, 5, 4), n.input(2, 2, 5, 3), np.tri(3, 5, -1, bool), softcap=2.0
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_gradient_along_a_random_direction(name):
    net = Net(opset=29, dtype=np.float64)
    loss = net.op("ReduceSum", net.op("Sin", CASES[name](net)), keepdims=0)
    floats = [x for x, value in net.feeds.items() if value.dtype.kind == "f"]
    outputs = [f"Gradient___{x}" for x in floats]
    gradients = ipusim.compile(net.model(), "tiny", train={"loss": loss, "weights": []}, outputs=outputs).run(net.feeds)
    forward = ipusim.compile(net.model(), "tiny")
    for x, gradient in zip(floats, gradients.values(), strict=True):
        direction = net.random(*gradient.shape)
        ahead, behind = (forward.run(net.feeds | {x: net.feeds[x] + step * direction})[loss] for step in (STEP, -STEP))
        assert (gradient * direction).sum() == pytest.approx((ahead - behind) / (2 * STEP), rel=1e-5)
