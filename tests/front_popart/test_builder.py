import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

import popart
from front_popart.driving import assert_same, build, floats, prepared, step


@pytest.fixture
def builder():
    return popart.Builder()


@pytest.fixture
def x(builder):
    return builder.addInputTensor("FLOAT", [1, 2, 8, 8])


def proto(source):
    return onnx.load_from_string(source.getModelProto())


def test_tensor_ids_are_spelt_as_in_popart(builder, x):
    ids = [x, builder.addInputTensor(popart.TensorInfo("FLOAT", [1])), builder.addInitializedInputTensor(floats(1))]
    ids += [builder.addInputTensor("INT32", [1], "label"), builder.aiOnnx.add([x, x], "ignored")]
    ids += [builder.aiOnnx.add([x, x]), *builder.aiOnnx.split([x], 2, 1)]
    with builder.nameScope("a"), builder.nameScope("b"):
        ids += [builder.aiOnnx.relu([x]), builder.getNameScope("c")]
    assert " ".join(ids) == "input input/1 init_input label Add:0 Add:0/1 Split:0 Split:1 a/b/Relu:0 a/b/c"


def test_ids_clash_with_parents_and_children_but_not_siblings(builder, x):
    children = [builder.createSubgraphBuilder() for _ in range(2)]
    assert [child.addUntypedInputTensor() for child in children] == ["input/1", "input/1"]
    assert builder.addInputTensor("FLOAT", []) == "input/2"


def test_the_model_is_valid_onnx_with_shapes(builder, x):
    weights = builder.addInitializedInputTensor(floats(4, 2, 3, 3), "w")
    y = builder.reshape_const(builder.aiOnnx, [builder.aiOnnx.conv([x, weights], strides=[2, 2])], [-1, 4])
    builder.addOutputTensor(y)
    onnx.checker.check_model(proto(builder), full_check=True)
    assert (builder.getTensorShape(y), builder.getTensorDtypeString(y)) == ([9, 4], "float32")
    assert (builder.getInputTensorIds(), builder.getOutputTensorIds()) == ([x, "w"], [y])
    assert builder.getTrainableTensorIds() == ["w"] and not builder.isInitializer(x)


@pytest.mark.parametrize(("opset", "ir_version"), [(6, 3), (8, 3), (9, 4), (11, 4)])
def test_the_first_opset_used_is_the_models(builder, x, opset, ir_version):
    getattr(builder, f"aiOnnxOpset{opset}").relu([x])
    model = proto(builder)
    assert (builder.aiOnnx.version, model.opset_import[0].version, model.ir_version) == (opset, opset, ir_version)
    with pytest.raises(RuntimeError, match=f"already defined as {opset}"):
        builder.aiOnnxOpset10.relu([x])


def test_a_saved_model_can_be_extended(builder, x, tmp_path):
    y = builder.aiOnnxOpset9.relu([x])
    builder.saveModelProto(str(tmp_path / "model.onnx"))
    again = popart.Builder(str(tmp_path / "model.onnx"))
    z = again.aiOnnx.relu([y])
    assert (z, again.getTensorShape(z), again.aiOnnx.version) == ("Relu:0/1", [1, 2, 8, 8], 9)


def test_arrays_that_are_not_contiguous_keep_their_values():
    weights, constant = floats(3, 2).T, floats(4, 6)[::2, ::2]
    builder, [y], _ = build(
        lambda b, _: b.aiOnnx.add([b.addInitializedInputTensor(weights), b.aiOnnx.constant(constant)])
    )
    assert_same([step(prepared(builder, [y]), {})[y]], [weights + constant])


def test_external_initialisers_reach_the_session(tmp_path):
    values = [floats(4), floats(4)]
    builder, [y], _ = build(lambda b, _: b.aiOnnx.sub([b.addInitializedInputTensor(value) for value in values]))
    builder.saveInitializersExternally(builder.getTrainableTensorIds(), str(tmp_path / "weights"))
    assert (tmp_path / "weights").read_bytes() == b"".join(value.tobytes() for value in values)
    assert_same([step(prepared(builder, [y]), {})[y]], [values[0] - values[1]])


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("Int64", 3),
        ("Int64Vector", [1, 2]),
        ("Float", 0.5),
        ("FloatVector", [0.5, 2.0]),
        ("String", "a"),
        ("StringVector", ["a", "b"]),
    ],
)
def test_node_attributes(builder, x, kind, value):
    node = {builder.aiOnnx.relu([x])}
    builder.addNodeAttribute("test", value, node)
    assert getattr(builder, f"get{kind}NodeAttribute")("test", node) == value
    assert builder.getAllNodeAttributeNames(node) == ["test"]
    with pytest.raises(popart.popart_exception, match="already has attribute test"):
        builder.addNodeAttribute("test", value, node)
    builder.removeNodeAttribute("test", node)
    assert not builder.nodeHasAttribute("test", node)


def test_annotations_come_from_blocks_and_calls(builder, x):
    with builder.virtualGraph(1), builder.pipelineStage(2), builder.executionPhase(3):
        inside = builder.aiOnnx.relu([x])
        assert builder.getVirtualGraph() == 1
    outside = builder.aiOnnx.relu([x])
    assert not builder.hasVirtualGraph() and builder.getAllNodeAttributeNames(outside) == []
    assert builder.getAllNodeAttributeNames(inside) == ["__ipu_number", "__pipeline_stage", "__execution_phase"]
    builder.virtualGraph(outside, 4)
    builder.recomputeOutputInBackwardPass(outside)
    assert builder.getVirtualGraph(outside) == 4 and builder.getRecomputeOutputInBackwardPass(outside)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b, x: b.aiOnnx.add([x]), "invalid number of inputs 1"),
        (lambda b, x: b.aiOnnx.conv([x, x], strides=[1]), "Length of strides vector 1 != number of spatial"),
        (lambda b, x: b.aiOnnx.conv([x, x], kernel_shape=[3, 3]), r"kernel_shape, \[3 3\], does not match"),
        (lambda b, x: b.aiOnnx.maxpool([x], 1, [2, 2], pads=[0, 0]), r"Padding vector \(length 2\)"),
        (lambda b, x: b.aiOnnx.cast([x], "REAL"), "Unrecognised data type 'REAL'"),
        (lambda b, x: b.setAvailableMemoryProportion(b.aiOnnx.relu([x]), 0), r"must be in \(0,1\]"),
        (lambda b, x: b.setPartialsType(b.aiOnnx.matmul([x, x]), "double"), "double"),
        (lambda b, x: b.setSerializeMatMul({b.aiOnnx.matmul([x, x])}, "rows", 2), "mode 'rows'"),
        (lambda b, x: b.addNodeAttribute("a", 1, {"i", "j"}), "Could not find a node with outputs i, j"),
        (lambda b, x: b.getTensorShape("nothing"), "nothing is not an known tensor"),
        (lambda b, x: b.addUntypedInputTensor(), "only add untyped tensors to subgraphs"),
        (lambda b, x: b.createSubgraphBuilder().addInputTensorFromParentGraph("y"), "unrecognised Tensor y"),
        (lambda b, x: b.aiGraphcore.call([x], 1, b.createSubgraphBuilder()), r"number of inputs \(1\)"),
        (lambda b, x: popart.Builder(b"\xff\xff"), "Failed to parse ModelProto"),
    ],
)
def test_bad_calls(builder, x, call, message):
    with pytest.raises(popart.popart_exception, match=message):
        call(builder, x)


@pytest.mark.parametrize("args", [(), ("input",), (["input"], "name", 3)])
def test_wrong_arguments_are_type_errors(builder, args):
    with pytest.raises(TypeError, match=r"relu\(\): incompatible function arguments"):
        builder.aiOnnx.relu(*args)


def test_tensor_info():
    info = popart.TensorInfo("FLOAT16", (2, 3))
    assert info == popart.TensorInfo(np.zeros((2, 3), np.float16)) == popart.TensorInfo(np.float16, [2, 3])
    assert (info.data_type(), info.data_type_lcase(), info.dataType()) == (
        "FLOAT16",
        "float16",
        popart.DataType.FLOAT16,
    )
    assert (info.shape(), info.rank(), info.nelms(), info.nbytes(), info.dim(1)) == ([2, 3], 2, 6, 12, 3)


def test_transformer_converts_floats_to_halfs():
    weights = np.array([0.1, 1e9], np.float32)
    builder, [y], feed = build(
        lambda b, ids: b.aiOnnx.mul([b.aiOnnx.cast(ids, "FLOAT"), b.addInitializedInputTensor(weights)]),
        np.ones(2, np.int32),
    )
    transformer = popart.GraphTransformer(builder.getModelProto())
    transformer.convertFloatsToHalfs()
    assert_same([step(prepared(transformer, [y]), feed)[y]], [np.array([0.1, 65504], np.float16)])


def test_transformer_narrows_integers_only_if_they_fit(builder):
    builder.addInitializedInputTensor(np.array([1]))
    builder.addInitializedInputTensor(np.array([2**40]))
    transformer = popart.GraphTransformer(builder.getModelProto())
    with pytest.raises(popart.popart_exception, match="init_input/1"):
        transformer.convertINT64ToINT32()
    assert {tensor.data_type for tensor in proto(transformer).graph.initializer} == {TensorProto.INT64}
    transformer.convertINT64ToINT32(clip=True)
    assert numpy_helper.to_array(proto(transformer).graph.initializer[1]) == np.int32(2**31 - 1)


def test_transformer_edits_initialisers_and_batch_norms(builder, x):
    shape = builder.addInitializedInputTensor(np.array([2, 2, 4, 8]))
    builder.addInitializedInputTensor(floats(3), "unused")
    scale = builder.addInitializedInputTensor(floats(2), "scale")
    builder.aiOnnx.batchnormalization([builder.aiOnnx.reshape([x, shape]), *[scale] * 4], 1)
    transformer = popart.GraphTransformer(builder.getModelProto())
    transformer.convertAllFixedPointInitializersToConstants()
    transformer.removeUnusedInputs()
    transformer.prepareNodesForTraining()
    graph = proto(transformer).graph
    assert [value.name for value in graph.input] == [x, "scale"]
    assert [(node.op_type, len(node.output)) for node in graph.node] == [
        ("Constant", 1),
        ("Reshape", 1),
        ("BatchNormalization", 5),
    ]


def test_debug_information_points_to_the_script(builder, x, tmp_path):
    popart.initializePoplarDebugInfo(str(tmp_path / "debug.json"), "json")
    y = builder.aiOnnx.relu([x], popart.DebugContext("first"))
    popart.closePoplarDebugInfo()
    [context] = json.loads((tmp_path / "debug.json").read_text())["contexts"]
    assert (context["name"], context["inputs"], context["outputs"]) == ("first", [x], [y])
    assert context["location"]["fileName"] == __file__


def test_the_lists_of_operations():
    assert ("ai.onnx", "Conv", 11) in popart.getSupportedOperations(False)
    assert ("ai.graphcore", "Gelu", 1) in popart.getSupportedOperations(False)
    assert ("ai.onnx", "StringNormalizer", 10) in popart.getUnsupportedOperations(10)
