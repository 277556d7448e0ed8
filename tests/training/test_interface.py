"""What gets trained, what can change afterwards, checkpoints, and bad input."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import ipusim
from command_line import ipusim_command
from oracles import Net, assert_match
from training.twins import cnn, mlp


def phases_of(executable, op_type):
    return [str(op.phase) for op in executable.graph.ops if op.type == op_type]


def test_a_lone_layer_has_three_products_and_one_update():
    step = ipusim.compile("matmul:32x64x48", "tiny", train="sgd")
    assert phases_of(step, "MatMul") == ["forward", "backward", "backward"]
    working = {op.type for op in step.graph.ops} - {"Reshape", "Transpose", "Identity", "Keep", "Assign"}
    assert working == {"MatMul", "Rearrange", "ScaledAdd"}
    assert list(step.outputs) == ["y"]


def test_a_lone_embedding_has_no_gradient_for_its_indices():
    net = Net()
    net.op("Gather", net.weight(9, 4), net.feed([1, 1, 7]))
    assert phases_of(ipusim.compile(net.model(), "tiny", train="sgd"), "ScatterAdd") == ["backward"]


def test_a_network_computes_no_gradient_for_its_input():
    assert phases_of(ipusim.compile("mlp", "tiny", train="sgd"), "MatMul").count("backward") == 5


def test_the_stand_in_loss_is_half_the_sum_of_squares():
    step = ipusim.compile("matmul:4x6x5", "tiny", train="sgd:learning_rate=0.1")
    x, w = Net().random(4, 6), step.variables["w"]
    step.run({"x": x})
    assert_match(dict(step.variables), {"w": w - np.float32(0.1) * x.T @ x @ w})


def test_an_inference_model_runs_batch_norm_as_in_training():
    net = Net()
    statistics = np.zeros(3, "f4"), np.ones(3, "f4")
    y = net.op("BatchNormalization", net.input(50, 3), np.ones(3, "f4"), np.zeros(3, "f4"), *statistics)
    step, x = ipusim.compile(net.model(), "tiny", train="sgd"), net.feeds["x0"]
    assert_match(step.run(net.feeds), {y: (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5)})
    assert step.training.weights == ["w0", "w1"]
    assert_match({"mean": step.variables["w2"]}, {"mean": 0.1 * x.mean(0)})


def test_settings_and_scalars_are_not_weights():
    net = Net()
    weight = net.weight(2, 1, 1)
    y = net.op("Mul", net.op("Mul", net.input(1, 2, 4, 4), weight), np.float32([0.5]))
    y = net.op("Resize", net.op("Add", y, np.float32(1)), "", np.float32([1, 1, 2, 2]))
    net.op("Clip", net.op("Pow", y, np.float32([2, 2, 2, 2, 2, 2, 2, 2])), np.float32(0), np.float32(6))
    assert ipusim.compile(net.model(), "tiny", train="sgd").training.weights == [weight]


def test_weights_that_are_only_shapes_are_trained():
    light = Path(onnx.__file__).parent / "backend/test/data/light/light_squeezenet.onnx"
    step = ipusim.compile(light, train="sgd")
    assert sum(step.variables.tensors[name].size for name in step.training.weights) == 1_235_496


def test_frozen_weights_stay_and_shorten_the_backward_pass():
    twin = mlp()
    step = twin.compile({"frozen": twin.trained[:4]})
    assert step.training.weights == twin.trained[4:]
    assert phases_of(step, "MatMul").count("backward") == 3


def test_buffers_are_updated_beside_the_weights():
    net = Net()
    count = net.constant(np.zeros(2, "f4"))
    following = net.op("Add", count, np.float32(1))
    net.op("Mul", net.op("Mul", net.input(2), net.weight(2)), following)
    step = ipusim.compile(net.model(), "tiny", train="adam", updates={count: following}, accumulate=3)
    step.run({"x0": np.ones((3, 2), "f4")})
    assert (step.variables[count].tolist(), step.variables["Step___"]) == ([3, 3], 1)


def test_gradient_ops_inherit_the_proportion():
    proportions = {"default": 0.5, "fc1.matmul": 0.11}
    rows = ipusim.compile("mlp", train="sgd", memory_proportion=proportions).profile().to_dict()["ops"]
    planned = {row["name"]: row["plan"]["memory_proportion"] for row in rows if row["plan"]}
    assert (planned["fc1.matmul (backward)"], planned["fc0.matmul (backward)"]) == (0.11, 0.5)


def test_the_command_line():
    words = "run", "mlp", "--train", "adam:learning_rate=0.01:amsgrad", "--accumulate", "4", "--recompute"
    status, out, _ = ipusim_command(*words, "--json", "-")
    profile = json.loads(out)
    assert (status, profile["micro_batches"]) == (0, 4)
    assert {row["phase"] for row in profile["ops"] if row["cycles"]} == {"forward", "backward", "update"}


def noisy(device="tiny", **options):
    net = Net()
    y = net.op("BatchNormalization", net.input(8, 5), *(net.weight(5) for _ in range(3)), np.ones(5, "f4"))
    net.op("MatMul", net.op("Dropout", y, np.float32(0.3)), net.weight(5, 3))
    return ipusim.compile(net.model(), device, **{"train": "adam", **options})


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"precision": "fp16", "stochastic_rounding": True},
        {"replicas": 2, "accumulate": 2, "train": "adam:shard_state"},
        {"replicas": 2, "accumulate": 2, "train": {"optimiser": "adam", "replica_groups": {"w5": {"size": 1}}}},
    ],
)
def test_a_resumed_run_ends_with_the_same_bits(tmp_path, options):
    device = ipusim.Device.load("tiny", num_ipus=options.get("replicas", 1))
    batches = Net().random(4, *[2, 2] * ("replicas" in options), 8, 5)
    first, resumed = noisy(device, **options), noisy(device, **options)
    first.training.set(learning_rate=0.03)
    for number, batch in enumerate(batches):
        if number == 2:
            first.training.save(tmp_path / "half way.npz")
        first.run({"x0": batch})
    resumed.training.load(tmp_path / "half way.npz")
    for batch in batches[2:]:
        resumed.run({"x0": batch})
    for name in first.variables:
        np.testing.assert_array_equal(resumed.variables.by_replica(name), first.variables.by_replica(name), name)


def test_a_checkpoint_moves_to_another_system(tmp_path):
    sharded, plain = noisy(ipusim.Device.load("tiny", num_ipus=2), replicas=2, train="adam:shard_state"), noisy()
    sharded.run({"x0": Net().random(2, 8, 5)})
    sharded.training.save(tmp_path / "saved")
    plain.training.load(tmp_path / "saved")
    assert_match(plain.training.read_state(), sharded.training.read_state())
    assert plain.variables["SecondMoment___w5"].min() > 0


def snapshot(step):
    return {name: value.tobytes() for name, value in step.variables.items()}, step.training.settings, step.random_state


def test_a_bad_checkpoint_changes_nothing(tmp_path):
    step, other, path = noisy(), noisy(), tmp_path / "saved.npz"
    other.training.set(learning_rate=0.5)
    other.run({"x0": Net().random(8, 5)})
    other.training.save(path)
    good, whole, before = dict(np.load(path)), path.read_bytes(), snapshot(step)
    header = next(iter(good))
    later = np.frombuffer(good[header].tobytes().replace(b'"version": 1', b'"version": 2'), "u1")
    for arrays, message in [
        (good | {"Step___": np.zeros(3, "f4")}, "Step___"),
        (good | {"extra": np.zeros(1)}, "only it has the variable 'extra'"),
        (good | {header: later}, "has version 2"),
        ({"x": np.zeros(1)}, "is not a checkpoint"),
    ]:
        np.savez(path, **arrays)
        with pytest.raises(ipusim.Error, match=message):
            step.training.load(path)
    path.write_bytes(whole[: len(whole) // 2])
    with pytest.raises(ipusim.Error, match=r"saved\.npz"):
        step.training.load(path)
    noisy(train="lamb").training.save(path)
    with pytest.raises(ipusim.Error, match="trained with 'lamb', not 'adam'"):
        step.training.load(path)
    assert snapshot(step) == before


def test_a_failed_save_leaves_the_old_checkpoint(tmp_path, monkeypatch):
    step, path = noisy(), tmp_path / "saved.npz"
    step.training.save(path)
    before, open_entry = path.read_bytes(), zipfile.ZipFile.open

    def fill_up(archive, *arguments, **keywords):
        if len(archive.infolist()) == 3:
            raise OSError(28, "No space left on device")
        return open_entry(archive, *arguments, **keywords)

    monkeypatch.setattr(zipfile.ZipFile, "open", fill_up)
    with pytest.raises(ipusim.Error, match="No space left"):
        step.training.save(path)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])


def test_a_failed_step_leaves_the_weights():
    twin = cnn()
    step, batches = twin.compile({"optimiser": "adam"}, iterations=3), twin.batches(3)
    before, batches["x1"][2, 0] = snapshot(step), 1000
    with pytest.raises(ipusim.Error, match="index"):
        step.run(batches)
    assert snapshot(step) == before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"optimiser": "adam"}, "optimiser cannot change from 'sgd' to 'adam'"),
        ({"momentum": 0.9}, "momentum of 'w0' cannot change from 0 to 0.9.*adjustable"),
        ({"max_gradient_norm": 1}, "clipped"),
        ({"groups": [{"weights": ["w00"]}]}, "'w00' is not among the trained weights. Did you mean 'w0'"),
        ({"weight_decay": float("nan")}, "weight_decay"),
    ],
)
def test_refused_changes_change_nothing(changes, message):
    twin = mlp()
    step, untouched = twin.compile({}), twin.compile({})
    with pytest.raises(ipusim.Error, match=message):
        step.training.set(learning_rate=5, **changes)
    for each in step, untouched:
        each.run(twin.batches())
    assert snapshot(step) == snapshot(untouched)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train": "adamm"}, "no optimiser 'adamm'. Did you mean 'adam'"),
        ({"train": "adam:momentum=0.9"}, "momentum, which adam does not have"),
        ({"train": "adam:learning_rat=1"}, "Did you mean 'train.learning_rate'"),
        ({"train": "sgd:learning_rate=-1"}, "learning_rate cannot be"),
        ({"train": {"loss": "los"}}, "no tensor 'los' to serve as the loss"),
        ({"train": {"loss": "x1"}}, "'x1' holds int64"),
        ({"train": {"loss": "x0"}}, "nothing to train: 'x0' depends on no trained weight"),
        ({"train": {"weights": ["x0"]}}, "no weight 'x0'"),
        ({"train": {"groups": [{"weights": ["w0"]}] * 2}}, "'w0' in more than one group"),
        ({"train": "sgd:loss_scaling=1e6", "precision": "fp16"}, "cannot hold a loss_scaling"),
        ({"train": "sgd", "outputs": ["Gradient___nothing"]}, "no tensor 'nothing'"),
        ({"outputs": ["Gradient___w0"]}, "only a training step"),
        ({"recompute": True}, "only a training step"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(ipusim.Error, match=message):
        ipusim.compile(mlp().model, "tiny", **options)


def test_an_op_without_a_gradient_is_named_only_if_it_is_on_the_path():
    net = Net()
    weight = net.weight(3, 3)
    net.op("Mul", net.op("Det", net.op("Mul", net.input(3, 3), weight), name="volume"), net.weight(1, 2))
    with pytest.raises(ipusim.Error, match=r"node 'volume' \(Det\) .* has no gradient"):
        ipusim.compile(net.model(), "tiny", train="sgd")
    assert ipusim.compile(net.model(), "tiny", train={"frozen": [weight], "input_gradients": False}).training.weights


def test_autodiff_can_be_the_first_import():
    subprocess.run([sys.executable, "-c", "import ipucompiler.training.autodiff"], check=True)
