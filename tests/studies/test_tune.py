import itertools
import json
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest

import ipusim
import popart
from command_line import ipusim_command
from ipucompiler.sharding.placement import flowing_nodes
from ipusim.reports import tuning
from ipusim.studies.settings import Setup
from oracles import Net
from small_graphs import chain, combinations, exhaustive_cycles, tight_device


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def best_single_cycles(model, device, proportions, **options):
    profiles = (ipusim.compile(model, device, memory_proportion=p, **options).profile() for p in proportions)
    return min((profile.cycles for profile in profiles if profile.fits), default=None)


def squeezed(model, proportion, **options):
    """A Mk2 with just the memory for the plans that this proportion gives on a whole one."""
    needed = ipusim.compile(model, memory_proportion=proportion, **options).profile().max_tile_bytes
    return ipusim.Device.load("mk2", tile_bytes=int(1.02 * needed))


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("mlp", {"dims": {"batch": 512}}),
        ("matmul:1024x2048x512", {}),
        ("resnet18", {"dims": {"batch": 8}}),
        ("bert-base", {"dims": {"batch": 4}}),
        ("bert-large", {"precision": "fp16"}),
    ],
)
def test_never_slower_than_the_best_single_proportion(model, options):
    device = squeezed(model, 0.15, **options)
    tuned = ipusim.tune(model, device, **options)
    # Off the grid that tune itself tries.
    single = best_single_cycles(model, device, np.arange(0.16, 1, 0.17).tolist(), **options)
    assert single is not None
    assert tuned.profile.fits and tuned.profile.cycles <= single


def test_beats_every_single_proportion_on_resnet50():
    options = {"dims": {"batch": 16}}
    device = squeezed("resnet50", 0.2, **options)
    tuned = ipusim.tune("resnet50", device, **options)
    single = best_single_cycles("resnet50", device, [p / 20 for p in range(4, 21)], **options)
    assert tuned.profile.fits
    assert single is None or tuned.profile.cycles < single


def test_small_graphs_come_within_two_percent_of_exhaustive_search():
    cases = (
        (chain(seed), tiles, share)
        for seed in itertools.count()
        for tiles, share in [((4, 8, 16)[seed % 3], (0.7, 0.8, 0.9)[seed // 3 % 3])]
    )
    devices = ((model, tight_device(model, tiles, share)) for model, tiles, share in cases)
    gains = 0
    for model, device in itertools.islice((case for case in devices if 10 < len(combinations(*case)) < 200), 10):
        tuned, least = ipusim.tune(model, device), exhaustive_cycles(model, device)
        assert least is None or (tuned.profile.fits and tuned.profile.cycles <= 1.02 * least)
        gains += tuned.profile.fits and (not tuned.single.fits or tuned.profile.cycles < tuned.single.cycles)
    assert gains


def test_it_picks_the_batch_size_with_the_most_samples_a_second():
    sizes, device = [1, 4, 12, 16, 64], ipusim.Device.load("mk2", tiles_per_ipu=16)
    tuned = ipusim.tune("matmul:256x512x384", device, dims={"batch": sizes})
    rows = ipusim.sweep(
        "matmul:256x512x384", device, dims={"batch": sizes}, memory_proportion=[0.1, 0.3, 0.6, 1.0], workers=1
    )
    assert not any(row["fits"] for row in rows if row["batch"] == 64)
    assert tuned.profile.fits
    assert tuned.chosen["batch"] / tuned.profile.seconds >= max(
        row["samples_per_second"] for row in rows if row["fits"]
    )


def deep_net(layers, rows, width):
    net = Net()
    x = net.input(rows, width)
    for layer in range(layers):
        x = net.op("Tanh", net.op("MatMul", x, net.weight(width, width * (1 + (layer == layers - 1)))))
    return net.model()


def test_it_recomputes_only_when_that_is_what_fits():
    model, options = deep_net(25, 2048, 16), {"train": "sgd"}
    plain, lean = (
        ipusim.compile(model, "tiny", recompute=on, **options).profile().max_tile_bytes for on in (False, True)
    )
    for tile_bytes, recompute in (2 * plain, False), ((plain + 3 * lean) // 4, True):
        tuned = ipusim.tune(model, "tiny", figures={"tile_bytes": tile_bytes}, recompute=[False, True], **options)
        assert tuned.profile.fits and tuned.chosen == {"recompute": recompute}
    tuned.save("s.toml")
    assert Setup.load("s.toml").compile(model).profile() == tuned.profile


def test_it_moves_bad_cuts_to_the_best_ones():
    model, device = deep_net(6, 64, 64), ipusim.Device.load("tiny", num_ipus=3)
    options = {"pipeline": True, "iterations": 16}
    nodes = [node.name for node in flowing_nodes(ipusim.compile(model, "tiny").graph)]
    by_cuts = {
        cuts: ipusim.compile(model, device, cuts=cuts, **options).profile().cycles
        for cuts in itertools.combinations(nodes[1:], 2)
    }
    worst = max(by_cuts, key=by_cuts.get)
    assert ipusim.tune(model, device, cuts=worst, **options).options["cuts"] == worst
    tuned = ipusim.tune(model, device, cuts=worst, move_cuts=True, **options)
    assert tuned.profile.cycles <= 1.02 * min(by_cuts.values())
    tuned.save("s.toml")
    assert Setup.load("s.toml").compile(model).profile() == tuned.profile


@pytest.fixture(scope="module")
def uneven():
    """A small graph on which the ops need different proportions."""
    for seed in range(100):
        model = chain(seed)
        tuned = ipusim.tune(model, tight_device(model, 8, 0.7))
        if tuned.profile.fits and len(tuned.options["memory_proportion"]) > 1:
            return model, tuned
    return pytest.fail("no graph needs a proportion for each op")


def test_run_replays_saved_settings_from_any_folder(uneven, tmp_path, monkeypatch):
    model, tuned = uneven
    onnx.save(model, "model.onnx")
    code = "\n".join(f"{name} = 0" for name in type(tuned.executable.device.code).model_fields)
    Path("chip.toml").write_text(f'extends = "mk2"\ntile_bytes = {tuned.executable.device.tile_bytes}\n[code]\n{code}')
    Path("saved").mkdir()
    done = ipusim_command("tune", "model.onnx", "--device", "chip.toml", "--tiles-per-ipu", 8, "--save", "saved/s.toml")
    assert done.status == 0 and f"{tuned.profile.cycles:,}" in done.out
    assert tomllib.loads(Path("saved/s.toml").read_text())["format_version"] == 1

    monkeypatch.chdir(tmp_path / "saved")
    replay = ["run", "../model.onnx", "--settings", "s.toml", "--json", "-"]
    assert json.loads(ipusim_command(*replay).out)["ops"] == tuned.profile.data["ops"]
    assert json.loads(ipusim_command(*replay, "--tiles-per-ipu", 6).out)["device"]["tiles_per_ipu"] == 6


def test_the_popart_lines_give_the_tuned_plans(uneven):
    model, tuned = uneven
    names = {"popart": popart, "opts": popart.SessionOptions(), "builder": popart.Builder(model.SerializeToString())}
    exec("\n".join(tuning.popart_lines(tuned)), names)
    default = float(names["opts"].matmulOptions["availableMemoryProportion"])
    annotated = ipusim.compile(names["builder"].getModelProto(), tuned.executable.device, memory_proportion=default)
    assert annotated.profile().cycles == tuned.profile.cycles
    compile("\n".join(tuning.poptorch_lines(tuned)), "poptorch lines", "exec")


def test_nothing_fits():
    done = ipusim_command("tune", "mlp", "--device", "tiny", "--save", "s.toml")
    assert done.status == 3 and "Nothing" in done.out
    assert ipusim_command("run", "mlp", "--settings", "s.toml").status == 3


def test_a_model_without_plans():
    net = Net()
    net.op("Relu", net.input(4, 4))
    assert ipusim.tune(net.model(), "tiny").options == {"memory_proportion": {"default": 0.6}}


def test_dotted_names_need_no_quotes():
    Path("s.toml").write_text("format_version = 1\n[options.memory_proportion]\nfc0.matmul = 0.25")
    profile = json.loads(ipusim_command("run", "mlp", "--settings", "s.toml", "--json", "-").out)
    assert [op["plan"]["memory_proportion"] for op in profile["ops"] if op["plan"]] == [0.25, 0.6, 0.6]


@pytest.mark.parametrize("command", ["run", "sweep", "explain", "tune"])
@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("format_version = 1\n[options.memory_proportion]\nconv9 = 0.2", "'conv9'"),
        ("format_version = 2", "format_version 2"),
        ("[options]", "not a settings file"),
        ("format_version = 1\n[options]\nmemory_proportion = 7", "(0, 1]"),
        ("format_version = 1\n[options]\npartial = 'half'", "'partials'"),
        ("format_version = 1\noptions = 3", "options"),
        ("format_version = ", "not valid TOML"),
    ],
)
def test_bad_settings_are_refused_by_name(command, text, named):
    Path("s.toml").write_text(text)
    done = ipusim_command(command, "mlp", "--settings", "s.toml")
    assert done.status == 2 and named in done.err
