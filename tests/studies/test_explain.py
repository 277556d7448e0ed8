import re
import shlex

import onnx
import pytest

import ipusim
from command_line import ipusim_command
from oracles import Net

MODEL, TILES = "matmul:512x1024x256", 16


def test_the_plan_changes_exactly_at_the_proportions_shown():
    out = ipusim_command("explain", MODEL, "--tiles-per-ipu", TILES, "--op", "matmul").out
    rows = re.findall(r"^(\*?) +(0\.\d{6}) +([\d,]+) +([\d,]+)", out, re.MULTILINE)
    device = ipusim.Device.load("mk2", tiles_per_ipu=TILES)

    def planned(proportion):
        [op] = [
            op for op in ipusim.compile(MODEL, device, memory_proportion=proportion).profile().data["ops"] if op["plan"]
        ]
        return f"{op['temp_bytes']:,}", f"{op['plan']['estimated_cycles']:,}", op["plan"]["budget_relaxed"]

    assert len(rows) > 3
    for at, (_, proportion, temp_bytes, cycles) in enumerate(rows):
        assert planned(float(proportion)) == (temp_bytes, cycles, False)
        below = planned(float(proportion) - 1e-6)
        assert below[:2] == rows[at - 1][2:] if at else below[2]
    assert [row[2:] for row in rows if row[0]] == [planned(0.6)[:2]]
    assert "|##|" in out and "is the chosen plan" in out


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--tiles-per-ipu", 16, "--dim", "batch=1024"], "--dim batch="),
        (["--tiles-per-ipu", 10], "--precision fp16"),
        (["--tiles-per-ipu", 10], "--num-ipus 2"),
        (["--tiles-per-ipu", 4], "--precision fp16 --num-ipus 2"),
    ],
)
def test_every_remedy_really_fits(flags, expected, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    assert ipusim_command("run", "mlp", *flags).status == 3
    out = ipusim_command("explain", "mlp", *flags).out
    fitting, _, rest = out.partition("Fits with")[2].partition("Planned ops")[0].partition("Still too large")
    assert expected in fitting
    for table, status in (fitting, 0), (rest, 3):
        for how in re.findall(r"  (--.*?)  ", table):
            assert ipusim_command("run", "mlp", *flags, *shlex.split(how)).status == status


def test_a_hopeless_model_gets_no_remedy():
    assert "None of the changes" in ipusim_command("explain", "matmul:8x65536x65536", "--device", "tiny").out


def test_ops_without_plans_and_unknown_ops():
    assert "no plan" in ipusim_command("explain", "mlp", "--op", "relu0").out
    done = ipusim_command("explain", "mlp", "--op", "fc0.matmull")
    assert done.status == 2 and "Did you mean 'fc0.matmul'" in done.err


def test_training_shows_the_gradients_too():
    out = ipusim_command("explain", "mlp", "--train", "sgd", "--dim", "batch=8", "--op", "fc1.matmul").out
    assert out.count("fc1.matmul (backward) (MatMul)") == 2


def test_names_stay_text(tmp_path):
    net = Net()
    net.op("MatMul", net.input(64, 64), net.weight(64, 64), name="[/red]:smile:\x1b[2J")
    onnx.save(net.model(), model := tmp_path / "m.onnx")
    for tiles in 4, 8:
        ipusim_command("run", model, "--tiles-per-ipu", tiles, "--json", tmp_path / f"{tiles}.json")
    for done in ipusim_command("explain", model), ipusim_command("diff", tmp_path / "4.json", tmp_path / "8.json"):
        assert "[/red]:smile:" in done.out and "\x1b" not in done.out
