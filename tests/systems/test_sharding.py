import itertools
import json

import numpy as np
import pytest

import ipusim
from command_line import ipusim_command
from oracles import Net
from systems.chains import annotated, chain, system


def test_bert_large_needs_four_ipus_and_its_cuts_can_be_pinned():
    assert not ipusim.compile("bert-large", "mk2").profile().fits
    automatic = ipusim.compile("bert-large", "m2000").profile()
    assert automatic.fits
    assert ipusim.compile("bert-large", "m2000", cuts=automatic.data["system"]["cuts"]).profile() == automatic


@pytest.mark.parametrize("seed", range(10))
def test_the_automatic_split_is_the_best_by_brute_force(seed):
    """Tiles are made so small that the fastest split does not fit, or barely does."""
    rng = np.random.default_rng(seed)
    model, parts = (
        chain(rng.choice([16, 48, 96, 160, 256], 8).tolist(), rows=int(rng.choice([2, 16, 64]))),
        2 + seed % 2,
    )
    options = {"pipeline": True, "iterations": 10_000, "host_io": seed % 3 == 0}

    def every_split(device):
        cuts = itertools.combinations([f"layer{index}" for index in range(1, 7)], parts - 1)
        return [ipusim.compile(model, device, cuts=each, **options).profile() for each in cuts]

    roomy = system(parts)
    tight = system(parts, tile_bytes=int(np.quantile([each.max_tile_bytes for each in every_split(roomy)], 0.2)))
    for device in roomy, tight:
        best = min(every_split(device), key=lambda profile: (not profile.fits, profile.cycles))
        automatic = ipusim.compile(model, device, **options).profile()
        assert automatic.fits == best.fits
        assert not best.fits or automatic.cycles == pytest.approx(best.cycles, rel=1e-3)


def test_memory_comes_before_balance():
    """The convolution takes the time and the matmuls the memory."""
    net = Net()
    x = net.op("Conv", net.input(1, 8, 64, 64), net.weight(8, 8, 7, 7))
    x = net.op("Reshape", net.op("MaxPool", x, kernel_shape=[10, 10], strides=[10, 10]), [1, 200])
    for index in range(8):
        x = net.op("MatMul", x, net.weight(200, 200), name=f"layer{index}")
    roomy = ipusim.compile(net.model(), system(2), host_io=False).profile()
    assert {op["ipu"] for op in roomy.data["ops"] if op["type"] == "MatMul"} == {1}
    tight = ipusim.compile(net.model(), system(2, tile_bytes=8 * 200 * 200 - 1), host_io=False).profile()
    assert tight.fits and {op["ipu"] for op in tight.data["ops"] if op["type"] == "MatMul"} == {0, 1}


def test_each_ipu_has_its_own_proportion():
    profile = ipusim.compile(chain([64] * 3), system(2), memory_proportion={"IPU0": 0.1, 1: 0.4}).profile()
    first, second = (op["plan"]["budget_bytes"] for op in profile.data["ops"] if op["plan"])
    assert second == pytest.approx(4 * first, abs=4)


def three_nodes(**annotations):
    net = Net()
    net.op("Abs", net.op("Neg", net.op("Relu", net.input(4, 4), name="a"), name="b"), name="c")
    return annotated(net.model(), **annotations)


@pytest.mark.parametrize(
    ("sharding", "ipus"), [(None, [1, 0, 1]), ("manual", [1, 0, 1]), ("off", [0, 0, 0]), ("auto", [0, 1, 2])]
)
def test_modes(sharding, ipus):
    graph = ipusim.compile(three_nodes(ipu_number=[1, 0, 1]), system(3), sharding=sharding).graph
    assert [op.ipu for op in graph.ops if op.type != "IpuCopy"] == ipus
    assert sum(op.type == "IpuCopy" for op in graph.ops) == (sharding != "off") * 2


PIPELINE = {"pipeline": True, "iterations": 9}


@pytest.mark.parametrize(
    ("annotations", "options", "message"),
    [
        ({"ipu_number": [0, 1, 4]}, {}, "needs 5 IPUs, but it has 4"),
        ({"ipu_number": [0, 1, 2]}, {"replicas": 2}, "needs 3 IPUs, but it has 2. Pass --num-ipus 6"),
        ({"ipu_number": [0, -1, 1]}, {}, "whole number"),
        ({}, {"replicas": 3}, "3 replicas do not divide the device's 4"),
        ({"ipu_number": [0, None, 1]}, {}, "1 of 3 nodes have no IPU, such as node 'b'"),
        ({}, {"sharding": "manual"}, "3 of 3 nodes"),
        ({"ipu_number": [0, 1, 3]}, PIPELINE, r"stages \[0, 1, 3\].*stage 2"),
        ({"ipu_number": [0, 1, 0]}, PIPELINE, "stage 0 reads from node 'b'.*stage 1"),
        ({"ipu_number": [0, 1, 2], "pipeline_stage": [0, 1, 1]}, PIPELINE, "stage 1 has .* IPU 1 and .* IPU 2"),
        ({}, {"pipeline": True, "iterations": 2}, "3 stages needs at least 3 micro-batches, but has 2"),
        ({}, {"cuts": ["c", "b"]}, "leaves IPU 1 empty"),
        ({}, {"cuts": ["bb"]}, "Did you mean 'b'"),
        ({}, {"cuts": ["b", "c"], "replicas": 2}, "3 parts, but a replica has 2"),
        ({}, {"io_tiles": 4}, "4 I/O tiles leave none"),
        ({}, {"memory_proportion": {2: 0.3}, "replicas": 2}, "IPU2, but a replica has 2"),
    ],
)
def test_bad_input(annotations, options, message):
    with pytest.raises(ipusim.Error, match=message):
        ipusim.compile(three_nodes(**annotations), system(4), **options)


def test_a_stage_that_the_passes_empty_is_no_gap():
    net = Net()
    net.op("Abs", net.op("Identity", net.op("Neg", net.input(4))))
    profile = ipusim.compile(annotated(net.model(), ipu_number=[0, 1, 2]), system(3), **PIPELINE).profile()
    assert [stage["ipu"] for stage in profile.data["system"]["stages"]] == [0, 2]


def test_pipelined_training_needs_enough_accumulation():
    with pytest.raises(ipusim.Error, match=r"7 stages .* has 6. Pass --accumulate 7"):
        ipusim.compile("mlp", system(4), train="sgd", pipeline=True, accumulate=6, iterations=60)


def test_counts_of_micro_batches():
    inference = ipusim.compile("mlp", "tiny", accumulate=4, iterations=6).profile()
    assert inference.data["micro_batches"] == 6 and "no effect" in str(inference)
    training = ipusim.compile("mlp", "tiny", train="sgd", accumulate=4, iterations=6).profile()
    assert training.data["micro_batches"] == 8 and "8 and not 6" in " ".join(training.data["notes"])


def test_topologies(tmp_path):
    pod = ipusim.Device.load("pod256").topology
    assert [len(pod.route(0, ipu)) for ipu in (1, 2, 3, 30, 62)] == [1, 1, 2, 15, 1]
    assert [hop.link for hop in pod.route(0, 192)] == ["gateway_link"]
    with pytest.raises(ipusim.Error, match="8 IPUs were asked for, but it has 4"):
        ipusim.Device.load("m2000", num_ipus=8)
    (tmp_path / "broken.toml").write_text('extends = "mk2"\nnum_ipus = 4\n[[wiring]]\npairs = [[0, 1], [1, 3]]')
    with pytest.raises(ipusim.Error, match="IPU 2: 1 of its 4 IPUs are unreachable"):
        ipusim.Device.load(tmp_path / "broken.toml")


def test_command_line(tmp_path):
    (tmp_path / "model.onnx").write_bytes(three_nodes().SerializeToString())
    flags = "--device tiny --num-ipus 4 --replicas 2 --pipeline --iterations 4 --cut c --io-tiles 1 --phased --json -"
    status, out, _ = ipusim_command("run", str(tmp_path / "model.onnx"), *flags.split())
    found = json.loads(out)["system"]
    assert (status, found["cuts"], found["pipelined"], found["io_tiles"]) == (0, ["c"], True, 1)
