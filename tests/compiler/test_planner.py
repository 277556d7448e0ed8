import itertools
import math
import random

import numpy as np
import pytest

import ipusim
from ipucompiler.costs.products import matrix_unit_cycles
from ipucompiler.planner.estimate import Candidates
from ipucompiler.planner.methods import methods
from ipucompiler.planner.plan import Serial
from ipucompiler.planner.search import choose, frontier
from oracles import Net, device


def lone_op(net, target, **options):
    executable = ipusim.compile(net if isinstance(net, str) else net.model(), target, host_io=False, **options)
    return executable, next(op.plan for op in executable.graph.ops if op.plan)


def random_conv(rng, largest=64, dtype=np.float32):
    net, groups = Net(dtype=dtype), rng.choice([1, 1, 1, 2, 8, 32])
    inputs, outputs = (rng.choice([1, 3, 4, 16, 24, largest, 4 * largest][: 7 if groups == 1 else 4]) for _ in range(2))
    kernel, field = rng.choice([1, 3, 3, 5]), [rng.randint(5, largest) for _ in range(2)]
    x = net.feed(np.zeros((rng.randint(1, 4), groups * inputs, *field), dtype))
    w = net.constant(np.zeros((groups * outputs, inputs, kernel, kernel), dtype))
    net.op("Conv", x, w, group=groups, pads=[kernel // 2] * 4, strides=[rng.choice([1, 1, 2]) if kernel > 1 else 1] * 2)
    return net


def random_matmul(rng, largest):
    return "matmul:" + "x".join(str(round(largest ** rng.random())) for _ in range(3))


@pytest.mark.parametrize(
    ("chip", "formats", "cycles"),
    [
        ("mk2", ("half", "half"), 19_555),
        ("mk1", ("half", "half"), 42_081),
        ("mk2", ("half", "float"), 36_715),
        ("mk2", ("float", "float"), 67_611),
    ],
)
def test_matrix_unit_formula_gives_the_values_of_poplibs(chip, formats, cycles):
    unit = ipusim.Device.load(chip).matrix_unit.mode(*formats)
    assert matrix_unit_cycles(*np.array([96, 128, 64, 1]), unit, formats, workers=6) == cycles


def every_single_pass_plan(problem, target):
    """Every split of every dimension, with none of the search's pruning."""
    for method in methods(problem, target):
        counts = [
            range(1, min(-(-problem.sizes[dim] // method.grain(dim)), target.tiles_per_ipu) + 1)
            for dim in problem.split_dims
        ]
        rows = [row for row in itertools.product(*counts) if math.prod(row) <= target.tiles_per_ipu]
        splits = dict(zip(problem.split_dims, np.array(rows, float).T, strict=True))
        candidates = Candidates(problem, target, method, splits, Serial(), np.ones(len(rows)))
        yield from zip(candidates.cycles, candidates.temp_bytes, strict=True)


@pytest.mark.parametrize("seed", range(40))
def test_the_choice_equals_a_brute_force_search(seed):
    rng = random.Random(seed)
    target = device(rng.choice([4, 7, 14]))
    net = Net()
    net.op(
        "Conv", net.input(2, rng.randint(1, 40), 7, 9), net.weight(rng.randint(1, 40), net.feeds["x0"].shape[1], 3, 2)
    )
    problem = lone_op(net if seed % 4 == 0 else random_matmul(rng, 200), target)[1].plan.problem
    everything = list(every_single_pass_plan(problem, target))
    assert choose(problem, target, 1.0).plan.cycles == min(everything)[0]
    for bound in {temp_bytes for _, temp_bytes in everything}:
        plan = choose(problem, target, (bound + 0.5) / target.tile_bytes).plan
        best = min(cycles for cycles, temp_bytes in everything if temp_bytes <= bound)
        assert plan.temp_bytes <= bound
        assert plan.cycles == best or (plan.passes > 1 and plan.cycles < best)


@pytest.mark.parametrize("seed", range(60))
def test_simulation_agrees_with_the_estimate_and_never_beats_the_peak(seed):
    rng = random.Random(seed)
    target, half = ipusim.Device.load(rng.choice(["mk1", "mk2", "tiny"])), rng.random() < 0.5
    model = random_conv(rng, dtype=np.float16 if half else np.float32) if seed % 2 else random_matmul(rng, 4096)
    options = {"precision": "fp16", "partials": rng.choice(["half", "float"])} if half else {}
    executable, choice = lone_op(model, target, memory_proportion=rng.choice([0.05, 0.2, 0.6]), **options)
    profile, problem = executable.profile(), choice.plan.problem
    assert profile.cycles == pytest.approx(choice.plan.cycles, rel=0.1)
    assert 2 * problem.macs / profile.seconds < target.peak_flops(problem.inputs, problem.partials)


@pytest.mark.parametrize("shape", ["4096x4096x4096", "2048x8192x3000", "16384x1024x1024", "5000x3001x7001"])
def test_a_sweep_of_the_proportion_is_a_staircase(shape):
    points = []
    for proportion in np.arange(1, 21) / 20:
        profile = lone_op(f"matmul:{shape}", "mk2", memory_proportion=proportion)[0].profile().to_dict()
        [op] = profile["ops"]
        assert op["plan"]["budget_bytes"] == int(proportion * 638_976)
        if not op["plan"]["budget_relaxed"]:
            assert op["temp_bytes"] <= op["plan"]["budget_bytes"]
            points.append((profile["cycles"]["total"], op["plan"]["words"]))
    cycles = [cycles for cycles, _ in points]
    assert cycles == sorted(cycles, reverse=True)
    assert len(set(points)) >= 3


def test_a_bound_that_nothing_meets_is_doubled_and_reported():
    executable, choice = lone_op("matmul:4096x4096x4096", "mk2", memory_proportion=0.001)
    least = frontier(choice.plan.problem, executable.device)[0].temp_bytes
    assert choice.relaxed_to_bytes == 638 * 2 ** math.ceil(math.log2(least / 638))
    assert choice.budget_relaxed and choice.plan.temp_bytes <= choice.relaxed_to_bytes
    assert "relaxed" in str(executable.profile())


def test_the_most_specific_proportion_wins():
    scopes = {"default": 0.5, "IPU0": 0.3, "fc1.matmul": 0.1}
    ops = ipusim.compile("mlp", "tiny", memory_proportion=scopes).profile().to_dict()["ops"]
    assert [op["plan"]["memory_proportion"] for op in ops if op["plan"]] == [0.3, 0.1, 0.3]
