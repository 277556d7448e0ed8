import numpy as np
import pytest

import ipusim
from ipucompiler.program import Exchange, walk
from ipusim import models
from ipusim.values.tile_store import BrokenPlan
from oracles import Net, assert_match, check, device, onnxruntime_outputs
from random_graphs import RandomGraph

# Small tiles make the proportion bite on small shapes.
SETTINGS = [(4, 0.6), (4, 0.05), (14, 0.1), (14, 1.0), (1472, 0.6), (1472, 0.02)]


@pytest.mark.parametrize("seed", range(150))
def test_random_graphs_match_onnxruntime_at_both_depths(seed):
    tiles, proportion = SETTINGS[seed % len(SETTINGS)]
    check(RandomGraph(seed), target=device(tiles, tile_bytes=16384), memory_proportion=proportion)


def plans(executable):
    return [op["plan"] for op in executable.profile().to_dict()["ops"] if op["plan"]]


def test_every_kind_of_serial_split_gives_the_same_values():
    seen = set()
    for m, k, n in (67, 509, 131), (257, 31, 13), (5, 61, 523), (1, 2003, 7):
        net = Net()
        net.op("Relu", net.op("MatMul", net.op("Tanh", net.input(m, k)), net.weight(k, n)))
        for proportion in 0.003, 0.01, 0.03, 0.1:
            seen.update(plans(check(net, memory_proportion=proportion))[0]["serial_splits"])
    assert seen == {"m", "k", "n"}


@pytest.mark.parametrize("groups", [1, 3])
def test_serial_convolution(groups):
    net = Net()
    net.op(
        "Conv", net.input(2, 33 * groups, 11, 13), net.weight(47 * groups, 33, 3, 2), pads=[1, 0, 2, 1], group=groups
    )
    assert plans(check(net, target=device(6), memory_proportion=0.02))[0]["serial_splits"]


def test_deep_reductions_go_in_stages():
    net = Net()
    net.op("MatMul", net.input(3, 60_000), net.weight(60_000, 5))
    assert plans(check(net, target="mk2"))[0]["splits"]["k"] >= 125


def test_gather_obeys_the_proportion():
    net = Net()
    net.op("Gather", net.weight(503, 24), net.feed(net.rng.integers(0, 503, (40, 50))))
    roomy, tight = (check(net, memory_proportion=p).profile().to_dict()["ops"][0] for p in (1.0, 0.03))
    assert tight["temp_bytes"] <= tight["plan"]["budget_bytes"] < roomy["temp_bytes"]
    assert tight["cycles"] > roomy["cycles"]


@pytest.mark.parametrize("name", ["mlp", "resnet18", "matmul:33x65x17"])
def test_built_in_models_match_onnxruntime(name):
    executable = ipusim.compile(name)
    feeds = {"x": Net().random(*executable.inputs["x"].shape)}
    assert_match(executable.run(feeds), onnxruntime_outputs(models.to_onnx(name), feeds))


def exchanging_model():
    net = Net()
    net.op("MatMul", net.op("MatMul", net.input(64, 64), net.weight(64, 64)), net.weight(64, 64))
    return ipusim.compile(net.model(), "tiny"), net.feeds


def test_tile_exact_catches_bytes_that_were_not_charged():
    executable, feeds = exchanging_model()
    step = next(step for step, _ in walk(executable.program.trees[0]) if isinstance(step, Exchange))
    step.received_bytes = step.received_bytes - 4
    with pytest.raises(BrokenPlan, match="other bytes"):
        executable.run(feeds, tile_exact=True)


def test_tile_exact_catches_memory_that_was_not_charged():
    executable, feeds = exchanging_model()
    executable.program.memory[0].peak_bytes //= 2
    with pytest.raises(BrokenPlan, match="holds more"):
        executable.run(feeds, tile_exact=True)


@pytest.mark.parametrize("tile_exact", [False, True])
def test_variables_persist_and_can_be_read_and_written(tile_exact):
    net = Net()
    total = net.constant(np.zeros((3, 70), np.float32))
    updated = net.op("Add", total, net.input(3, 70))
    before = net.op("Transpose", total)
    executable = ipusim.compile(net.model(updated, before), "tiny", updates={total: updated}, iterations=4)
    x = net.random(4, 3, 70)
    outputs = executable.run({"x0": x}, tile_exact=tile_exact)
    np.testing.assert_allclose(outputs[updated], x.cumsum(axis=0), atol=1e-5)
    np.testing.assert_array_equal(outputs[before][1], x[0].T)
    np.testing.assert_allclose(executable.variables[total], x.sum(axis=0), atol=1e-5)
    executable.variables[total] = np.ones((3, 70), np.float32)
    np.testing.assert_array_equal(executable.run({"x0": x}, tile_exact=tile_exact)[updated][0], x[0] + 1)


@pytest.mark.parametrize("tile_exact", [False, True])
def test_two_variables_can_swap(tile_exact):
    net = Net()
    first, second = net.constant(np.float32([1, 2])), net.constant(np.float32([3, 4]))
    executable = ipusim.compile(net.model(net.op("Sub", first, second)), "tiny", updates={first: second, second: first})
    executable.run(tile_exact=tile_exact)
    assert [executable.variables[name].tolist() for name in (first, second)] == [[3, 4], [1, 2]]


def test_a_failed_run_leaves_variables_as_they_were():
    net = Net()
    table = net.constant(np.float32([1, 2, 3]))
    doubled, picked = net.op("Add", table, table), net.op("Gather", table, net.feed([0]))
    executable = ipusim.compile(net.model(picked), "tiny", updates={table: doubled}, iterations=2)
    with pytest.raises(ipusim.Error, match="index 7"):
        executable.run({"x0": np.array([[0], [7]])})
    assert executable.variables[table].tolist() == [1, 2, 3]
