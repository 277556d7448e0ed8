"""Graphs that PopART refuses, and those that it takes although ONNX does not."""

import numpy as np
import pytest
import torch

import popart
import pva
from front_popart.driving import assert_same, build, evaluate, floats, new_session, prepared, step

X, HALF = floats(2, 3), floats(2, 3).astype(np.float16)


def const(builder, *values, dtype=np.int32):
    return builder.aiOnnx.constant(np.array(values, dtype))


def lstm(builder, x, **attributes):
    weights = [builder.addInitializedInputTensor(floats(1, 8, size)) for size in (3, 2)]
    return builder.aiOnnx.lstm([builder.aiOnnx.unsqueeze([x], [0]), *weights], 3, **attributes)


FAULTS = {
    "incompatible types FLOAT and FLOAT16": lambda b, x, h: b.aiOnnx.add([x, h]),
    r"Concat.*incompatible types": lambda b, x, h: b.aiOnnx.concat([x, h], 0),
    r"expected shape \[3\]": lambda b, x, h: b.aiOnnx.batchnormalization([x, *4 * [const(b, 1, dtype="f")]], 1),
    "hidden_size attribute, 5, does not match calculated hidden size, 2": lambda b, x, h: lstm(b, x, hidden_size=5),
    "'Affine' is not supported": lambda b, x, h: lstm(b, x, activations=["Affine"] * 3),
    "incompatible input tensor and dropout shape": lambda b, x, h: b.aiGraphcore.shapeddropout([x], [2]),
    "seed attribute is not supported": lambda b, x, h: b.aiOnnx.randomnormallike([x], seed=1),
    "Unsupported data type requested: INT32": lambda b, x, h: b.aiOnnx.randomuniform([2], dtype=6),
    "can only use -1 to specify one": lambda b, x, h: b.reshape_const(b.aiOnnx, [x], [-1, -1]),
    "copies a dimension": lambda b, x, h: b.reshape_const(b.aiOnnx, [x], [2, 3, 0]),
    "invalid value -2": lambda b, x, h: b.aiOnnx.tile([x, const(b, 1, -2)]),
    "one element for each dimension": lambda b, x, h: b.aiOnnx.tile([x, const(b, 2)]),
    "must be of type Constant": lambda b, x, h: b.aiOnnx.tile([x, b.addInputTensor("INT64", [2])]),
    "Dimension 1 appears multiple times": lambda b, x, h: b.aiGraphcore.reverse([x], [1, 1]),
    "is too large": lambda b, x, h: b.aiOnnx.neg([b.addInitializedInputTensor(np.int64([2**40]))]),
    "takes integers of one type, not FLOAT": lambda b, x, h: b.aiGraphcore.bitwisenot([x]),
}


@pytest.mark.parametrize("message", FAULTS)
def test_the_session_names_the_fault(message):
    builder, outputs, _ = build(lambda b, ids: FAULTS[message](b, *ids), X, HALF)
    with pytest.raises(popart.popart_exception, match=message):
        new_session(builder, outputs)


LENIENT = {
    "negative axes": lambda b, x, h: b.aiOnnx.add([b.aiOnnx.unsqueeze([x], [-1]), const(b, 1, 2, dtype="f")]),
    "32-bit sizes": lambda b, x, h: b.aiOnnx.tile([b.aiOnnx.reshape([x, const(b, -1)]), const(b, 2)]),
    "scalar bounds": lambda b, x, h: b.aiOnnx.slice([x, *(b.aiOnnx.constant(np.int32(n)) for n in (0, 1))]),
    "half times one float": lambda b, x, h: b.aiOnnx.mul([const(b, 2, dtype="f"), h]),
    "no hidden size": lambda b, x, h: lstm(b, x),
    "statistics": lambda b, x, h: b.aiOnnx.batchnormalization([x, *4 * [const(b, 1, 1, 1, dtype="f")]], 5),
}


@pytest.mark.parametrize("make", LENIENT.values(), ids=LENIENT)
def test_the_builder_knows_the_types_that_a_run_gives(make):
    builder, outputs, feed = build(lambda b, ids: make(b, *ids), X, HALF)
    for name, array in step(prepared(builder, outputs), feed).items():
        assert (builder.getTensorShape(name), builder.getTensorDtypeString(name)) == ([*array.shape], array.dtype.name)


@pytest.mark.parametrize("scales", [(0.6, 0.75), (1.01, 2.5)])
def test_nearest_resizing_picks_what_torch_picks(scales):
    image, factors = floats(1, 1, 7, 8), {"dtype": np.float32}
    expected = [torch.nn.functional.interpolate(torch.tensor(image), scale_factor=scales)]
    assert_same(evaluate(lambda b, x: b.aiOnnx.resize([*x, const(b, 1, 1, *scales, **factors)]), image), expected)

    def by_name(b, ids):
        return b.aiOnnx.resize([*ids, "", const(b, 1, 1, *scales, **factors)], nearest_mode="pytorch")

    assert_same(evaluate(by_name, image, opset=11), expected)


def test_cycle_counts_have_ids():
    builder, outputs, feed = build(lambda b, ids: b.aiOnnx.sin(ids), X)
    options = {"instrumentWithHardwareCycleCounter": True, "hardwareInstrumentations": {*popart.Instrumentation}}
    session = prepared(builder, outputs, batches=4, **options)
    step(session, dict.fromkeys(feed, floats(4, 2, 3)))
    assert session.getCycleCount("inner_ipu_0") == session.getCycleCount() // 4 > 0
    with pytest.raises(popart.popart_exception, match="Invalid id 'inner_ipu_1'"):
        session.getCycleCount("inner_ipu_1")


def test_files_go_to_relative_paths_and_new_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    builder = popart.Builder()
    weight = builder.addInitializedInputTensor(X)
    loss = builder.aiGraphcore.identityloss([weight], popart.ReductionType.Sum)
    builder.saveInitializersExternally([weight], "weights.bin")
    session = prepared(builder, [], loss=loss)
    step(session, {})
    session.modelToHost("model.onnx")
    assert_same([np.fromfile("weights.bin", np.float32)], [X.ravel() - np.float32(0.1)])
    session.compileAndExport("exports/")
    session.loadExecutable("exports/executable.popef")


def test_a_model_that_is_too_large_can_leave_its_profile(tmp_path):
    builder = popart.Builder()
    y = builder.aiOnnx.sin([builder.addInputTensor("FLOAT", [1 << 30])])
    engine = {"debug.allowOutOfMemory": "true", "autoReport.directory": str(tmp_path)}
    session = new_session(builder, [y], device=popart.DeviceManager().acquireAvailableDevice(), engineOptions=engine)
    with pytest.raises(popart.OutOfMemoryException) as caught:
        session.prepareDevice()
    assert not pva.openReport(caught.value.getProfilePath()).profile.fits


def test_unnamed_ops_in_one_scope_keep_apart_in_reports():
    def make(builder, ids):
        with builder.nameScope("layer"):
            return builder.aiOnnx.sin([builder.aiOnnx.cos(ids)])

    builder, outputs, _ = build(make, X)
    operations = pva.OperationAnalysis(prepared(builder, outputs).getReport()).operations
    assert {operation.name for operation in operations} == {"layer/Cos:0", "layer/Sin:0"}


def test_the_definitions_of_the_supported_ops():
    gemm = popart.getSupportedOperationsDefinition(False)[popart.OperatorIdentifier("ai.onnx", "Gemm", 11)]
    assert [name for name, _ in gemm.inputs] == ["A", "B", "C"] and "transA" in gemm.attributes
