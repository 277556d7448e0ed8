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


@pytest.mark.parametrize("sizes", ["8,64", "8x64", "(8, 64)", "[8,64]"])
def test_a_shape_is_read_as_people_write_it(net, sizes):
    done = ipusim_command("run", "m.onnx", "--shape", f"x0={sizes}", "--json", "-")
    assert json.loads(done.out)["inputs"] == {"x0": [8, 64]}


def test_a_graph_is_written_to_every_file_that_is_named(net, tmp_path):
    ipusim_command("run", "mlp", "--dump-graph", "import=g.dot", "--dump-graph", "import=p=0.6.json")
    assert "digraph" in (tmp_path / "g.dot").read_text() and json.loads((tmp_path / "p=0.6.json").read_text())


def test_a_replaced_file_keeps_its_permissions(tmp_path):
    (path := tmp_path / "p.json").touch(0o600)
    ipusim_command("run", "mlp", "--json", path)
    assert (path.stat().st_mode & 0o777, ipusim.Profile.load(path).fits) == (0o600, True)


def test_the_report_fits_one_screen_and_groups_ops_that_are_alike(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    report = ipusim_command("run", "bert-base").out
    assert len(report.splitlines()) <= 24
    assert "layer0.down.matmul and 11 alike" in report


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
        ("m.onnx --dim batch=2 --trace ./m.onnx", "also reads that file"),
        ("m.onnx --dim batch=2 --inputs x.npz --outputs x.npz", "also reads that file"),
        ("mlp --trace p.json", "also writes another result to that file"),
        ("mlp --html -", "Name a file"),
        ("mlp --checkpoint c.npz", "Pass --train"),
        ("mlp --dump-graph import=g.png", "'import=g.png'"),
        ("mlp --memory-proportion IPU00=0.1", "'IPU00'"),
        ("mlp --dim batch=true", "batch cannot be True"),
        ("mlp --shape x=8,,784", "cannot be ''"),
        ("mlp --device=", "unknown device ''"),
        pytest.param(f"mlp --device {'x' * 300}", "unknown device", id="long device"),
        pytest.param(f"mlp --trace {'x' * 300}", "cannot write", id="long file name"),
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
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    done = ipusim_command("run", *words.split(), "--json", "p.json")
    assert (done.status, done.out, done.err.count("\n")) == (2, "", 1)
    assert message in done.err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_slips_in_python_are_named():
    with pytest.raises(ipusim.Error, match="num_ipus is a figure of the device"):
        ipusim.compile("mlp", num_ipus=2)
    with pytest.raises(ipusim.Error, match="must lie in"):
        ipusim.compile("mlp", memory_proportion=10**400)
    with pytest.raises(ipusim.Error, match="no graph"):
        ipusim.compile(onnx.ModelProto())


@pytest.mark.filterwarnings("ignore::ipusim.DoesNotFitWarning")
def test_values_too_large_for_the_host_are_refused_before_they_start():
    executable = ipusim.compile("matmul:1x1000000x1000000")
    with pytest.raises(ipusim.Error, match="host memory"):
        executable.run({"x": np.zeros((1, 10**6), np.float32)})
