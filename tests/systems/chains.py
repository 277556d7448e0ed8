"""Models for the tests of many IPUs."""

import itertools
import warnings

import numpy as np
from onnx import helper

import ipusim
from oracles import Net


def system(num_ipus, tiles=4, **figures):
    return ipusim.Device.load("mk2", num_ipus=num_ipus, tiles_per_ipu=tiles, **figures)


def chain(widths, rows=8, seed=0):
    """Matmuls named layer0, layer1... Their weights are filled in lazily, so large ones are cheap."""
    net = Net(seed)
    x = net.input(rows, widths[0])
    for index, shape in enumerate(itertools.pairwise(widths)):
        x = net.op("MatMul", x, net.op("ConstantOfShape", list(shape)), name=f"layer{index}")
    return net.model()


def residual_net(seed=0, layers=4, width=12):
    """Has skip connections of every length, and a weight that the first and last layers share."""
    net = Net(seed)
    seen, shared = [net.input(5, width)], net.weight(width, width, scale=0.3)
    for index in range(layers):
        weight = shared if index in (0, layers - 1) else net.weight(width, width, scale=0.3)
        x = net.op("MatMul", seen[-1], net.op("Transpose", weight), name=f"layer{index}")
        x = net.op("Tanh", net.op("Add", x, net.weight(width)))
        seen.append(net.op("Add", x, seen[net.rng.integers(len(seen))]))
    return net


def annotated(model, **values):
    """Each keyword gives an attribute's value for the nodes in turn. None leaves a node without it."""
    for key, numbers in values.items():
        for node, number in zip(model.graph.node, numbers, strict=True):
            if number is not None:
                node.attribute.append(helper.make_attribute(f"__{key}", number))
    return model


def batches(net, count):
    """Float inputs differ for each micro-batch."""
    rng = np.random.default_rng(count)
    return {
        name: np.stack(
            [x * rng.uniform(0.5, 1, x.shape).astype(x.dtype) if x.dtype.kind == "f" else x for _ in range(count)]
        )
        for name, x in net.feeds.items()
    }


def run(executable, inputs, **how):
    with warnings.catch_warnings(action="ignore", category=ipusim.DoesNotFitWarning):
        return executable.run(inputs, **how)
