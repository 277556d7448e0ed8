import json

import numpy as np
import onnx
import pytest

import popart
from front_popart.driving import assert_same, build, evaluate, floats, model_device, new_session, prepared, step

X, WEIGHTS = floats(2, 3), floats(3, 4)


@pytest.fixture
def linear():
    """A builder whose input is "input", whose weight is "w" and whose output is "MatMul:0"."""
    return build(lambda b, ids: b.aiOnnx.matmul([*ids, b.addInitializedInputTensor(WEIGHTS, "w")]), X)[0]


Y = "MatMul:0"


@pytest.mark.parametrize(
    ("kind", "select"),
    [
        (("All",), lambda y: y),
        (("FINAL",), lambda y: y[-1]),
        (("sum",), lambda y: y.sum(axis=0)),
        (("EveryN", 2), lambda y: y[1::2]),
        (("EveryN", 6), lambda y: y[-1]),
    ],
)
def test_anchor_return_types(linear, kind, select):
    batches = floats(6, 2, 3)
    session = prepared(linear, {Y: popart.AnchorReturnType(*kind)}, batches=6)
    assert_same([step(session, {"input": batches})[Y]], [select(batches @ WEIGHTS)])


def test_inputs_weights_and_scalars_can_be_anchors(linear):
    total = linear.aiOnnx.reducesum([Y], keepdims=0)
    anchors = step(prepared(linear, ["input", "w", total]), {"input": X})
    assert_same(anchors.values(), [X, WEIGHTS, (X @ WEIGHTS).sum()])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: popart.AnchorReturnType("Some"), "Invalid anchor return type"),
        (lambda: popart.AnchorReturnType("EveryN"), "Must specify return period"),
        (lambda: popart.AnchorReturnType("EveryN", 0), "greater than zero"),
        (lambda: popart.AnchorReturnType("All", 2), "should not be supplied"),
        (lambda: popart.DataFlow(0, []), "greater than zero"),
        (lambda: popart.DataFlow(5, {"y": popart.AnchorReturnType("EveryN", 2)}), "must be a factor"),
    ],
)
def test_bad_data_flows(make, message):
    with pytest.raises(popart.popart_exception, match=message):
        make()


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, "No tensor input provided"),
        ({"input": floats(2, 4)}, "Unexpected number of input elements for Tensor input"),
        ({"input": X.astype(np.float64)}, "tensor input. User provided : DOUBLE and expected : FLOAT"),
        ({"input": floats(3, 2).T}, "tensor 'input' as it is not c-contiguous"),
    ],
)
def test_a_bad_input_is_named_and_the_session_lives_on(linear, inputs, message):
    session = prepared(linear, [Y])
    with pytest.raises(popart.popart_exception, match=message):
        step(session, inputs)
    assert_same([step(session, {"input": X})[Y]], [X @ WEIGHTS])


@pytest.mark.parametrize("outputs", [{}, {Y: floats(4, 2).T}, {Y: floats(3)}, {Y: floats(2, 4).tolist()}])
def test_a_bad_output_array_is_named(linear, outputs):
    with pytest.raises(popart.popart_exception, match=Y):
        prepared(linear, [Y]).run(popart.PyStepIO({"input": X}, outputs))


def test_unread_inputs_may_be_left_out_and_int64_feeds_int32():
    builder, [y], _ = build(lambda b, ids: b.aiOnnx.neg(ids[:1]), np.zeros(2, np.int32), X)
    assert_same([step(prepared(builder, [y]), {"input": np.array([1, 2])})[y]], [np.array([-1, -2], np.int32)])


def test_without_asserts_arrays_are_rings(linear):
    batches, results = floats(3, 2, 3), np.zeros((2, 2, 4), np.float32)
    stepio = popart.PyStepIO({"input": batches}, {Y: results})
    stepio.enableRuntimeAsserts(False)
    session = prepared(linear, [Y])
    for _ in range(4):
        session.run(stepio)
    assert_same([results], [batches[[2, 0]] @ WEIGHTS])


def test_callbacks_see_each_micro_batch(linear):
    batches, results, done = floats(3, 2, 3), np.zeros((3, 2, 4), np.float32), []
    stepio = popart.PyStepIOCallback(
        lambda name, prefetch: batches[done.count(name)],
        done.append,
        lambda name: results[done.count(name)],
        done.append,
    )
    prepared(linear, [Y], batches=3).run(stepio)
    assert_same([results], [batches @ WEIGHTS])


@pytest.mark.parametrize(("given", "taken"), [(floats(3, 2).T, floats(2, 4)), (X, floats(4, 2).T)])
def test_callbacks_must_return_contiguous_arrays(linear, given, taken):
    with pytest.raises(popart.popart_exception, match="contiguous"):
        prepared(linear, [Y]).run(popart.PyStepIOCallback(lambda *_: given, str, lambda _: taken, str))


def test_written_weights_reach_the_device_with_weights_from_host(linear, tmp_path):
    session, new, read = prepared(linear, [Y], constantWeights=False), floats(3, 4), floats(3, 4)
    session.writeWeights(popart.PyWeightsIO({"w": new}))
    assert_same([step(session, {"input": X})[Y]], [X @ WEIGHTS])
    session.weightsFromHost()
    session.weightsToHost()
    session.readWeights(popart.PyWeightsIO({"w": read}))
    session.modelToHost(str(tmp_path / "new.onnx"))
    saved = onnx.numpy_helper.to_array(onnx.load(tmp_path / "new.onnx").graph.initializer[0])
    assert_same([step(session, {"input": X})[Y], read, saved], [X @ new, new, new])
    session.resetHostWeights(linear.getModelProto())
    session.weightsFromHost()
    assert_same([step(session, {"input": X})[Y]], [X @ WEIGHTS])


def test_constant_weights_cannot_be_written(linear):
    with pytest.raises(popart.popart_exception, match="constantWeights"):
        prepared(linear, [Y]).writeWeights(popart.PyWeightsIO({"w": WEIGHTS}))


def test_open_shapes_need_input_shape_info(linear):
    model = onnx.load_from_string(linear.getModelProto())
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    arguments = model.SerializeToString(), popart.DataFlow(1, [Y]), model_device()
    with pytest.raises(popart.popart_exception, match=r"'input' must be specified in InputShapeInfo.*'batch'"):
        popart.InferenceSession(*arguments)
    shapes = popart.InputShapeInfo()
    shapes.add("input", popart.TensorInfo("FLOAT", [7, 3]))
    assert popart.InferenceSession(*arguments, shapes).getInfo(Y) == popart.TensorInfo("FLOAT", [7, 4])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b: new_session(b, ["nothing"]), "Anchor tensor `nothing' not in Ir Tensors"),
        (lambda b: new_session(b, []), "nothing to compute"),
        (lambda b: new_session(b, [b.addInitializedInputTensor(np.ones(2))]), "DOUBLE of tensor 'init_input'"),
        (lambda b: new_session(b, b.customOp("Magic", 1, "com.acme", [Y], {})), "Magic"),
        (lambda b: new_session(b, [b.aiOnnx.matmul([Y, Y])]), r"contracting dimensions unequal: lhs 'MatMul:0' \[2 4"),
        (lambda b: new_session(b, [b.aiOnnx.add([Y, "w"])]), r"frames \[2 4\] and \[3 4\] are not aligned"),
        (lambda b: new_session(b, [b.aiOnnx.add([Y, b.aiOnnx.constant(1)])]), "incompatible types FLOAT and INT64"),
        (lambda b: new_session(b, b.aiOnnx.dropout([Y], 1, 1.0)), "ratio value 1 is not valid"),
        (lambda b: new_session(b, [b.reshape_const(b.aiOnnx, [Y], [7])]), "Reshape"),
        (lambda b: step(new_session(b, [Y]), {"input": X}), "prepareDevice"),
        (lambda b: new_session(b, [Y]).getSummaryReport(), "must have been prepared"),
        (lambda b: prepared(b, [Y]).getCycleCount(), "instrumentWithHardwareCycleCounter"),
        (lambda b: new_session(b, [Y], enableOutline=True), "no option 'enableOutline'.*'enableOutlining'"),
        (lambda b: new_session(b, [Y], outlineThreshold="high"), "'high' for option 'outlineThreshold'"),
        (lambda b: new_session(b, [Y], customCodelets=["a.cpp"]), "'customCodelets' is not supported"),
        (lambda b: new_session(b, [Y], matmulOptions={"availableMemoryProportion": "2"}), r"in \(0,1\]"),
        (lambda b: new_session(b, [Y], patterns=popart.Patterns(["Magic"])), "Unknown pattern 'Magic'"),
        (lambda b: new_session(b, [Y], patterns=popart.Patterns(popart.PatternsLevel.NoPatterns)), "mandatory"),
        (lambda b: popart.Patterns().enablePattern("MatMulOp", False), "'MatMulOp' is mandatory"),
        (lambda b: model_device(numIpus=2), "Invalid device option 'numIpus'"),
        (lambda b: model_device(ipuVersion="ipu9"), "ipu9"),
        (lambda b: popart.DeviceManager().acquireAvailableDevice(3), "power of two"),
    ],
)
def test_bad_use(linear, call, message):
    with pytest.raises(popart.popart_exception, match=message):
        call(linear)


def test_an_export_loads_only_into_its_own_model(linear, tmp_path):
    new_session(linear, [Y]).compileAndExport(str(tmp_path / "model.popef"))
    new_session(linear, [Y]).loadExecutable(str(tmp_path / "model.popef"))
    with pytest.raises(popart.popart_exception, match="another model"):
        new_session(linear, [linear.aiOnnx.relu([Y])]).loadExecutable(str(tmp_path / "model.popef"))


def test_placements_are_discarded_while_virtual_graphs_are_off():
    def make(builder, ids):
        with builder.virtualGraph(3):
            return builder.aiOnnx.neg(ids)

    assert_same(evaluate(make, X), [-X])


def op_types(make, patterns=None):
    builder, outputs, _ = build(make, X)
    ir = new_session(builder, outputs, patterns=patterns)._serializeIr(popart.IrSerializationFormat.JSON)
    return [op["type"] for op in json.loads(ir)["maingraph"]]


def test_patterns_switch_the_passes():
    def make(b, ids):
        return b.aiOnnx.exp([b.aiOnnx.identity([b.aiOnnx.transpose([b.aiOnnx.transpose(ids)])])])

    none = popart.Patterns(popart.PatternsLevel.NoPatterns).enableRuntimeAsserts(False)
    assert op_types(make, none) == ["Transpose", "Transpose", "Identity", "Exp"]
    none.InPlace = True
    assert op_types(make, none)[-1] == "ExpInplace"
    assert op_types(make) == ["ExpInplace"]
    assert op_types(lambda b, ids: b.aiOnnx.identity(ids)) == ["IdentityInplace"]


def test_the_ir_spells_tensors_as_popart_does(linear):
    ops = json.loads(new_session(linear, [linear.aiOnnx.relu([Y], "last")])._serializeIr())["maingraph"]
    assert ops[-1]["inputs"] == [{"name": Y, "shape": "[2 4]", "type": "FLOAT", "index": "0"}]
    assert (ops[-1]["name"], ops[-1]["outputs"][0]["name"]) == ("last:InPlace", "Relu:0")


def test_dot_checkpoints_show_the_graph_at_that_point(tmp_path, monkeypatch):
    builder, outputs, _ = build(lambda b, ids: b.aiOnnx.exp([b.aiOnnx.identity(ids)], "zebra"), X)
    monkeypatch.setenv("POPART_DOT_CHECKS", "FINAL:unknown")
    new_session(builder, outputs, dotChecks={"fwd0", "Fwd1"}, logDir=str(tmp_path))
    texts = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert {name: ("Identity" in text, "olive" in text, "zebra" in text) for name, text in texts.items()} == {
        "Fwd0_r.dot": (True, False, False),
        "Fwd1_r.dot": (False, False, False),
        "Final_r.dot": (False, True, False),
    }
    new_session(builder, outputs, dotChecks={"ALL"}, logDir=str(tmp_path), firstDotOp=1, dotOpNames=True)
    first = (tmp_path / "Fwd0_r.dot").read_text()
    assert "zebra" in first and "0. Identity" not in first and len([*tmp_path.iterdir()]) == 5


def test_loggers_obey_their_level(capsys):
    logger = popart.getLogger("session")
    logger.info("hidden")
    logger.setLevel("INFO")
    logger.info("shown")
    logger.setLevel("WARN")
    assert capsys.readouterr().err == "popart:session I: shown\n"
