"""Every `aiOnnx` method against onnxruntime, on the very model that the Builder wrote."""

import numpy as np
import onnxruntime
import pytest

import popart
from front_popart.driving import RANDOM, assert_same, build, evaluate, floats, new_session, prepared, step
from popart.onnx_opset import OPSETS, schemas

X, IMAGE, POSITIVE = floats(3, 4), floats(2, 4, 6, 6), floats(3, 4, low=0.1, high=0.9)
TRUTH, OTHER_TRUTH = floats(3, 4) > 0, floats(4) > 0
BYTES = RANDOM.integers(0, 20, (1, 2, 4, 4)).astype(np.uint8)
SCALE, ZERO = np.array(0.25, np.float32), np.array(3, np.uint8)


class Const:
    def __init__(self, value, dtype=np.int64):
        self.array = np.asarray(value, getattr(value, "dtype", dtype))


def case(method, inputs, *args, opsets=(10, 11), **keywords):
    return [(method, opset, inputs, args, keywords) for opset in opsets]


def recurrent(method, gates, outputs):
    inputs = [floats(4, 2, 3), floats(2, gates * 5, 3), floats(2, gates * 5, 5), floats(2, gates * 10)]
    return case(method, inputs, outputs, direction="bidirectional", hidden_size=5)


UNARY = """abs acos asin asinh atan atanh ceil cos cosh elu erf exp floor hardsigmoid identity isinf isnan leakyrelu neg
    relu selu shape shrink sigmoid sign sin sinh size softplus softsign tan tanh thresholdedrelu transpose eyelike"""
REDUCTIONS = [name for name in schemas(11) if name.startswith("reduce")]
OLD = (7, 8, 9)

CASES = [
    *(case(name, [X]) for name in UNARY.split()),
    *(case(name, [POSITIVE]) for name in ("log", "sqrt", "reciprocal")),
    *(case(name, [X, floats(4)], opsets=range(7, 12)) for name in ("add", "sub", "mul", "div", "less", "greater")),
    *(case(name, [X, floats(4), floats(3, 1)]) for name in ("max", "min", "sum", "mean")),
    *(case(name, [TRUTH, OTHER_TRUTH]) for name in ("logical_and", "logical_or", "logical_xor", "equal")),
    *(case(name, [POSITIVE], [1], 0) + case(name, [POSITIVE], opsets=[9]) for name in REDUCTIONS),
    *(case(name, [IMAGE], 2) for name in ("softmax", "logsoftmax", "hardmax", "flatten", "argmax", "argmin")),
    *(case(name, [IMAGE]) for name in ("globalaveragepool", "globalmaxpool", "globallppool")),
    *(case(name, [IMAGE], 2) for name in ("depthtospace", "spacetodepth")),
    case("acosh", [POSITIVE + 1]),
    case("averagepool", [IMAGE], [3, 3], 1, 0, [1, 1, 1, 1], [2, 2]),
    case("averagepool", [IMAGE], [3, 3], 1, [1, 1, 1, 1], [2, 2], opsets=OLD),
    case("batchnormalization", [IMAGE, floats(4), floats(4), floats(4), floats(4, low=0.5)], 1, 1e-3, opsets=(7, 10)),
    case("bitshift", [BYTES, BYTES % 3], "RIGHT", opsets=[11]),
    case("cast", [X * 5], "INT32"),
    case("clip", [X], 0.5, -0.25, opsets=(7, 10)),
    case("clip", [X, Const(-0.25, np.float32), Const(0.5, np.float32)], opsets=[11]),
    case("concat", [X, floats(3, 2)], 1),
    case("constant", None, X),
    case("constantofshape", [Const([2, 3])], np.array([7], np.int32)),
    case("conv", [IMAGE, floats(6, 2, 3, 3), floats(6)], [1, 2], 2, [], [1, 2, 0, 1], [2, 1]),
    case("convinteger", [BYTES, BYTES[:, :, :2, :2].copy()]),
    case("convtranspose", [IMAGE, floats(4, 3, 3, 3)], output_padding=[1, 1], pads=[1, 0, 1, 0], strides=[2, 2]),
    case("cumsum", [X, Const(1)], 1, 1, opsets=[11]),
    case("dequantizelinear", [BYTES, SCALE, ZERO]),
    case("det", [floats(2, 3, 3)], opsets=[11]),
    case("dropout", [X], 1, 0.3),
    case("dynamicquantizelinear", [X], opsets=[11]),
    case("expand", [floats(3, 1), Const([2, 3, 4])]),
    case("gather", [X, np.array([[2, 0], [1, 1]], np.int32)], 1),
    case("gatherelements", [X, np.array([[2, 0], [1, 1], [3, 0]], np.int32)], 1, opsets=[11]),
    case("gathernd", [X, np.array([[2, 0], [1, 1]])], opsets=[11]),
    case("gemm", [X, floats(5, 4), floats(5)], 0.5, 2.0, 0, 1, opsets=(7, 10, 11)),
    recurrent("gru", 3, 2),
    case("instancenormalization", [IMAGE, floats(4), floats(4)]),
    case("logical_not", [TRUTH]),
    case("lpnormalization", [X], 0, 1),
    case("lppool", [IMAGE], [2, 2], 3),
    case("lrn", [IMAGE], 3, 0.1, 0.5, 2.0),
    recurrent("lstm", 4, 3),
    case("matmul", [floats(2, 1, 3, 4), floats(5, 4, 2)], opsets=(7, 10)),
    case("matmulinteger", [BYTES, BYTES]),
    case("maxpool", [IMAGE], 1, [3, 3], 1, [], [1, 1, 1, 1], 0, [2, 2]),
    case("maxpool", [IMAGE], 1, [3, 3], [1, 1, 1, 1], 0, [2, 2], opsets=(8, 9)),
    case("maxpool", [IMAGE], [3, 3], [1, 1, 1, 1], [2, 2], opsets=[7]),
    case("maxroipool", [IMAGE, np.float32([[1, 0, 1, 4, 5]])], [2, 2]),
    case("maxunpool", [floats(1, 1, 2, 2), np.array([[[[0, 7], [9, 15]]]])], [2, 2], [], [2, 2]),
    case("meanvariancenormalization", [IMAGE]),
    case("mod", [np.array([7, -7], np.int32), np.array([3, 3], np.int32)]),
    case("onehot", [np.array([1, 3]), Const(4), Const([0.5, 2], np.float32)], 0),
    case("pad", [X], [1, 0, 0, 2], "constant", 1.5, opsets=(7, 10)),
    case("pad", [X, Const([1, 0, 0, 2])], "reflect", opsets=[11]),
    case("pow", [POSITIVE, X]),
    case("prelu", [X, floats(4)]),
    case(
        "qlinearconv", [BYTES, SCALE, ZERO, BYTES[:, :, :2, :2].copy(), SCALE, ZERO, np.array(0.75, np.float32), ZERO]
    ),
    case("qlinearmatmul", [BYTES, SCALE, ZERO, BYTES, SCALE, ZERO, np.array(0.75, np.float32), ZERO]),
    case("quantizelinear", [X, SCALE, ZERO]),
    case("range", [Const(1), Const(9), Const(3)], opsets=[11]),
    case("reshape", [X, Const([0, 2, -1])]),
    case("resize", [IMAGE, Const([1, 1, 2, 0.5], np.float32)], opsets=[10]),
    case("resize", [IMAGE, Const([], np.float32), Const([1, 1, 2, 2], np.float32)], mode="linear", opsets=[11]),
    case("reversesequence", [X, np.array([1, 2, 3, 2])]),
    recurrent("rnn", 1, 2),
    case("roialign", [IMAGE, np.array([[0, 1, 4, 5]], np.float32), np.array([1])], "avg", 2, 2, 2),
    case("round", [X * 4], opsets=[11]),
    case("scatter", [X, np.array([[1, 0, 2, 1]]), floats(1, 4)], opsets=[10]),
    case("scatterelements", [X, np.array([[1, 0, 2, 1]]), floats(1, 4)], opsets=[11]),
    case("scatternd", [X, np.array([[2], [0]]), floats(2, 4)], opsets=[11]),
    case("slice", [X, Const([3]), Const([0]), Const([1]), Const([-2])]),
    case("slice", [X], [3], [1], [1], opsets=OLD),
    case("split", [X], 2, 1, [1, 3]),
    case("squeeze", [floats(1, 3, 1)], [2]),
    case("tfidfvectorizer", [np.int32([1, 1, 3, 2])], 1, 0, 1, "TF", [0], [0, 1], [1, 3]),
    case("tile", [X, Const([2, 3])]),
    case("topk", [X, Const([2])], 0),
    case("topk", [X], 2, 1, opsets=OLD),
    case("unsqueeze", [X], [0, 3]),
    case("upsample", [IMAGE, Const([1, 1, 2, 3], np.float32)], opsets=[9]),
    case("where", [TRUTH, X, floats(4)]),
]
CASES = [each for group in CASES for each in group]

RANDOM_OPS = {"randomnormal", "randomnormallike", "randomuniform", "randomuniformlike", "multinomial"}
CONTROL_FLOW = {"logical_if", "loop", "scan"}
SEQUENCES = {name for name in schemas(11) if "sequence" in name and name != "reversesequence"} | {"compress"}
VALUE_SHAPED = {"nonzero", "unique", "nonmaxsuppression"}
REFUSED = {op.type.lower() for op in popart.getUnsupportedOperations(11)}


def test_every_method_has_a_case():
    methods = {method for opset in OPSETS for method in schemas(opset)}
    assert methods - {each[0] for each in CASES} == RANDOM_OPS | CONTROL_FLOW | SEQUENCES | VALUE_SHAPED | REFUSED


def assert_matches_onnxruntime(make, *arrays, opset, indices_are_int32=False):
    builder, outputs, feed = build(make, *arrays, opset=opset)
    expected = onnxruntime.InferenceSession(builder.getModelProto()).run(outputs, feed)
    if indices_are_int32:
        expected = [array.astype(np.int32) if array.dtype == np.int64 else array for array in expected]
    anchors = step(prepared(builder, outputs), feed)
    assert_same([anchors[name] for name in outputs], expected)


@pytest.mark.parametrize(
    ("method", "opset", "inputs", "args", "keywords"), CASES, ids=[f"{c[0]}-{c[1]}" for c in CASES]
)
def test_op(method, opset, inputs, args, keywords):
    def make(builder, ids):
        if inputs is None:
            return builder.aiOnnx.identity([getattr(builder.aiOnnx, method)(*args)])
        operands = [builder.aiOnnx.constant(x.array) if isinstance(x, Const) else ids.pop(0) for x in inputs]
        return getattr(builder.aiOnnx, method)(operands, *args, **keywords)

    arrays = [x for x in inputs or [] if not isinstance(x, Const)]
    assert_matches_onnxruntime(make, *arrays, opset=opset, indices_are_int32=method in ("argmax", "argmin", "topk"))


def test_sequences_and_compress():
    def make(builder, ids):
        op, first = builder.aiOnnx, builder.aiOnnx.constant(np.array(0))
        items = op.sequenceinsert([op.sequenceerase([op.splittosequence(ids[:1]), first]), ids[1]])
        alone = op.sequenceinsert([op.sequenceempty(), op.sequenceat([op.sequenceconstruct(ids), first])])
        chosen = op.compress([ids[0], op.constant(np.array([True, False, True]))], 0)
        joined = [op.concatfromsequence([sequence], 0) for sequence in (items, alone)]
        return [*joined, op.sequencelength([items]), chosen]

    builder, outputs, feed = build(make, X, X[:1], opset=11)
    anchors = step(prepared(builder, outputs), feed)
    assert_same([anchors[name] for name in outputs], [X[[1, 2, 0]], X, np.array(3), X[::2]])


@pytest.mark.parametrize(
    ("arrays", "select"),
    [
        ([np.maximum(X, 0)], lambda op, ids: op.nonzero(ids)),
        ([BYTES.astype(np.float32)], lambda op, ids: op.unique(ids, 1)[0]),
        (
            [np.float32([[[0, 0, 1, 1], [0, 0.1, 1, 1.1], [0, 5, 1, 6]]]), np.float32([[[0.5, 0.9, 0.7]]])],
            lambda op, ids: op.nonmaxsuppression([*ids, op.constant(np.array([3]))]),
        ),
    ],
)
def test_a_shape_may_depend_on_values_inside_the_graph(arrays, select):
    def make(builder, ids):
        return builder.aiOnnx.reducesum([select(builder.aiOnnx, ids)], keepdims=0)

    assert_matches_onnxruntime(make, *arrays, opset=11)


def test_multinomial_draws_each_class_as_often_as_it_is_likely():
    [draws] = evaluate(lambda b, ids: b.aiOnnx.multinomial(ids, sample_size=4000), np.log(np.float32([[0.2, 0.8]])))
    assert (draws.shape, draws.dtype) == ((1, 4000), np.int32) and draws.mean() == pytest.approx(0.8, abs=0.03)


def test_opset_6_runs():
    y = floats(4)
    [result] = evaluate(lambda b, ids: b.aiOnnx.relu([b.aiOnnx.add(ids, broadcast=1)]), X, y, opset=6)
    assert_same([result], [np.maximum(X + y, 0)])


def test_reducing_over_an_empty_list_of_axes_reduces_nothing():
    assert_same(evaluate(lambda b, ids: b.aiOnnx.reducel1(ids, axes=[]), X), [np.abs(X)])


def test_shapes_that_depend_on_values_are_refused_by_name():
    builder, outputs, _ = build(lambda b, ids: b.aiOnnx.nonzero(ids), X)
    with pytest.raises(popart.popart_exception, match="anchor 'NonZero:0' depends on the values"):
        step(prepared(builder, outputs), {"input": np.maximum(X, 0)})
    builder, outputs, _ = build(lambda b, ids: b.aiOnnx.reshape(ids), X, np.array([4, 3]))
    with pytest.raises(popart.popart_exception, match=r"Reshape.*depends on the values of 'input/1'"):
        new_session(builder, outputs)


@pytest.mark.parametrize(
    ("make", "mean", "deviation"),
    [
        (lambda b, ids: b.aiOnnx.randomnormal([100, 100], 1, 2.0, 3.0), 2, 3),
        (lambda b, ids: b.aiOnnx.randomnormallike(ids, mean=-1.0), -1, 1),
        (lambda b, ids: b.aiOnnx.randomuniform([100, 100], 1, 4.0, 1.0), 2.5, 3 / 12**0.5),
        (lambda b, ids: b.aiOnnx.randomuniformlike(ids), 0.5, 1 / 12**0.5),
    ],
)
def test_random_ops_follow_their_distribution_and_the_seed(make, mean, deviation):
    builder, [output], feed = build(make, floats(100, 100))
    session = prepared(builder, [output])
    draws = []
    for seed in (1, None, 1):
        if seed:
            session.setRandomSeed(seed)
        draws.append(step(session, feed)[output])
    assert (draws[0].shape, draws[0].dtype) == ((100, 100), np.float32)
    assert (draws[0].mean(), draws[0].std()) == pytest.approx((mean, deviation), abs=0.05 * deviation)
    assert not np.array_equal(draws[0], draws[1])
    assert np.array_equal(draws[0], draws[2])


@pytest.mark.parametrize("condition", [True, False])
def test_if(condition):
    def make(builder, ids):
        branches = []
        for op in ("sub", "add"):
            branch = builder.createSubgraphBuilder()
            branch.addInputTensorFromParentGraph(ids[1])
            branch.addOutputTensor(getattr(branch.aiOnnx, op)(ids[1:]))
            branches.append(branch)
        return builder.aiOnnx.logical_if(ids[:1], 1, *branches)

    assert_matches_onnxruntime(make, np.array(condition), X, POSITIVE, opset=10)


def test_loop():
    def make(builder, ids):
        body = builder.createSubgraphBuilder()
        body.addInputTensor("INT64", [])
        keep_going, carried = body.addInputTensor("BOOL", []), body.addInputTensor("FLOAT", X.shape)
        body.addOutputTensor(body.aiOnnx.identity([keep_going]))
        body.addOutputTensor(body.aiOnnx.mul([carried, ids[1]]))
        limits = [builder.aiOnnx.constant(np.array(value)) for value in (3, True)]
        [result] = builder.aiOnnx.loop([*limits, ids[0]], 1, body)
        assert builder.getTensorShape(result) == [3, 4]
        return result

    assert_matches_onnxruntime(make, X, POSITIVE, opset=11)


def test_scan():
    def make(builder, ids):
        body = builder.createSubgraphBuilder()
        total = body.aiOnnx.add([body.addInputTensor("FLOAT", [4]), body.addInputTensor("FLOAT", [4])])
        body.addOutputTensor(total)
        body.addOutputTensor(body.aiOnnx.neg([total]))
        return builder.aiOnnx.scan(ids, 2, body, 1)

    assert_matches_onnxruntime(make, floats(4), X, opset=11)
