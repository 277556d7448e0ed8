import json

import pytest

import ipusim
from command_line import ipusim_command
from ipusim.studies.diff import diff
from oracles import Net


def mlp(**options):
    return ipusim.compile("mlp", ipusim.Device.load("mk2", tiles_per_ipu=32), dims={"batch": 256}, **options).profile()


def test_it_names_the_ops_and_the_memory_that_changed(tmp_path):
    before, after = mlp(), mlp(memory_proportion={"fc1.matmul": 0.03})
    before.save(tmp_path / "a.json")
    after.save(tmp_path / "b.json")
    difference = diff(before, after)
    assert difference.ops[0].name == "fc1.matmul"
    assert sum(op.cycles for op in difference.ops) == after.cycles - before.cycles
    out = ipusim_command("diff", tmp_path / "a.json", tmp_path / "b.json").out
    assert "fc1.matmul" in out and "fc0.matmul " not in out.partition("op(s) changed")[2]
    assert f"{before.max_tile_bytes:,}" in out and f"{after.max_tile_bytes:,}" in out
    assert "the same" in ipusim_command("diff", tmp_path / "a.json", tmp_path / "a.json").out


def test_a_bound_that_moves_no_plan_is_no_change():
    assert not diff(mlp(memory_proportion=0.95), mlp(memory_proportion=0.951))


def test_added_and_removed_ops_and_other_devices():
    profiles = []
    for last, device in ("Relu", "tiny"), ("Tanh", "mk1"):
        net = Net()
        net.op(last, net.op("Exp", net.input(8, 8)))
        profiles.append(ipusim.compile(net.model(), device).profile())
    difference = diff(*profiles)
    assert {op.name: (bool(op.before), bool(op.after)) for op in difference.ops}.items() >= {
        "relu1": (True, False),
        "tanh1": (False, True),
    }.items()
    assert difference.settings["device.name"] == ("tiny", "mk1") and difference.tiles_changed is None


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda data: data.update(schema_version=2), "schema_version 2"),
        (lambda data: data.pop("seconds"), "seconds"),
        (lambda data: data["ops"][0].update(cycles="many"), "ops.0.cycles"),
        (lambda data: data["memory"]["tile_bytes"].append([1]), "tile_bytes"),
        (dict.clear, "not an ipusim profile"),
    ],
)
def test_a_damaged_profile_is_refused(damage, named, tmp_path):
    damage(data := mlp().to_dict())
    (path := tmp_path / "a.json").write_text(json.dumps(data))
    done = ipusim_command("diff", path, path)
    assert done.status == 2 and named in done.err
