"""Graphs small enough to search exhaustively, on tiles so small that the proportion matters."""

import itertools

import numpy as np

import ipusim
from ipucompiler.planner.search import frontier
from oracles import Net


def chain(seed):
    """Two or three matmuls or convolutions, the last sometimes with a skip connection around it."""
    net, rng = Net(seed), np.random.default_rng(seed)
    is_conv, widths = seed % 2, rng.choice([16, 24, 32, 48, 64, 96], rng.integers(3, 5)).tolist()
    side = int(rng.integers(6, 14))
    x = net.input(2, widths[0], side, side) if is_conv else net.input(side * 8, widths[0])
    for layer, (inputs, outputs) in enumerate(itertools.pairwise(widths)):
        if is_conv:
            taps = int(rng.choice([1, 3]))
            y = net.op("Conv", x, net.weight(outputs, inputs, taps, taps), pads=[taps // 2] * 4, name=f"op{layer}")
        else:
            y = net.op("MatMul", x, net.weight(inputs, outputs), name=f"op{layer}")
        x = net.op("Relu", net.op("Add", x, y) if inputs == outputs else y)
    return net.model()


def tight_device(model, tiles, share):
    """Tiles with this share of the memory that the fastest plans take. The program's own size is left out."""
    no_code = {f"code.{name}": 0 for name in type(ipusim.Device.load().code).model_fields}
    roomy = ipusim.Device.load("mk2", tiles_per_ipu=tiles, **no_code)
    needed = ipusim.compile(model, roomy, memory_proportion=1.0).profile().max_tile_bytes
    return ipusim.Device.load(roomy, tile_bytes=int(share * needed))


def combinations(model, device):
    """Proportions for every combination of every op's plans."""
    problems = {op.name: op.plan.plan.problem for op in ipusim.compile(model, device).graph.ops if op.plan}
    choices = [
        {min(1.0, (plan.temp_bytes + 0.5) / device.tile_bytes) for plan in frontier(problem, device)}
        for problem in problems.values()
    ]
    return [dict(zip(problems, proportions, strict=True)) for proportions in itertools.product(*choices)]


def exhaustive_cycles(model, device):
    """The fewest cycles that fit; None if nothing fits."""
    profiles = (ipusim.compile(model, device, memory_proportion=x).profile() for x in combinations(model, device))
    return min((profile.cycles for profile in profiles if profile.fits), default=None)
