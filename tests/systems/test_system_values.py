"""However a model is spread over a system, it computes what it does on one IPU."""

import numpy as np
import pytest

import ipusim
from ipucompiler.builder import Builder
from ipucompiler.graph import Graph, Kind
from ipucompiler.options import Options
from ipucompiler.pipeline import compile_graph
from ipusim.values.runner import Runner
from oracles import Net, assert_match, onnxruntime_outputs
from random_graphs import RandomGraph
from systems.chains import annotated, batches, residual_net, run, system

WAYS = {
    "sharded": (3, {"iterations": 4}),
    "pipelined": (4, {"iterations": 4, "pipeline": True}),
    "replicated": (2, {"iterations": 2, "replicas": 2}),
    "phased": (1, {"iterations": 4, "phased": True}),
    "all at once": (4, {"iterations": 2, "replicas": 2, "pipeline": True, "phased": True, "io_tiles": 1}),
}


def check(net, model, device, **options):
    inputs = batches(net, options["iterations"] * options.get("replicas", 1))
    each = [onnxruntime_outputs(net.model(), dict(zip(inputs, row))) for row in zip(*inputs.values())]  # noqa: B905
    expected = {name: np.stack([outputs[name] for outputs in each]) for name in each[0]}
    executable = ipusim.compile(model, device, **options)
    for tile_exact in False, True:
        assert_match(run(executable, inputs, tile_exact=tile_exact), expected)
    assert executable.profile().cycles > 0
    return executable


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("seed", range(8))
def test_random_graphs(seed, way):
    net, (num_ipus, options) = RandomGraph(seed) if seed < 6 else residual_net(seed), WAYS[way]
    executable = check(net, net.model(), system(num_ipus), **options)
    assert len(executable.program.trees) == num_ipus // options.get("replicas", 1)


@pytest.mark.parametrize("seed", range(6))
def test_any_annotation_of_ipus_and_phases(seed):
    net = residual_net(seed)
    ipus, phases = net.rng.integers(3, size=(2, len(net.nodes))).tolist()
    model = annotated(net.model(), ipu_number=ipus, execution_phase=sorted(phases))
    check(net, model, system(3), iterations=2, phased=seed % 2 == 1)


@pytest.mark.parametrize("seed", range(6))
def test_a_pipeline_may_come_back_to_an_ipu(seed):
    net = residual_net(seed)
    stages = [index * 4 // len(net.nodes) for index in range(len(net.nodes))]
    ipus = [[0, 1, 0, 1], [1, 1, 0, 1], [0, 1, 2, 0]][seed % 3]
    model = annotated(net.model(), pipeline_stage=stages, ipu_number=[ipus[stage] for stage in stages])
    check(net, model, system(3), iterations=4, pipeline=True)


def test_fewer_ops_than_ipus():
    net = Net()
    net.op("Relu", net.input(3, 5))
    executable = check(net, net.model(), system(4), iterations=2, pipeline=True)
    assert "uses 1 of the 4 IPUs" in str(executable.profile())


def test_loops_move_with_their_node():
    net = Net()
    x = net.op("Relu", net.input(3, 2, 4))
    for _ in range(2):
        y = net.op("RNN", x, net.weight(1, 4, 4, scale=0.3), net.weight(1, 4, 4, scale=0.3), hidden_size=4)
        x = net.op("Squeeze", y, [1])
    executable = check(net, net.model(), system(3), iterations=3, pipeline=True, phased=True)
    assert executable.profile().data["system"]["streaming_bytes"] >= 4 * 4 * 4 * 4


@pytest.mark.parametrize("options", [{}, {"pipeline": True}, {"phased": True}])
def test_a_variable_carries_over_between_micro_batches(options):
    net = Net()
    total = net.op("Add", net.op("Neg", net.op("Abs", net.input(4))), state := net.constant(np.zeros(4, np.float32)))
    net.op("Neg", total)
    executable = ipusim.compile(net.model(), system(4), updates={state: total}, iterations=4, **options)
    inputs = batches(net, 4)
    [result] = executable.run(inputs, tile_exact=True).values()
    np.testing.assert_allclose(result, np.abs(inputs["x0"]).cumsum(axis=0), rtol=1e-6)


@pytest.mark.parametrize("tile_exact", [False, True])
def test_collectives(tile_exact):
    b, x = Builder(graph := Graph("collectives")), np.arange(30, dtype=np.float32).reshape(3, 2, 5) ** 2
    stream = graph.inputs["x"] = b.tensor("x", (2, 5), x.dtype, kind=Kind.STREAM)
    shard = b.op("ReduceScatter", stream, operator="sum", replicas=3)
    graph.outputs = {
        "mean": b.op("AllReduce", stream, operator="mean", replicas=3),
        "shard": shard,
        "own": b.op("ReduceScatter", stream, operator="local", replicas=3),
        "gathered": b.op("AllGather", shard, replicas=3),
    }
    outputs = Runner(compile_graph(graph, system(3), Options(replicas=3))).run({"x": x}, tile_exact)
    padded = np.pad(x.reshape(3, 10), [(0, 0), (0, 2)])
    expected = {
        "mean": np.stack([x.mean(axis=0)] * 3),
        "shard": padded.sum(axis=0).reshape(3, 4),
        "own": padded.reshape(3, 3, 4)[range(3), range(3)],
        "gathered": np.stack([padded.sum(axis=0)] * 3),
    }
    assert_match(outputs, expected)


TRAINING = {
    "sharded": (3, {"accumulate": 6}),
    "pipelined": (3, {"accumulate": 6, "pipeline": True}),
    "annotated": (3, {"accumulate": 6, "pipeline": True}),
    "recomputed": (3, {"accumulate": 6, "pipeline": True, "recompute": True}),
    "replicated": (4, {"accumulate": 3, "pipeline": True, "replicas": 2}),
    "phased": (2, {"accumulate": 6, "phased": True}),
    "updated at once": (12, {"replicas": 6}),
}


@pytest.mark.parametrize("way", TRAINING)
@pytest.mark.parametrize("tile_exact", [False, True])
def test_training_matches_one_ipu(way, tile_exact):
    net, (num_ipus, options) = residual_net(seed=1), TRAINING[way]
    inputs, trained = batches(net, 12), []
    for device, given in (system(1), {"accumulate": 6}), (system(num_ipus), options):
        iterations = 12 // given.get("replicas", 1)
        model = net.model()
        if given is options and way == "annotated":
            annotated(model, ipu_number=[index * 3 // len(net.nodes) for index in range(len(net.nodes))])
        executable = ipusim.compile(model, device, train="adam", iterations=iterations, **given)
        before = executable.variables["w0"]
        outputs = executable.run(inputs, tile_exact=tile_exact and given is options)
        trained.append(outputs | {stored.name: executable.variables[stored.name] for stored in net.weights})
    assert np.abs(trained[1]["w0"] - before).max() > 1e-4
    assert_match(trained[1], trained[0])
