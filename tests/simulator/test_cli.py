import json

import numpy as np
import onnx
import pytest

import ipusim
from command_line import ipusim_command
from oracles import Net, assert_match, onnxruntime_outputs


@pytest.fixture
def net(tmp_path, monkeypatch):
    """Saved as m.onnx, with a symbolic batch, in the working folder."""
    monkeypatch.chdir(tmp_path)
    net = Net()
    net.op("Relu", net.op("MatMul", net.input(2, 64), net.weight(64, 48), name="[red]a\x1b[2Jb"))
    model = net.model()
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    onnx.save(model, "m.onnx")
    return net


def test_json_on_standard_output_equals_the_api(net):
    flags = "--device bow --tiles-per-ipu 14 --set exchange.sync_cycles=7 --memory-proportion 0.3 --iterations 3"
    done = ipusim_command("run", "m.onnx", "--dim", "batch=8", "--no-host-io", "--json", "-", *flags.split())
    device = ipusim.Device.load("bow", tiles_per_ipu=14, **{"exchange.sync_cycles": 7})
    executable = ipusim.compile(
        "m.onnx", device, shapes={"x0": (8, 64)}, memory_proportion=0.3, iterations=3, host_io=False
    )
    assert (done.status, done.err, json.loads(done.out)) == (0, "", executable.profile().to_dict())


@pytest.mark.parametrize("depth", [[], ["--tile-exact"]])
def test_outputs_are_computed_and_names_stay_text(net, depth):
    np.savez("x.npz", **net.feeds)
    done = ipusim_command("run", "m.onnx", "--shape", "x0=2,64", "--inputs", "x.npz", "--outputs", "y.npz", *depth)
    assert_match(dict(np.load("y.npz")), onnxruntime_outputs(net.model(), net.feeds))
    assert r"[red]a\x1b[2Jb" in done.out


def test_a_model_that_does_not_fit_exits_with_3_and_writes_its_reports(tmp_path):
    paths = [tmp_path / name for name in ("p.json", "t.json", "g.dot")]
    done = ipusim_command(
        "run",
        "mlp",
        "--device",
        "tiny",
        "--json",
        paths[0],
        "--trace",
        paths[1],
        "--dump-graph",
        f"in_place={paths[2]}",
    )
    assert done.status == 3
    assert "does not fit" in done.out and "fc1.weight" in done.out
    assert sorted(tmp_path.iterdir()) == sorted(paths)


def test_devices_lists_the_peaks():
    [line] = [line for line in ipusim_command("devices").out.splitlines() if line.split()[:1] == ["mk1"]]
    assert {"1216", "31.1", "124.5"} <= set(line.split())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("missing.onnx", "missing.onnx"),
        ("empty.onnx", "empty.onnx is empty"),
        ("cut.onnx", "cut.onnx is not an ONNX model, or is truncated"),
        ("custom.onnx", "Frobnicate (node 'frobnicate2')"),
        ("escape.onnx --dim batch=1", "outside the model's folder"),
        ("resnet51", "Did you mean 'resnet50'"),
        ("matmul:3x0x3", "matmul:MxKxN"),
        ("matmul:9999999x9999999x2", "limit"),
        ("m.onnx", "unbound dimension 'batch'. Pass --dim batch=1"),
        ("m.onnx --dim bach=1", "Did you mean 'batch'"),
        ("m.onnx --dim batch=-1", "-1"),
        ("m.onnx --shape x0=2,63", "63"),
        ("mlp --memory-proportion 0", "not 0"),
        ("mlp --memory-proportion 1.5", "not 1.5"),
        ("mlp --memory-proportion nan", "not nan"),
        ("mlp --memory-proportion fc9.matmul=0.1", "'fc9.matmul', which the model lacks"),
        ("mlp --partials double", "'double'"),
        ("mlp --device mk3", "unknown device 'mk3'"),
        ("mlp --set clock=1e9", "Did you mean 'clock_hz'"),
        ("mlp --set tile_bytes=-1", "tile_bytes cannot be -1"),
        ("mlp --num-ipus 1000000", "num_ipus"),
        ("mlp --iterations 1000000000000", "iterations"),
        ("mlp --trace nowhere/t.json", "nowhere does not exist"),
        ("m.onnx --dim batch=3 --inputs x.npz --outputs y.npz", "(3, 64) is expected"),
        ("m.onnx --dim batch=2 --inputs double.npz --outputs y.npz", "float32 is expected"),
        ("m.onnx --dim batch=2 --inputs pickled.npz --outputs y.npz", "pickled.npz"),
        ("mlp --inputs x.npz --outputs y.npz", "no input 'x0'"),
    ],
)
def test_bad_input_gets_one_message_and_writes_nothing(net, tmp_path, words, message):
    (tmp_path / "empty.onnx").touch()
    (tmp_path / "cut.onnx").write_bytes((tmp_path / "m.onnx").read_bytes()[:5000])
    escaping = onnx.load("m.onnx")
    onnx.external_data_helper.set_external_data(escaping.graph.initializer[0], "../weights.bin")
    escaping.graph.initializer[0].ClearField("raw_data")
    (tmp_path / "escape.onnx").write_bytes(escaping.SerializeToString())
    net.op("Frobnicate", "x0", domain="acme")
    onnx.save(net.model(), "custom.onnx")
    for name, array in ("x", net.feeds["x0"]), ("double", np.zeros((2, 64))), ("pickled", np.array([{}])):
        np.savez(name, x0=array)
    before = sorted(tmp_path.iterdir())

    done = ipusim_command("run", *words.split(), "--json", "p.json")
    assert (done.status, done.out, done.err.count("\n")) == (2, "", 1)
    assert message in done.err
    assert sorted(tmp_path.iterdir()) == before


@pytest.mark.filterwarnings("ignore::ipusim.DoesNotFitWarning")
def test_values_too_large_for_the_host_are_refused_before_they_start():
    executable = ipusim.compile("matmul:1x1000000x1000000")
    with pytest.raises(ipusim.Error, match="host memory"):
        executable.run({"x": np.zeros((1, 10**6), np.float32)})
