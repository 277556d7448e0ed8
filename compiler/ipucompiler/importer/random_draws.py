"""Converters for random ops. Each draw differs between micro-batches and replicas, and repeats with the seed."""

import numpy as np

from ipucompiler.builder import Builder
from ipucompiler.formats import FLOAT
from ipucompiler.graph import Tensor
from ipucompiler.importer.elementwise import random
from ipucompiler.importer.model_files import dtype_of
from ipucompiler.importer.nodes import Node, converter
from ipucompiler.importer.reductions import arg_extreme


def _dtype(b: Builder, node: Node, default: np.dtype) -> np.dtype:
    return dtype_of(node.attrs["dtype"], f"the result of {b.origin}") if "dtype" in node.attrs else default


@converter("RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike")
def draw(b: Builder, node: Node) -> Tensor:
    like = node.input(0)
    shape, dtype = like.shape if like else tuple(node.attr("shape", ())), _dtype(b, node, like.dtype if like else FLOAT)
    if "Normal" in node.type:
        distribution, offset, spread = "normal", node.attr("mean", 0), node.attr("scale", 1)
    else:
        distribution, offset, spread = "uniform", node.attr("low", 0), node.attr("high", 1) - node.attr("low", 0)
    scaled = b.scale(random(b, distribution, shape, dtype, node.attr("seed")), spread)
    return b.add(scaled, offset) if offset else scaled


@converter("Bernoulli")
def bernoulli(b: Builder, node: Node) -> Tensor:
    chance = node.inputs[0]
    drawn = random(b, "uniform", chance.shape, FLOAT, node.attr("seed"))
    return b.cast(b.op("Less", drawn, b.cast(chance, FLOAT)), _dtype(b, node, chance.dtype))


@converter("Multinomial")
def multinomial(b: Builder, node: Node) -> Tensor:
    """Adding Gumbel noise to log probabilities makes the largest a fair sample."""
    (batch, classes), samples = node.inputs[0].shape, node.attr("sample_size", 1)
    drawn = random(b, "uniform", (batch, samples, classes), FLOAT, node.attr("seed"))
    scores = b.reshape(b.cast(node.inputs[0], FLOAT), (batch, 1, classes))
    noisy = b.sub(scores, b.op("Log", b.op("Neg", b.op("Log", drawn))))
    return b.cast(b.reshape(arg_extreme(b, noisy, 2), (batch, samples)), _dtype(b, node, np.dtype(np.int32)))
