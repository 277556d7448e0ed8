import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import ipusim
from ipusim import models
from oracles import Net

LIGHT_MODELS = sorted((Path(onnx.__file__).parent / "backend/test/data/light").glob("*.onnx"))


def profile_of(model, device="mk2", **options):
    return ipusim.compile(model, device, **options).profile().to_dict()


@pytest.mark.parametrize("model", [*LIGHT_MODELS, *models.BUILT_IN], ids=lambda model: Path(model).stem)
def test_real_networks_profile_and_their_figures_add_up(model):
    profile = profile_of(model)
    cycles, memory = profile["cycles"], profile["memory"]
    worst = memory["worst_tile"]
    assert 2 * cycles["total"] == sum(cycles.values())
    assert sum(op["cycles"] for op in profile["ops"]) == cycles["compute"] + cycles["exchange"] + cycles["sync"]
    assert memory["max_tile_bytes"] == np.max(memory["tile_bytes"]) == sum(worst["bytes_by_kind"].values())
    assert memory["tile_bytes"][worst["ipu"]][worst["tile"]] == memory["max_tile_bytes"]
    assert memory["fits"] == (
        model != "bert-large" if model in models.BUILT_IN else memory["max_tile_bytes"] <= 638_976
    )
    assert 0 < profile["share_of_peak"] < 1
    assert not any(op["estimated"] for op in profile["ops"])
    assert len(str(ipusim.Profile(profile)).splitlines()) <= 24


def test_resnet50_has_its_published_size():
    model = models.resolve("resnet50").proto
    trained = [w for w in model.graph.initializer if not w.name.endswith(("mean", "variance"))]
    assert sum(np.prod(w.dims) for w in trained) == 25_557_032
    assert sum(op["flops"] for op in profile_of("resnet50")["ops"]) == pytest.approx(2 * 4.09e9, rel=0.01)


def test_the_same_input_gives_the_same_bytes_in_another_process():
    script = "import ipusim; print(ipusim.compile('resnet18').profile().to_json())"
    ipusim.compile("resnet18", memory_proportion=0.01)
    other = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert other.stdout.strip() == ipusim.compile("resnet18").profile().to_json()


def test_iterations_multiply_time_and_not_memory():
    once, often = (profile_of("mlp", iterations=count, host_io=False) for count in (1, 10**6))
    assert often["cycles"]["total"] == 10**6 * once["cycles"]["total"]
    assert often["micro_batches_per_second"] == pytest.approx(once["micro_batches_per_second"])
    assert often["memory"] == once["memory"]


def test_host_streams_cost_at_least_their_bytes():
    streamed, synthetic = (profile_of("resnet18", host_io=host_io) for host_io in (True, False))
    link = ipusim.Device.load("mk2").host
    assert synthetic["cycles"]["host"] == 0
    assert streamed["seconds"] - synthetic["seconds"] > 3 * 224 * 224 * 4 / link.bytes_per_second


def test_liveness_reuses_memory_along_a_chain_but_keeps_a_skip_connection():
    def activations(layers, skip):
        net = Net()
        x = first = net.input(256, 256)
        for _ in range(layers):
            x = net.op("Tanh", x)
        net.op("Add", x, first if skip else x)
        return profile_of(net.model(), "tiny", disable_passes=["in_place"])["memory"]["worst_tile"]["bytes_by_kind"][
            "activations"
        ]

    assert activations(2, skip=False) == activations(20, skip=False) == 2 * 256 * 256
    assert activations(20, skip=True) == 3 * 256 * 256


def test_a_model_that_does_not_fit_says_why_and_warns_once():
    executable = ipusim.compile("mlp", "tiny")
    worst = executable.profile().to_dict()["memory"]["worst_tile"]
    assert not executable.profile().fits
    assert worst["largest"][0] == {"name": "fc1.weight", "kind": "weights", "bytes": 1024 * 1024}
    with pytest.warns(ipusim.DoesNotFitWarning, match="fc1.weight") as caught:
        for _ in range(2):
            executable.run({"x": np.zeros((1, 784), np.float32)})
    assert len(caught) == 1


def test_profiling_reads_no_external_data(tmp_path):
    net = Net()
    net.op("MatMul", net.input(8, 64), net.weight(64, 64))
    onnx.save(net.model(), tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    expected = net.feeds["x0"] @ onnx.numpy_helper.to_array(net.weights[0])
    np.testing.assert_allclose(*ipusim.compile(tmp_path / "m.onnx").run(net.feeds).values(), expected, atol=1e-4)
    (tmp_path / "m.data").unlink()
    executable = ipusim.compile(tmp_path / "m.onnx")
    assert executable.profile().fits
    with pytest.raises(ipusim.Error, match=r"m\.data"):
        executable.run(net.feeds)


def test_a_stored_profile_opens_whole(tmp_path):
    profile = ipusim.compile("mlp").profile()
    profile.save(tmp_path / "p.json")
    assert str(ipusim.Profile.load(tmp_path / "p.json")) == str(profile)


def test_the_trace_covers_the_run_without_gaps(tmp_path):
    profile = ipusim.compile("mlp", iterations=50, host_io=False).profile()
    profile.save_trace(tmp_path / "t.json")
    spans = [event for event in json.loads((tmp_path / "t.json").read_text())["traceEvents"] if event["ph"] == "X"]
    assert {"sync", "exchange", "compute"} <= {span["cat"] for span in spans}
    assert sum(span["dur"] for span in spans) == pytest.approx(profile.seconds * 1e6)
