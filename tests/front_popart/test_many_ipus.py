"""Virtual graphs, pipelines, phases and replicas through popart, against torch on one device."""

import json

import numpy as np
import pytest
import torch

import ipusim
import popart
from front_popart.driving import assert_same, build, floats, model_device, new_session, prepared, read_weights, step
from front_popart.network import WEIGHTS, Network, assert_weights, data, gradients, torch_losses, torch_weights
from front_popart.test_training import ops_of

Mode, Group, Return = popart.VirtualGraphMode, popart.CommGroupType, popart.AnchorReturnType
NET, MANUAL = Network(), {"virtualGraphMode": Mode.Manual}
PIPELINE = MANUAL | {"enablePipelining": True}
OFF_CHIP = popart.TensorLocationSettings(popart.TensorStorage.OffChip)
SHARDED = popart.TensorLocationSettings(popart.TensorLocation(popart.ReplicatedTensorSharding.On), 2, 2)


def replicas(count):
    return {"enableReplicatedGraphs": True, "replicatedGraphCount": count}


def accumulation(factor):
    return {"enableGradientAccumulation": True, "accumulationFactor": factor}


# The number of IPUs, the options, and ops that show that they have worked.
SYSTEMS = {
    "off": (3, {}, set()),
    "manual": (3, MANUAL, {"IpuCopy"}),
    "auto": (3, {"virtualGraphMode": Mode.Auto}, {"IpuCopy"}),
    "pipelined": (3, PIPELINE, {"IpuCopy"}),
    "auto pipelined": (2, PIPELINE | {"virtualGraphMode": Mode.Auto}, {"IpuCopy"}),
    "phased": (
        3,
        {"virtualGraphMode": Mode.ExecutionPhases, "weightTensorLocationSettings": OFF_CHIP},
        {"IpuCopy", "RemoteLoad"},
    ),
    "one weight off the chip": (1, {"tensorLocationSettingsOverride": {"w1": OFF_CHIP.location}}, {"RemoteLoad"}),
    "io tiles": (1, {"numIOTiles": 1}, set()),
    "io tiles meant for whole chips": (1, {"numIOTiles": 32}, set()),
    "replicated": (2, replicas(2), set()),
    "replicated pipelines": (6, PIPELINE | replicas(2), {"IpuCopy"}),
}
TRAINING_SYSTEMS = SYSTEMS | {
    "accumulated pipeline": (3, PIPELINE | accumulation(5), {"IpuCopy", "Stash", "RestoreInplace"}),
    "recomputed pipeline": (
        3,
        PIPELINE | accumulation(5) | {"autoRecomputation": popart.RecomputationType.Pipeline},
        {"IpuCopy", "Stash"},
    ),
    "everything": (6, PIPELINE | accumulation(5) | replicas(2), {"IpuCopy", "Stash", "ReplicatedAllReduce"}),
    "sharded state": (
        2,
        replicas(2) | {"optimizerStateTensorLocationSettings": SHARDED},
        {"ReplicatedReduceScatter", "ReplicatedAllGather"},
    ),
    "state off the chip": (1, {"optimizerStateTensorLocationSettings": OFF_CHIP}, {"RemoteLoad", "RemoteStore"}),
    "accumulators off the chip": (1, accumulation(2) | {"accumulatorTensorLocationSettings": OFF_CHIP}, {"RemoteLoad"}),
}


def assert_has_ops(session, wanted):
    found = {op["type"] for op in ops_of(session)}
    assert wanted <= found and ("IpuCopy" in found) == ("IpuCopy" in wanted)


@pytest.mark.parametrize(("ipus", "options", "ops"), SYSTEMS.values(), ids=SYSTEMS)
def test_inference(ipus, options, ops):
    session = prepared(NET.builder, [NET.loss], batches=3, device=model_device(numIPUs=ipus), **options)
    feed = data(3, *[2] * (session.replicationFactor > 1))
    assert_same(step(session, feed).values(), [torch_losses(torch_weights(), feed).detach()])
    assert_has_ops(session, ops)


@pytest.mark.parametrize(("ipus", "options", "ops"), TRAINING_SYSTEMS.values(), ids=TRAINING_SYSTEMS)
def test_training(ipus, options, ops):
    optimizer = popart.Adam({"defaultLearningRate": (0.01, True), "defaultEps": (0.1, True)})
    settings = {"batches": 5, "device": model_device(numIPUs=ipus), "loss": NET.loss, "optimizer": optimizer}
    session = prepared(NET.builder, [NET.loss, "w0"], **settings, **options)
    feed = data(5, session.accumulationFactor, session.replicationFactor)
    losses, weights = step(session, feed)[NET.loss], torch_weights()
    reference = torch.optim.Adam(weights.values(), 0.01, eps=0.1)
    for batch in range(5):
        reference.zero_grad()
        (expected := torch_losses(weights, {name: array[batch] for name, array in feed.items()})).sum().backward()
        reference.step()
        assert_same([losses[batch]], [expected.detach().squeeze()])
    assert_weights(read_weights(session, WEIGHTS), weights)
    assert_same([read_weights(session, ["Accl1___w1"])["Accl1___w1"]], [reference.state[weights["w1"]]["exp_avg"]])
    assert_has_ops(session, ops)
    [run] = session.getReport().execution.runs
    assert all(len(each.ipus) == ipus for each in run.steps) and any(each.ipus[0].cycles for each in run.steps)


@pytest.mark.parametrize("reduction", [popart.ReductionType.Sum, popart.ReductionType.Mean])
@pytest.mark.parametrize("factor", [1, 3])
def test_combined_momentum_across_replicas(reduction, factor):
    options = replicas(2) | accumulation(factor) | {"accumulationAndReplicationReductionType": reduction}
    optimizer = popart.SGD({"defaultMomentum": (0.5, True), "defaultWeightDecay": (0.1, True)})
    session = prepared(NET.builder, [], device=model_device(numIPUs=2), loss=NET.loss, optimizer=optimizer, **options)
    weights = torch_weights()
    reference = torch.optim.SGD(weights.values(), 0.1, momentum=0.5, weight_decay=0.1)
    for seed in range(3):
        step(session, feed := data(factor, 2, seed=seed))
        reference.zero_grad()
        getattr(torch_losses(weights, feed), reduction.name.lower())().backward()
        reference.step()
    assert_weights(read_weights(session, WEIGHTS), weights)


@pytest.mark.parametrize(
    ("kind", "select"),
    [
        (Return("All"), lambda x: x),
        (Return("EveryN", 2), lambda x: x[1::2]),
        (Return("EveryN", 4), lambda x: x[3]),
        (Return("Final"), lambda x: x[-1, -1]),
        (Return("Sum"), lambda x: x.sum(axis=(0, 1))),
    ],
)
def test_anchors_have_axes_for_batches_accumulation_and_replicas(kind, select):
    settings = {"batches": 4, "device": model_device(numIPUs=2), "loss": NET.loss}
    session = prepared(NET.builder, {"x": kind}, **settings, **accumulation(3), **replicas(2))
    assert_same(step(session, feed := data(4, 3, 2)).values(), [select(feed["x"])])


def test_stages_may_return_to_an_ipu_and_a_stash_restores_the_activation():
    net = Network(ipus=(0, 1, 0))
    anchors = [net.layers[1], popart.reservedRestoredPrefix() + net.layers[1]]
    session = prepared(
        net.builder, anchors, device=model_device(numIPUs=2), loss=net.loss, **PIPELINE, **accumulation(5)
    )
    found = step(session, data(5))
    assert_same(found.values(), 2 * [np.tanh(data(5)["x"] @ WEIGHTS["w0"])])
    assert_weights(
        read_weights(session, WEIGHTS), {x: WEIGHTS[x] - 0.1 * g for x, g in gradients(WEIGHTS, data(5)).items()}
    )
    places = {
        (op["attributes"]["__pipeline_stage"], op["attributes"]["__ipu_number"])
        for op in ops_of(session)
        if op["type"] == "MatMul"
    }
    assert places == set(zip("01234", "01010", strict=True))


def test_anchoring_gradients_moves_no_op():
    anchors, patterns = [f"Gradient___{name}" for name in WEIGHTS], popart.Patterns(popart.PatternsLevel.Minimal)
    settings = {"device": model_device(numIPUs=3), "patterns": patterns, "loss": NET.loss}
    ops = ops_of(new_session(NET.builder, anchors, **settings, **PIPELINE, **accumulation(5)))
    assert "".join(op["attributes"]["__ipu_number"] for op in ops if op["type"] == "MatMul") == "01222110"


@pytest.mark.parametrize("mode", [popart.VirtualGraphMode.Manual, popart.VirtualGraphMode.Auto])
def test_the_gradient_of_a_loss_that_nothing_reads_starts_on_the_last_ipu(mode):
    options = PIPELINE | accumulation(5) | {"virtualGraphMode": mode}
    ops = ops_of(new_session(NET.builder, [], device=model_device(numIPUs=3), loss=NET.loss, **options))
    assert {op["attributes"]["__ipu_number"] for op in ops if op["type"] == "NllGrad"} == {"2"}


def test_a_weight_that_only_its_update_reads_stays_on_its_ipu():
    builder = popart.Builder()
    x, (scale, bias) = builder.addInputTensor("FLOAT", [4]), map(builder.addInitializedInputTensor, floats(2, 4))
    with builder.virtualGraph(0):
        scaled = builder.aiOnnx.mul([x, scale])
    with builder.virtualGraph(1):
        loss = builder.aiGraphcore.identityloss([builder.aiOnnx.add([builder.aiOnnx.sin([scaled]), bias])])
    ops = ops_of(new_session(builder, [], batches=3, device=model_device(numIPUs=2), loss=loss, **PIPELINE))
    updates = {op["name"]: op["attributes"]["__ipu_number"] for op in ops if op["type"] == "SGD0VarUpdate"}
    assert updates == {scale: "0", bias: "1"}


def test_activations_off_the_chip_trade_time_for_memory():
    def make(builder, ids):
        for _ in range(8):
            ids = [
                builder.aiOnnx.tanh([builder.aiOnnx.matmul([*ids, builder.addInitializedInputTensor(floats(8, 8))])])
            ]
        return builder.aiGraphcore.l1loss(ids, 1.0)

    builder, [loss], feed = build(make, floats(512, 8))
    on, off = (prepared(builder, [], loss=loss, **x) for x in ({}, {"activationTensorLocationSettings": OFF_CHIP}))
    for session in (on, off):
        step(session, feed)
    assert_same(*(read_weights(session, builder.getTrainableTensorIds()).values() for session in (on, off)))
    before, after = (session.getReport().profile for session in (on, off))
    assert after.cycles > before.cycles
    assert after.data["memory"]["max_tile_bytes"] < 0.7 * before.data["memory"]["max_tile_bytes"]


def test_variable_settings_list_their_groups():
    settings = popart.VariableSettings(popart.CommGroup(popart.CommGroupType.Orthogonal, 2))
    assert settings.groups(6) == [[0, 3], [1, 4], [2, 5]]
    assert settings.shapeOnHost([5], 6) == [3, 5] and settings.shapeOnReplica([3, 5], 6, "w") == [5]


def test_a_recomputing_pipeline_stashes_only_the_inputs_of_its_stages():
    options = PIPELINE | accumulation(5) | {"autoRecomputation": popart.RecomputationType.Pipeline}
    ops = ops_of(new_session(NET.builder, [], device=model_device(numIPUs=3), loss=NET.loss, **options))
    assert [op["outputs"][0]["name"] for op in ops if op["type"] == "Stash"] == ["Stashed___x", "Stashed___Tanh:0_c1"]


def test_a_pipeline_that_never_drains_is_a_real_plan():
    train = {"optimiser": "adam", "loss": NET.loss}
    options = {"train": train, "pipeline": True, "iterations": 5, "outputs": [NET.loss]}
    runs = [
        ipusim.compile(NET.builder.getModelProto(), model_device(numIPUs=3).device, **options).run(
            data(5), tile_exact=exact
        )
        for exact in (False, True)
    ]
    assert_same(runs[1].values(), runs[0].values())


def test_streams_through_io_tiles():
    builder, overlap = popart.Builder(), (popart.TileSet.IO, popart.ExchangeStrategy.OverlapInnerLoop)
    x = builder.addInputTensor("FLOAT", [64, 64], popart.InputSettings(*overlap))
    anchors = {builder.aiOnnx.matmul([x, x]): Return("All", *overlap)}
    cycles = [
        prepared(builder, anchors, batches=50, device=model_device(tilesPerIPU=32), numIOTiles=count)
        .getReport()
        .profile.cycles
        for count in (0, 8)
    ]
    assert cycles[1] < cycles[0]


def test_options_without_effect_change_no_weight_and_are_listed():
    options = {
        "explicitRecomputation": True,
        "batchSerializationSettings": popart.BatchSerializationSettings(2),
        "executionPhaseSettings": popart.ExecutionPhaseSettings(3),
        "replicatedGraphCount": 2,
    }
    step(session := prepared(NET.builder, [], loss=NET.loss, **options), data())
    assert_weights(
        read_weights(session, WEIGHTS), {x: WEIGHTS[x] - 0.1 * g for x, g in gradients(WEIGHTS, data()).items()}
    )
    assert all(name in session.getSummaryReport() for name in options)


def test_the_forward_only_program_changes_no_weight():
    options = PIPELINE | accumulation(5) | {"createImplicitPipeliningFwdOnlyProgram": True}
    session = prepared(NET.builder, [NET.loss], device=model_device(numIPUs=3), loss=NET.loss, **options)
    session.run("implicitPipeliningFwdOnly", popart.PyStepIO(data(5), anchors := session.initAnchorArrays()))
    assert_same(anchors.values(), [torch_losses(torch_weights(), data(5)).detach()])
    np.testing.assert_equal(read_weights(session, WEIGHTS), WEIGHTS)


def test_a_callee_runs_where_it_is_called():
    def make(builder, ids):
        callee = builder.createSubgraphBuilder()
        callee.addOutputTensor(callee.aiOnnx.sin([callee.addUntypedInputTensor()]))
        for ipu in (1, 0):
            with builder.virtualGraph(ipu):
                ids = builder.aiGraphcore.call(ids, 1, callee)
        return ids

    builder, outputs, _ = build(make, floats(4))
    ops = ops_of(new_session(builder, outputs, device=model_device(numIPUs=2), **MANUAL))
    assert [(op["type"][:3], op["attributes"]["__ipu_number"]) for op in ops] == [
        ("Sin", "1"),
        ("Ipu", "1"),
        ("Sin", "0"),
    ]


VALUES = floats(4, 3)


@pytest.mark.parametrize(
    ("method", "args", "expected"),
    [
        ("replicatedallreduce", [], [VALUES.sum(axis=0)] * 4),
        ("replicatedallreduce", [popart.CollectiveOperator.Max], [VALUES.max(axis=0)] * 4),
        ("replicatedallreduce", [None, popart.CommGroup(Group.Consecutive, 2)], VALUES + VALUES[[1, 0, 3, 2]]),
        ("replicatedallreduce", [None, popart.CommGroup(Group.Orthogonal, 2)], VALUES + VALUES[[2, 3, 0, 1]]),
        ("replicatedallreduce", [None, popart.CommGroup(Group.Ungrouped, 0)], VALUES),
        ("replicatedreducescatter", [], np.pad(VALUES.sum(axis=0), (0, 1))[:, None]),
        ("replicatedallgather", [], [VALUES.ravel()] * 4),
    ],
)
def test_collectives(method, args, expected):
    builder, [y], _ = build(lambda b, ids: getattr(b.aiGraphcore, method)(ids, *args), VALUES[0])
    session = prepared(builder, [y], device=model_device(numIPUs=4), **replicas(4))
    assert_same(step(session, {"input": VALUES}).values(), [expected])


@pytest.mark.parametrize(("method", "times"), [("allreduce", 2), ("reducescatter", 1), ("allgather", 2)])
def test_the_gradients_of_collectives(method, times):
    def make(builder, ids):
        joined = getattr(builder.aiGraphcore, f"replicated{method}")(ids)
        return builder.aiOnnx.reducesumsquare([joined], keepdims=0)

    builder, [loss], _ = build(make, VALUES[0])
    session = prepared(builder, ["Gradient___input"], device=model_device(numIPUs=2), loss=loss, **replicas(2))
    joined = VALUES[:2] if method == "allgather" else np.stack([VALUES[:2].sum(axis=0)] * 2)
    assert_same(step(session, {"input": VALUES[:2]}).values(), [2 * times * joined])


@pytest.mark.parametrize(("group", "members"), [(Group.Consecutive, [0, 0, 1, 1]), (Group.Orthogonal, [0, 1, 0, 1])])
@pytest.mark.parametrize("every_replica", [False, True])
def test_groups_of_replicas_train_their_own_weights(group, members, every_replica):
    builder, start = popart.Builder(), floats(2, 3)
    settings = popart.VariableSettings(popart.CommGroup(group, 2), popart.VariableRetrievalMode(2 * every_replica))
    w, x = builder.addInitializedInputTensor(start, settings, "w"), builder.addInputTensor("FLOAT", [3], "x")
    loss = builder.aiGraphcore.identityloss([y := builder.aiOnnx.mul([w, x])], popart.ReductionType.Sum)
    session = prepared(builder, [y], device=model_device(numIPUs=4), loss=loss, **replicas(4))
    assert_same(step(session, {x: VALUES}).values(), [start[members] * VALUES])
    expected = start - 0.1 * np.stack([VALUES[np.equal(members, at)].sum(axis=0) for at in range(2)])
    expected = expected[members] if every_replica else expected
    session.weightsToHost()
    session.readWeights(popart.PyWeightsIO({w: (found := np.empty_like(expected))}))
    assert_same([found], [expected])


def test_groups_of_replicas_keep_their_own_state_in_a_saved_model(tmp_path):
    builder, start = popart.Builder(), floats(2, 3)
    w = builder.addInitializedInputTensor(start, popart.VariableSettings(popart.CommGroup(Group.Ungrouped, 0)), "w")
    loss = builder.aiOnnx.reducesum([builder.aiOnnx.mul([w, builder.addInputTensor("FLOAT", [3], "x")])])
    optimizer = popart.SGD({"defaultMomentum": (0.5, True)})
    for _ in range(2):
        session = prepared(builder, [], device=model_device(numIPUs=2), loss=loss, optimizer=optimizer, **replicas(2))
        step(session, {"x": VALUES[:2]})
        session.modelToHost(tmp_path / "model.onnx")
        builder = popart.Builder(tmp_path / "model.onnx")
    session.readWeights(popart.PyWeightsIO({w: (found := np.empty_like(start))}))
    assert_same([found], [start - 0.25 * VALUES[:2]])


def test_a_broadcast_input_is_given_once_for_all_replicas():
    builder = popart.Builder()
    shared = builder.addInputTensor("FLOAT", [3], popart.InputSettings(popart.ReplicatedStreamMode.Broadcast), "shared")
    y = builder.aiOnnx.add([shared, builder.addInputTensor("FLOAT", [3], "own")])
    session = prepared(builder, [y], batches=2, device=model_device(numIPUs=2), **replicas(2))
    own = VALUES.reshape(2, 2, 3)
    assert_same(step(session, {shared: VALUES[:2], "own": own}).values(), [own + VALUES[:2, None]])


def test_the_profile_is_the_native_one_and_is_written(tmp_path, monkeypatch):
    monkeypatch.setenv("IPUSIM_REPORT", str(tmp_path))
    monkeypatch.setattr(popart.reporting, "_usages", [])
    options = PIPELINE | accumulation(5) | replicas(2)
    device = model_device(numIPUs=6)
    session = prepared(NET.builder, [NET.loss], batches=2, device=device, loss=NET.loss, **options)
    train = {"loss": NET.loss, "learning_rate": 0.1, "reduction": "sum", "accumulator_type": "weight"}
    keywords = {
        "train": train,
        "accumulate": 5,
        "iterations": 10,
        "replicas": 2,
        "pipeline": True,
        "outputs": [NET.loss],
    }
    native = ipusim.compile(NET.builder.getModelProto(), device.device, **keywords).profile().to_dict()
    assert session.getReport().profile.to_dict() == native == json.loads((tmp_path / "training-1.json").read_text())
    assert "backward" in (tmp_path / "training-1.html").read_text()


def with_an_unplaced_op():
    net = Network()
    net.builder.aiOnnx.neg([net.output])
    return net.builder


def flowing_backwards():
    net = Network()
    with net.builder.virtualGraph(0):
        net.builder.aiOnnx.neg([net.output])
    return net.builder


CLIPPED = popart.ConstSGD(0.1, clip_norm_settings=[popart.ClipNormSettings.clipAllWeights(1)])


@pytest.mark.parametrize(
    ("builder", "ipus", "settings", "message"),
    [
        (flowing_backwards(), 3, PIPELINE, "^Tensor Softmax:0 is consumed in an earlier pipeline stage"),
        (NET.builder, 3, PIPELINE | {"batches": 5, "loss": NET.loss, "optimizer": CLIPPED}, "Accumulate 5 or more"),
        (NET.builder, 2, MANUAL, "assigned to an invalid virtual graph 2. numIPUs = 2"),
        (NET.builder, 3, replicas(2), r"IPUs \(3\) must be a multiple of replicatedGraphCount \(2\)"),
        (NET.builder, 3, {"enablePipelining": True}, "^Pipelining requires the 'virtualGraphMode' session option"),
        (Network((0, 0, 0)).builder, 3, PIPELINE, "^Pipelining requires more than 1 IPU"),
        (NET.builder, 3, PIPELINE | {"batches": 2}, r"^For pipelining, depth \(batchesPerStep\) .*\(3\), but is 2"),
        (NET.builder, 3, PIPELINE | accumulation(4) | {"loss": NET.loss}, r"accumulation factor\) .*\(5\), but is 4"),
        (NET.builder, 16, {"virtualGraphMode": Mode.Auto}, "Couldn't find enough splits for 16 IPUs"),
        (with_an_unplaced_op(), 3, MANUAL, r"^Either all Ops .* 1 of 10 have none, such as Neg"),
        (NET.builder, 1, {"globalReplicationFactor": 2}, "'globalReplicationFactor' is not supported"),
    ],
)
def test_bad_systems(builder, ipus, settings, message):
    with pytest.raises(popart.popart_exception, match=message):
        new_session(builder, [NET.loss], device=model_device(numIPUs=ipus), **settings)
