import csv
import io
import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import onnx
import pandas as pd
import pytest
from PIL import Image

import ipusim
from command_line import ipusim_command
from ipusim.studies import executors
from ipusim.studies.grid import inclusive_range
from oracles import Net

MODEL = "matmul:256x512x384"
SMALL = "--tiles-per-ipu", 16


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def swept(*words):
    done = ipusim_command("sweep", *words, "--csv", "-")
    assert done.status == 0, done.err
    return list(csv.DictReader(io.StringIO(done.out)))


def test_every_point_equals_a_separate_run():
    rows = swept("resnet50", "--memory-proportion", "0.2:0.6:0.4", "--dim", "batch=2,24", "--workers", 2)
    assert [(row["batch"], row["memory_proportion"]) for row in rows] == [
        (b, p) for b in ("2", "24") for p in ("0.2", "0.6")
    ]
    for row in rows[1:3]:
        # In a new process, so that no cache of the sweep's can have a part in it.
        flags = ["--memory-proportion", row["memory_proportion"], "--dim", f"batch={row['batch']}", "--json", "-"]
        alone = json.loads(
            subprocess.run([sys.executable, "-m", "ipusim", "run", "resnet50", *flags], capture_output=True).stdout
        )
        assert (int(row["cycles"]), float(row["seconds"])) == (alone["cycles"]["total"], alone["seconds"])
        assert int(row["max_tile_bytes"]) == alone["memory"]["max_tile_bytes"]
        assert row["fits"] == str(alone["memory"]["fits"])
        assert float(row["samples_per_second"]) == pytest.approx(int(row["batch"]) / alone["seconds"])


@pytest.mark.parametrize(
    ("flag", "prefix", "values"),
    [
        ("--device", "", ["mk1", "bow"]),
        ("--tiles-per-ipu", "", ["4", "32"]),
        ("--set", "exchange.bytes_per_cycle=", ["2", "8"]),
        ("--set", "clock_hz=", ["1e9", "2e9"]),
        ("--precision", "", ["fp32", "fp16"]),
        ("--iterations", "", ["1", "5"]),
        ("--num-ipus", "", ["1", "2"]),
        ("--train", "", ["sgd", "adam"]),
        ("--memory-proportion", "fc1.matmul=", ["0.002", "0.9"]),
    ],
)
def test_any_setting_can_vary(flag, prefix, values):
    rows = swept("mlp", flag, prefix + ",".join(values))
    alone = [json.loads(ipusim_command("run", "mlp", flag, prefix + x, "--json", "-").out)["seconds"] for x in values]
    assert [float(row["seconds"]) for row in rows] == alone
    assert alone[0] != alone[1]


def test_switches_shapes_and_repeated_flags_vary():
    rows = swept("mlp", *SMALL, "--both", "host-io", "--shape", "x=1:2,784", "--shape", "x=8,784")
    assert {(row["shapes.x"], row["host_io"]) for row in rows} == {
        (f"{n},784", on) for n in (1, 2, 8) for on in ("False", "True")
    }
    assert len({row["cycles"] for row in rows}) == 6
    assert [row["batch"] for row in swept("mlp", *SMALL, "--dim", "batch=1:3,8", "--dim", "batch=9")] == list("12389")


def test_ranges_include_their_end_exactly():
    assert inclusive_range("0.1:0.9:0.1", "p") == [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9]
    assert inclusive_range("2:9:3", "n") == [2, 5, 8]
    assert inclusive_range("4:4", "n") == [4]


def test_records_go_into_pandas():
    rows = ipusim.sweep(
        MODEL, "tiny", memory_proportion=np.array([0.1, 0.5]), dims={"batch": range(1, 3)}, tiles_per_ipu=[8, 16]
    )
    frame = pd.DataFrame(rows)
    assert len(frame) == 8
    assert frame["fits"].dtype == bool
    [row] = frame.query("tiles_per_ipu == 16 and batch == 2 and memory_proportion == 0.1").to_dict("records")
    device = ipusim.Device.load("tiny", tiles_per_ipu=16)
    assert row["cycles"] == ipusim.compile(MODEL, device, memory_proportion=0.1, dims={"batch": 2}).profile().cycles


def test_the_best_point_is_the_fastest_that_fits():
    words = MODEL, *SMALL, "--dim", "batch=1,4,64"
    rows = swept(*words)
    assert [row["fits"] for row in rows] == ["True", "True", "False"]
    fastest = max(rows[:2], key=lambda row: float(row["samples_per_second"]))
    done = ipusim_command("sweep", *words)
    [marked] = [line for line in done.out.splitlines() if "* best" in line]
    assert marked.split()[0] == fastest["batch"]
    assert ipusim_command("sweep", MODEL, *SMALL, "--dim", "batch=64,128").status == 0


def test_a_failing_point_holds_its_error():
    rows = swept("mlp", *SMALL, "--replicas", "3,1", "--dim", "batch=0,1")
    assert ["batch" in row["error"] for row in rows if row["batch"] == "0"] == [True, True]
    by_replicas = {row["replicas"]: row for row in rows if row["batch"] == "1"}
    assert "replicas" in by_replicas["3"]["error"]
    assert by_replicas["1"]["error"] == "" and int(by_replicas["1"]["cycles"]) > 0


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["--memory-proportion", "0.9:0.1:0.1"], "backward"),
        (["--memory-proportion", "0.1:0.9:0"], "empty"),
        (["--memory-proportion", "0.1:0.9"], "needs a step"),
        (["--memory-proportion", "0.1:nan:0.1"], "not a range"),
        (["--memory-proportion", "0.1:0.9:1e-300"], "limit"),
        (["--memory-proportion", "2,3"], "(0, 1]"),
        (["--memory-proportion", "fc9.matmul=0.1,0.2"], "'fc9.matmul'"),
        (["--dim", "batch=1,,2"], "empty entry"),
        (["--dim", "batch=1:1000", "--iterations", "1:1000"], "1,000,000 points"),
        (["--dim", "bach=1,2"], "bach"),
        (["--set", "clock=1,2"], "clock"),
        (["--both", "batch"], "switch"),
        (["--plot", "picture.bmp"], ".png"),
        (["--html", "missing/page.html"], "does not exist"),
        (["--workers", "0"], "workers"),
    ],
)
def test_bad_input_is_refused_before_any_work(words, named, monkeypatch, tmp_path):
    monkeypatch.setattr(executors, "evaluate", lambda *_: pytest.fail("a point was run"))
    done = ipusim_command("sweep", "mlp", "--csv", "out.csv", *words)
    assert done.status == 2
    assert named in done.err
    assert list(tmp_path.iterdir()) == []


def test_an_empty_list_is_refused():
    with pytest.raises(ipusim.Error, match="batch has an empty list"):
        ipusim.sweep("mlp", dims={"batch": range(4, 1)})


def test_names_stay_text_in_the_csv_the_plot_and_the_terminal():
    name, net = "=cmd|$\\frac$[bold]\x1b[2J", Net()
    net.op("MatMul", net.input(4, 8), net.weight(8, 8))
    model = net.model()
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = name
    onnx.save(model, "m.onnx")
    done = ipusim_command("sweep", "m.onnx", "--dim", f"{name}=1,2", "--csv", "out.csv", "--plot", "out.png")
    assert "[bold]" in done.out and "\x1b" not in done.out
    assert pd.read_csv("out.csv").columns[0].startswith("'=cmd|")
    assert len(Image.open("out.png").getcolors(2**24)) > 20


def test_a_dimension_cannot_take_a_results_column():
    net = Net()
    net.op("Relu", net.input(4, 8))
    model = net.model()
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "cycles"
    assert [row["dims.cycles"] for row in ipusim.sweep(model, "tiny", dims={"cycles": [1, 2]})] == [1, 2]


def counting_points(monkeypatch):
    run, evaluate = [], executors.evaluate
    monkeypatch.setattr(executors, "evaluate", lambda model, task: run.extend(task) or evaluate(model, task))
    return run


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_sweep_keeps_its_points_and_resumes(stop, tmp_path, monkeypatch):
    words = ["sweep", "mlp", "--dim", "batch=1:30", "--csv", "out.csv"]
    (tmp_path / "out.csv").write_text("earlier results")
    process = subprocess.Popen([sys.executable, "-m", "ipusim", *words, "--workers", "2"], stderr=subprocess.PIPE)
    while sum(path.read_text().count("\n") for path in tmp_path.glob("*.partial")) < 3:
        assert process.poll() is None
        time.sleep(0.005)
    process.send_signal(stop)
    # This returns only once the workers, which share the pipe, have gone too.
    assert b"Traceback" not in process.communicate(timeout=60)[1]
    assert (tmp_path / "out.csv").read_text() == "earlier results"
    [journal] = tmp_path.glob("*.partial")
    kept = journal.read_text().count("\n")

    run = counting_points(monkeypatch)
    assert f"Resumed: {kept} of 30" in ipusim_command(*words, "--workers", 1).err
    assert 0 < len(run) == 30 - kept
    assert not journal.exists()
    assert list(pd.read_csv("out.csv")["cycles"]) == [
        row["cycles"] for row in ipusim.sweep("mlp", dims={"batch": range(1, 31)}, workers=1)
    ]


def test_a_journal_serves_only_the_same_points(tmp_path, monkeypatch):
    journal, run = tmp_path / "journal", counting_points(monkeypatch)
    first = ipusim.sweep(MODEL, "tiny", memory_proportion=[0.1, 0.2, 0.3], resume=journal)
    journal.write_text(journal.read_text()[:-9])
    assert ipusim.sweep(MODEL, "tiny", memory_proportion=[0.1, 0.2, 0.3], resume=journal) == first
    assert len(run) == 4
    ipusim.sweep("matmul:256x512x128", "tiny", memory_proportion=0.1, resume=journal)
    ipusim.sweep(MODEL, "tiny", memory_proportion=0.1, figures={"clock_hz": 1e9}, resume=journal)
    assert len(run) == 6

    journal.write_text("my notes")
    with pytest.raises(ipusim.Error, match="not a sweep journal"):
        ipusim.sweep(MODEL, resume=journal)
    assert journal.read_text() == "my notes"


@pytest.mark.skipif(sys.platform != "linux", reason="the fault reaches the workers by forking")
def test_a_point_that_kills_its_worker_costs_one_row(monkeypatch):
    grid = {"dims": {"batch": range(1, 7)}, "memory_proportion": [0.2, 0.6]}
    expected, results = ipusim.sweep(MODEL, "tiny", workers=1, **grid), executors.results

    def fatal(profile):
        options = profile.program.options
        if (options.dims["batch"], options.memory_proportion["default"]) == (3, 0.6):
            os._exit(1)
        return results(profile)

    monkeypatch.setattr(executors, "results", fatal)
    rows = ipusim.sweep(MODEL, "tiny", workers=2, **grid)
    assert "worker died" in rows.pop(5)["error"]
    assert rows == expected[:5] + expected[6:]
