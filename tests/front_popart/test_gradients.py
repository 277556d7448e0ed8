"""The gradient of every op that takes and gives floats, against finite differences of the op itself."""

import numpy as np
import pytest
import torch

import popart
from front_popart import test_graphcore_ops, test_onnx_ops
from front_popart.driving import assert_same, build, floats, new_session, prepared, step
from front_popart.test_onnx_ops import POSITIVE, Const, X

GRADIENT, SUM = popart.reservedGradientPrefix(), popart.ReductionType.Sum
STEP, PROBES = 2.0**-8, 6

# These are random or stop the gradient, or PopART has none for them either.
LEFT_OUT = "dropout shapeddropout detach det maxroipool dynamicquantizelinear dequantizelinear tfidfvectorizer".split()
NEWEST = {(case[0], len(case[2] or ()), str(case[3])): case for case in test_onnx_ops.CASES}
CASES = [("aiOnnx", *case) for case in NEWEST.values()]
CASES += [("aiGraphcore", method, 10, inputs, args, {}) for method, inputs, args, _ in test_graphcore_ops.CASES]
CASES += [(domain, "batchnormalization", 10, test_graphcore_ops.NORM, (5,), {}) for domain in ("aiOnnx", "aiGraphcore")]
CASES += [("aiOnnx", "roialign", 10, NEWEST["roialign", 3, "('avg', 2, 2, 2)"][2], ("max", 2, 2, 2), {})]
CASES = [
    case for case in CASES if case[1] not in LEFT_OUT and any(getattr(x, "dtype", 0) == "f" for x in case[3] or ())
]


def assert_gradients_match_differences(make, arrays, opset, differentiable=None):
    random = np.random.default_rng(0)
    builder, outputs, feed = build(make, *arrays, opset=opset)
    results = step(prepared(builder, outputs), feed)
    if not (results := {name: value for name, value in results.items() if value.dtype == np.float32}):
        return
    terms = []
    for name, value in results.items():
        weighted = builder.aiOnnx.mul([name, builder.aiOnnx.constant(random.normal(size=value.shape).astype("f"))])
        terms.append(builder.aiGraphcore.identityloss([weighted], SUM))
    loss = builder.aiOnnx.sum(terms)
    sources = [name for name, value in list(feed.items())[:differentiable] if value.dtype == np.float32]
    gradients = step(prepared(builder, [GRADIENT + name for name in sources], loss=loss), feed)

    session = prepared(builder, [loss])
    for name in sources:
        assert gradients[GRADIENT + name].shape == feed[name].shape
        for at in random.permutation(feed[name].size)[:PROBES]:
            nudge = (np.arange(feed[name].size) == at).reshape(feed[name].shape) * np.float32(STEP)
            losses = [step(session, feed | {name: np.array(feed[name] + side * nudge)})[loss] for side in (-1, 0, 1)]
            # Near a kink the slopes on the two sides differ, and the gradient lies between them.
            low, high = sorted(np.diff(losses) / STEP)
            slack = 5e-3 * max(1, abs(high), abs(losses[1]) / 5)
            assert low - slack <= gradients[GRADIENT + name].flat[at] <= high + slack, name


@pytest.mark.parametrize(
    ("domain", "method", "opset", "inputs", "args", "keywords"), CASES, ids=[f"{c[0]}.{c[1]}" for c in CASES]
)
def test_op(domain, method, opset, inputs, args, keywords):
    def make(builder, ids):
        operands = [builder.aiOnnx.constant(x.array) if isinstance(x, Const) else ids.pop(0) for x in inputs]
        outputs = getattr(getattr(builder, domain), method)(operands, *args, **keywords)
        return outputs[0] if method == "batchnormalization" else outputs

    arrays = [x for x in inputs if not isinstance(x, Const)]
    assert_gradients_match_differences(make, arrays, opset, 1 if method == "roialign" else None)


def through_call(builder, ids):
    callee = builder.createSubgraphBuilder()
    callee.addOutputTensor(callee.aiOnnx.sin([callee.aiOnnx.mul([callee.addUntypedInputTensor(), ids[1]])]))
    return builder.aiGraphcore.call(builder.aiGraphcore.call(ids[:1], 1, callee), 1, callee)


def through_if(builder, ids):
    branches = [builder.createSubgraphBuilder() for _ in range(2)]
    for branch, op in zip(branches, ("sub", "mul"), strict=True):
        branch.addOutputTensor(getattr(branch.aiOnnx, op)(ids))
    condition = builder.aiOnnx.greater(
        [builder.aiOnnx.reducesum(ids[1:], keepdims=0), builder.aiOnnx.constant(X[0, 0])]
    )
    return builder.aiOnnx.logical_if([condition], 1, *branches)


def through_loop(builder, ids):
    body = builder.createSubgraphBuilder()
    body.addInputTensor("INT64", [])
    body.addOutputTensor(body.addInputTensor("BOOL", []))
    body.addOutputTensor(body.aiOnnx.mul([body.addInputTensor("FLOAT", X.shape), ids[1]]))
    limits = [builder.addInitializedInputTensor(np.array(value)) for value in (3, True)]
    return builder.aiOnnx.loop([*limits, ids[0]], 1, body)


def through_scan(builder, ids):
    body = builder.createSubgraphBuilder()
    product = body.aiOnnx.mul([body.addInputTensor("FLOAT", [4]), body.addInputTensor("FLOAT", [4])])
    body.addOutputTensor(product)
    body.addOutputTensor(body.aiOnnx.sin([product]))
    return builder.aiOnnx.scan([builder.aiOnnx.reducesum(ids[:1], [0], 0), ids[1]], 2, body, 1)


def through_packed_data(builder, ids):
    callback = builder.createSubgraphBuilder()
    block = callback.addUntypedInputTensor()
    callback.addOutputTensor(callback.aiOnnx.mul([block, callback.aiOnnx.reducesum([block], [1])]))
    runs = [builder.aiOnnx.constant(np.uint32(values)) for values in ([0, 1], [1, 2])]
    return builder.aiGraphcore.packedDataBlock([builder.aiOnnx.mul(ids), *runs, *runs], [2], 3, 1, callback)


def through_one_hot_values(builder, ids):
    values = builder.reshape_const(builder.aiOnnx, [builder.aiOnnx.mul(ids)], [6, 2])
    indices, depth = (builder.aiOnnx.constant(np.int32(value)) for value in ([1, 3], 4))
    return builder.aiOnnx.onehot([indices, depth, builder.aiOnnx.reducesum([values], [0], 0)])


@pytest.mark.parametrize(
    "make", [through_call, through_if, through_loop, through_scan, through_packed_data, through_one_hot_values]
)
def test_subgraphs_and_other_paths(make):
    assert_gradients_match_differences(make, [X, POSITIVE], 11)


def test_a_confidently_wrong_softmax_still_has_a_gradient():
    logits, labels = np.float32([[40, 0, -40], [1, 2, 3]]), np.int32([2, 0])
    builder, [loss], feed = build(
        lambda b, ids: b.aiGraphcore.nllloss([b.aiOnnx.softmax(ids[:1]), ids[1]]), logits, labels
    )
    anchors = step(prepared(builder, [loss, GRADIENT + "input"], loss=loss), feed)
    expected = torch.nn.functional.cross_entropy(x := torch.tensor(logits, requires_grad=True), torch.tensor([2, 0]))
    assert_same(anchors.values(), [expected.detach(), *torch.autograd.grad(expected, x)])

    probabilities = step(prepared(builder, [GRADIENT + "Softmax:0"], loss=loss), feed)[GRADIENT + "Softmax:0"]
    assert_same([probabilities[1]], [np.float32([-0.5 / x[1].softmax(0)[0].item(), 0, 0])])


def test_only_floats_that_lead_to_the_loss_have_gradients():
    def make(builder, ids):
        terms = [builder.aiGraphcore.detach(ids[:1]), builder.aiOnnx.cast(ids[1:2], "FLOAT"), ids[2]]
        return builder.aiGraphcore.l1loss([builder.aiOnnx.sum(terms)], 1.0)

    builder, [loss], _ = build(make, X, np.int32(X), floats(4), X)
    new_session(builder, [GRADIENT + "input/2"], loss=loss)
    for name in ("input", "input/1", "input/3", "nothing"):
        with pytest.raises(popart.popart_exception, match=f"^Anchor tensor `{GRADIENT}{name}' not in Ir Tensors"):
            new_session(builder, [GRADIENT + name], loss=loss)


def test_an_op_with_no_gradient_is_named():
    builder, [loss], _ = build(lambda b, ids: b.aiGraphcore.l1loss([b.aiOnnx.det(ids)], 1), floats(2, 2), opset=11)
    with pytest.raises(popart.popart_exception, match=r"\(Det\) lies between the weights and the loss"):
        new_session(builder, [GRADIENT + "input"], loss=loss)
