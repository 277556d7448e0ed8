"""TrainingSession: its anchors, its weights, the layers that act differently in it, and the levers for fitting."""

import json

import numpy as np
import onnx
import pytest
import torch
from torch.nn import functional

import popart
from front_popart.driving import assert_same, build, floats, new_session, prepared, read_weights, step
from front_popart.network import WEIGHTS, Network, assert_weights, data, gradients, torch_losses, torch_weights

GRADIENT, NET = popart.reservedGradientPrefix(), Network()
TWICE = {"enableGradientAccumulation": True, "accumulationFactor": 2}


def ops_of(session):
    return json.loads(session._serializeIr(popart.IrSerializationFormat.JSON))["maingraph"]


def test_gradients_carry_the_loss_scale_and_a_weight_shows_its_update():
    anchors = [NET.loss, GRADIENT + "w0", GRADIENT + NET.loss, "w0"]
    found = step(prepared(NET.builder, anchors, loss=NET.loss, optimizer=popart.ConstSGD(0.1, 0, 4)), data())
    loss, gradient = torch_losses(torch_weights(), data()).detach(), gradients(WEIGHTS, data())["w0"]
    assert_same(found.values(), [loss, 4 * gradient, np.float32(4), WEIGHTS["w0"] - 0.1 * gradient])


def test_the_ir_shows_the_backward_pass_and_names_its_gradients():
    backward = [
        op for op in ops_of(new_session(NET.builder, [], loss=NET.loss)) if op["attributes"]["__pass"] == "backward"
    ]
    assert [op["attributes"]["__node_type"] for op in backward if op["type"] == "MatMul"] == ["MatMulGrad"] * 5
    assert {GRADIENT + name for name in WEIGHTS} <= {x["name"] for op in backward for x in op["outputs"]}


@pytest.mark.parametrize(
    ("optimizer", "update"),
    [
        (popart.ConstSGD(0.1), "SGD0VarUpdate"),
        (popart.SGD({"defaultMomentum": (0.9, True)}), "SGD1VarUpdate"),
        (popart.Adam({}), "AdamVarUpdate"),
    ],
)
def test_the_ir_gathers_every_primitive_into_popart_s_ops(optimizer, update):
    def make(builder, ids):
        weights = [builder.addInitializedInputTensor(floats(*shape)) for shape in ((2, 2, 1, 1), (2,))]
        return builder.aiGraphcore.l1loss([builder.aiOnnx.softmax([builder.aiOnnx.conv(ids + weights)])], 0.5)

    builder, [loss], _ = build(make, floats(1, 2, 3, 3))
    session = new_session(builder, [loss], loss=loss, optimizer=optimizer, **TWICE)
    ops = ops_of(session)
    types = [op["type"].removesuffix("Inplace") for op in ops]
    counts = {"Conv": 1, "AddBias": 1, "Softmax": 1, "L1": 1, "SoftmaxGrad": 1, "ConvWeightsGrad": 1, update: 2}
    assert {name: types.count(name) for name in counts} == counts and "Accumulate" in types
    softmax = ops[types.index("Softmax")]
    assert [x["name"] for x in softmax["inputs"] + softmax["outputs"]] == ["Conv:0", "Softmax:0"]
    primitives = [name for op in ops for name in op["attributes"]["__primitives"].split()]
    assert sorted(primitives) == sorted(op.type for op in session._executable.graph.ops)


@pytest.mark.parametrize("reduction", [popart.ReductionType.Sum, popart.ReductionType.Mean])
def test_accumulation(reduction):
    total = popart.reservedAccumPrefix() + "w1"
    anchors = [GRADIENT + "w1", total]
    session = prepared(NET.builder, anchors, loss=NET.loss, accumulationAndReplicationReductionType=reduction, **TWICE)
    found, share = step(session, data(2)), 1 if reduction is popart.ReductionType.Sum else 0.5
    expected = gradients(WEIGHTS, data(2))
    assert_same([found[GRADIENT + "w1"].sum(axis=0), found[total][-1]], [expected["w1"], share * expected["w1"]])
    assert_weights(read_weights(session, WEIGHTS), {x: WEIGHTS[x] - 0.1 * share * expected[x] for x in WEIGHTS})


def test_the_host_has_its_own_copy_of_the_weights():
    session = prepared(NET.builder, [NET.loss], loss=NET.loss)
    first, held = step(session, data()), {"w0": np.empty_like(WEIGHTS["w0"])}
    session.readWeights(popart.PyWeightsIO(held))
    assert np.array_equal(held["w0"], WEIGHTS["w0"]) and step(session, data())[NET.loss] < first[NET.loss]
    session.weightsFromHost()
    assert step(session, data()) == first
    session.writeWeights(popart.PyWeightsIO({"w0": np.zeros_like(WEIGHTS["w0"])}))
    session.weightsFromHost()
    assert step(session, data())[NET.loss] == pytest.approx(np.log(5))


def test_a_failed_run_leaves_the_weights_as_they_were():
    session = prepared(NET.builder, [], batches=2, loss=NET.loss, enableFloatingPointChecks=True)
    feed = data(2)
    feed["x"][1] = np.inf
    with pytest.raises(popart.poplar_runtime_error):
        step(session, feed)
    np.testing.assert_equal(read_weights(session, WEIGHTS), WEIGHTS)


def test_scalars_train_and_settings_do_not():
    def make(builder, ids):
        factor, scales, shape = (
            builder.addInitializedInputTensor(value, name)
            for name, value in {"k": np.float32(2), "scales": np.float32([1, 2]), "shape": np.int64([-1])}.items()
        )
        resized = builder.aiOnnx.reshape([builder.aiOnnx.resize([*ids, scales]), shape])
        return builder.aiGraphcore.identityloss([builder.aiOnnx.mul([resized, factor])])

    builder, [loss], feed = build(make, np.float32([[1, 5]]))
    session = prepared(builder, [], loss=loss)
    step(session, feed)
    assert_same(read_weights(session, ["k", "scales"]).values(), [np.float32(1.7), np.float32([1, 2])])
    with pytest.raises(popart.popart_exception, match="'shape' was compiled as a constant"):
        session.writeWeights(popart.PyWeightsIO({"shape": np.int64([4])}))


def test_weights_in_a_file_of_their_own_are_saved_there_with_their_state(tmp_path):
    net, first, second = Network(), tmp_path / "first.bin", tmp_path / "later" / "second.bin"
    net.builder.saveInitializersExternally(["w1"], str(first))
    session = prepared(net.builder, [], loss=net.loss, optimizer=popart.SGD({"defaultMomentum": (0.5, True)}))
    step(session, data())
    session.updateExternallySavedTensorLocations(str(first), str(second))
    for _ in range(2):
        session.modelToHost(str(tmp_path / "model.onnx"))
    held = read_weights(session, ["w1", "Accl___w1"])
    assert np.array_equal(np.fromfile(first, np.float32), WEIGHTS["w1"].ravel())
    assert np.array_equal(np.fromfile(second, np.float32), np.ravel([*held.values()]))
    np.testing.assert_equal(
        read_weights(prepared(popart.Builder(str(tmp_path / "model.onnx")), [net.loss]), ["w1"])["w1"], held["w1"]
    )


def test_a_numerics_report_compares_two_updates(tmp_path):
    for rate in (0.1, 0.2):
        step(session := prepared(NET.builder, [], loss=NET.loss, optimizer=popart.ConstSGD(rate)), data())
        session.modelToHost(tmp_path / f"{rate}.onnx")
    start = NET.builder.getModelProto()
    report = popart.NumericsReport(start, tmp_path / "0.1.onnx", start, tmp_path / "0.2.onnx")
    assert report.getRelativeErrors() == pytest.approx(dict.fromkeys(WEIGHTS, 0.5), rel=1e-3)
    assert report.report("w1") in report.fullReport()


def test_streams_of_state_can_be_switched_off(tmp_path):
    off = {"disableGradAccumulationTensorStreams": True, "disableOptimizerStateTensorStreams": True}
    prepared(NET.builder, [], loss=NET.loss, optimizer=popart.Adam({}), **TWICE, **off).modelToHost(tmp_path / "m.onnx")
    assert [tensor.name for tensor in onnx.load(tmp_path / "m.onnx").graph.initializer] == list(WEIGHTS)


def in_a_call(builder, ids):
    callee = builder.createSubgraphBuilder()
    callee.addOutputTensor(callee.aiOnnx.dropout([callee.addUntypedInputTensor()], 1, 0.25)[0])
    return builder.aiGraphcore.call(ids, 1, callee)[0]


@pytest.mark.parametrize(
    ("drop", "by_rows"),
    [
        (lambda b, ids: b.aiOnnx.dropout(ids, 1, 0.25)[0], False),
        (in_a_call, False),
        (lambda b, ids: b.aiGraphcore.shapeddropout(ids, [2000, 1], 0.25), True),
    ],
)
def test_dropout_drops_the_gradient_where_it_drops_the_value(drop, by_rows):
    builder, [y], feed = build(drop, np.ones((2000, 3), np.float32))
    loss = builder.aiGraphcore.identityloss([y], popart.ReductionType.Sum)
    recomputing = {"autoRecomputation": popart.RecomputationType.RecomputeAll}
    session = prepared(builder, [y, GRADIENT + "input"], loss=loss, **recomputing)
    with pytest.raises(popart.popart_exception, match="must be called before Devicex::setRandomSeed"):
        new_session(builder, [y], loss=loss).setRandomSeed(3)
    session.setRandomSeed(3)
    (dropped, gradient), again = step(session, feed).values(), step(session, feed)[y]
    assert np.unique(dropped) == pytest.approx([0, 4 / 3]) and (dropped == 0).mean() == pytest.approx(0.25, abs=0.03)
    assert np.array_equal(gradient, dropped) and not np.array_equal(again, dropped)
    assert (dropped == dropped[:, :1]).all() == by_rows
    session.setRandomSeed(3)
    assert np.array_equal(step(session, feed)[y], dropped)


@pytest.mark.parametrize("called", [False, True])
def test_batch_norm_keeps_running_statistics(called):
    x, start = floats(4, 3, 5), {name: floats(3, low=0.5) for name in ("scale", "bias", "mean", "variance")}

    def make(builder, ids):
        parameters = [builder.addInitializedInputTensor(value, name) for name, value in start.items()]
        inner = builder.createSubgraphBuilder() if called else builder
        operands = [inner.addUntypedInputTensor() for _ in range(5)] if called else [*ids, *parameters]
        y, *_ = inner.aiGraphcore.batchnormalization(operands, 5, momentum=0.8)
        if called:
            inner.addOutputTensor(y)
            [y] = builder.aiGraphcore.call([*ids, *parameters], 1, inner)
        return builder.aiGraphcore.l1loss([y], 1.0)

    builder, [loss], feed = build(make, x)
    session = prepared(builder, [], loss=loss)
    step(session, feed)
    scale, bias, mean, variance = (torch.tensor(value, requires_grad=at < 2) for at, value in enumerate(start.values()))
    functional.batch_norm(torch.tensor(x), mean, variance, scale, bias, True, 0.2).abs().mean().backward()
    assert_same(
        read_weights(session, start).values(), [*((w - 0.1 * w.grad).detach() for w in (scale, bias)), mean, variance]
    )


@pytest.mark.parametrize(("trips", "taken"), [(3, True), (2, False)])
def test_batch_norm_keeps_running_statistics_in_a_branch_in_a_loop(trips, taken):
    x, start = floats(4, 3), {name: floats(3, low=0.5) for name in ("scale", "bias", "mean", "variance")}

    def make(builder, ids):
        parameters = [builder.addInitializedInputTensor(value, name) for name, value in start.items()]
        body = builder.createSubgraphBuilder()
        _, going_on, state = (body.addInputTensor(*kind) for kind in (("INT64", []), ("BOOL", []), ("FLOAT", [4, 3])))
        normalising, skipping = body.createSubgraphBuilder(), body.createSubgraphBuilder()
        normalising.addOutputTensor(normalising.aiGraphcore.batchnormalization([state, *parameters], 5)[0])
        skipping.addOutputTensor(skipping.aiOnnx.identity([state]))
        body.addOutputTensor(going_on)
        body.addOutputTensor(body.aiOnnx.sin(body.aiOnnx.logical_if([ids[1]], 1, skipping, normalising)))
        y = builder.aiOnnx.loop([builder.aiOnnx.constant(np.int64(trips)), "", ids[0]], 1, body)
        return builder.aiGraphcore.l1loss(y, 1.0)

    builder, [loss], feed = build(make, x, np.array(taken))
    session = prepared(builder, [], loss=loss)
    step(session, feed)
    scale, bias, mean, variance = (torch.tensor(value, requires_grad=at < 2) for at, value in enumerate(start.values()))
    y = torch.tensor(x) + 0 * (scale + bias)
    for _ in range(trips):
        y = (functional.batch_norm(y, mean, variance, scale, bias, True) if taken else y).sin()
    y.abs().mean().backward()
    trained = [(w - 0.1 * w.grad).detach() for w in (scale, bias)]
    assert_same(read_weights(session, start).values(), [*trained, mean, variance])


def recomputed(session):
    return {op["attributes"]["__node_type"] for op in ops_of(session) if op["attributes"]["recompute"] == "YES"}


@pytest.mark.parametrize(
    ("kind", "marked", "expected"),
    [
        ("NoRecompute", False, set()),
        ("NoRecompute", True, {"Tanh"}),
        ("NormOnly", False, set()),
        ("Standard", False, {"MatMul", "Tanh"}),
        ("RecomputeAll", False, {"MatMul", "Tanh", "Add", "Nll"}),
    ],
)
def test_recomputation_changes_the_graph_and_no_value(kind, marked, expected):
    net = Network()
    if marked:
        net.builder.recomputeOutputInBackwardPass(net.layers[1])
    session = prepared(net.builder, [net.loss], loss=net.loss, autoRecomputation=popart.RecomputationType[kind])
    step(session, data())
    assert recomputed(session) == expected
    assert_weights(
        read_weights(session, WEIGHTS), {x: WEIGHTS[x] - 0.1 * g for x, g in gradients(WEIGHTS, data()).items()}
    )


def test_norm_only_recomputes_norms_and_a_checkpoint_stops_recomputation():
    def make(builder, ids):
        normalised = builder.aiOnnx.instancenormalization([builder.aiOnnx.sin(ids[:1]), *ids[1:]])
        [kept] = builder.checkpointOutput([builder.aiOnnx.relu([normalised])])
        return builder.aiGraphcore.l1loss([builder.aiOnnx.exp([kept])], 1.0)

    builder, [loss], _ = build(make, floats(2, 3, 4), floats(3), floats(3))
    for kind, wanted, unwanted in ("NormOnly", "InstanceNormalization", "Sin"), ("Standard", "Sin", "Exp"):
        session = new_session(
            builder, [GRADIENT + "input"], loss=loss, autoRecomputation=popart.RecomputationType[kind]
        )
        assert recomputed(session) & {wanted, unwanted} == {wanted}


@pytest.mark.parametrize("options", [{}, TWICE])
def test_automatic_loss_scaling_finds_a_scale_and_undoes_it(options):
    net, feed = Network(dtype=np.float16), data(12, options.get("accumulationFactor", 1))
    feed["x"] = feed["x"].astype(np.float16)
    optimizer = popart.SGD({"defaultLearningRate": (0.05, True), "lossScaling": (256, False)})
    found = []
    for enabled in (False, True):
        settings = popart.AutomaticLossScalingSettings(enabled, binEdgeLocation=0.02)
        session = prepared(
            net.builder,
            [GRADIENT + net.loss],
            batches=12,
            loss=net.loss,
            optimizer=optimizer,
            automaticLossScalingSettings=settings,
            **options,
        )
        scales = step(session, feed)[GRADIENT + net.loss].reshape(12, -1)[:, 0]
        found.append(read_weights(session, WEIGHTS))
    assert (
        scales[:3].tolist() == [256, 512, 1024] and set(scales[1:] / scales[:-1]) == {0.5, 2} and scales.max() <= 2048
    )
    assert_weights(found[1], found[0], 1e-3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss": "nothing"}, "Could not find loss tensor 'nothing'"),
        ({"loss": NET.output}, "must be a scalar tensor$"),
        ({"loss": [NET.loss]}, "loss must be the id of one tensor"),
        ({"loss": NET.loss, "accumulationFactor": 2}, "^enableGradientAccumulation is false"),
        (TWICE, "^Gradient Accumulation only available when training"),
        (
            {"loss": NET.loss, "accumulationAndReplicationReductionType": popart.ReductionType.NoReduction},
            "Sum or Mean",
        ),
        ({"loss": NET.loss, "automaticLossScalingSettings": popart.AutomaticLossScalingSettings(True)}, "not constant"),
    ],
)
def test_bad_sessions(settings, message):
    with pytest.raises(popart.popart_exception, match=message):
        new_session(NET.builder, [NET.output], **settings)
