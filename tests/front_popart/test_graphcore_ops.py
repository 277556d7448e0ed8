"""Every `aiGraphcore` method against torch or NumPy: values, shapes and types, in the session and in the Builder."""

import itertools

import numpy as np
import pytest
import torch
from torch.nn import functional

import popart
from front_popart.driving import RANDOM, assert_same, build, evaluate, floats, prepared, step

Reduction, Scatter = popart.ReductionType, popart.ScatterReduction
X, Y, ROW, IMAGE = floats(3, 4) * 3, floats(3, 4), floats(4, low=0.5), floats(2, 4, 6, 6)
INTS, OTHER_INTS = RANDOM.integers(-99, 99, (2, 3, 4), np.int32)
HALVES = np.float32([-2.5, -0.5, 0.49999997, 0.5, 1.5, 2.5, 2.6])
PROBABILITIES, LABELS = floats(2, 3, 5, low=0.1), np.int32([[0, 4, 2], [2, 1, 3]])
REDUCTIONS = {Reduction.Mean: "mean", Reduction.Sum: "sum", Reduction.NoReduction: "none"}
t = torch.tensor


def reduced(values, reduction):
    return {"mean": np.mean, "sum": np.sum, "none": np.asarray}[REDUCTIONS[reduction]](values)


def nll(reduction, log_probabilities, ignored=-100):
    return functional.nll_loss(
        t(log_probabilities).transpose(1, 2), t(LABELS).long(), reduction=REDUCTIONS[reduction], ignore_index=ignored
    )


def with_window(x, values):
    """x with rows 1 and 2 of columns 3 and 0 replaced: windows wrap around."""
    result = x.copy()
    result[np.ix_([1, 2], [3, 0])] = values
    return result


WINDOW, START, PATCH = X[np.ix_([1, 2], [3, 0])], np.uint32([1, 3]), floats(2, 2)


def scattered(source, index, size, mode, initial=None):
    index = t(index).long().reshape(index.shape + (1,) * (source.ndim - index.ndim)).expand(source.shape)
    start = torch.full((size, *source.shape[1:]), float(mode == "prod")) if initial is None else t(initial)
    return start.scatter_reduce(0, index, t(source), mode, include_self=initial is not None)


def group_norm(x, scale, bias):
    groups = x.reshape(4, -1)
    return [functional.group_norm(t(x), 2, t(scale), t(bias)), groups.mean(1), 1 / np.sqrt(groups.var(1) + 1e-5)]


def lstm(x, weights, biases, state):
    layer = torch.nn.LSTM(x.shape[2], weights.shape[2])
    stacked = t(np.concatenate([weights[gate].T for gate in (1, 0, 2, 3)]))
    values = [stacked[:, : x.shape[2]], stacked[:, x.shape[2] :], t(biases[[1, 0, 2, 3]]).flatten(), torch.zeros(20)]
    layer.load_state_dict(dict(zip(layer.state_dict(), values, strict=True)))
    with torch.no_grad():
        sequence, (_, cell) = layer(t(x), (t(state[:1]), t(state[1:])))
    return [sequence, cell[0]]


def sequence_slice(zero):
    result = np.zeros((6, 4), np.float32) if zero else np.ones((6, 4), np.float32)
    result[4:6], result[0:1] = X[0:2], X[2:3]
    return result


def ctc(reduction):
    lengths = [t(array).long() for array in CTC[1:]]
    return functional.ctc_loss(t(CTC[0]), *lengths, blank=0, reduction=REDUCTIONS[reduction])


def linear_spline(pseudo, sizes, is_open):
    basis, index = np.ones((len(pseudo), 4), np.float32), np.zeros((len(pseudo), 4), np.int32)
    for edge, corner, axis in itertools.product(range(len(pseudo)), range(4), range(2)):
        upper, position = corner >> axis & 1, pseudo[edge, axis] * (sizes[axis] - is_open[axis])
        basis[edge, corner] *= position % 1 if upper else 1 - position % 1
        index[edge, corner] += (int(position) + upper) % sizes[axis] * (sizes[0] if axis else 1)
    return [basis, index]


def with_int32(pair):
    return [pair[0], pair[1].int()]


NORM = [IMAGE, floats(4), floats(4), floats(4), floats(4, low=0.5)]
LSTM = [floats(4, 2, 3), floats(4, 8, 5), floats(4, 5), floats(2, 2, 5)]
CTC = [t(floats(6, 3, 4)).log_softmax(2).numpy(), np.uint32([[1, 1, 2], [3, 2, 0], [0, 0, 0]])]
CTC += [np.uint32([6, 4, 5]), np.uint32([3, 2, 0])]
SEQUENCES = [X, np.ones((6, 4), np.float32), np.uint32([2, 1, 0]), np.uint32([0, 2, 1]), np.uint32([4, 0, 3])]
SPLINE = [floats(5, 2, low=0), np.int32([4, 3]), np.uint8([1, 0])]
WEIGHTING = [floats(5, 3), floats(12, 3, 2), *linear_spline(*SPLINE)]
TARGETS, GROUPED = np.uint32([3, 0, 3]), np.uint32([[2, 0], [1, 1], [3, 0]])
SCATTERS = {Scatter.Sum: "sum", Scatter.Max: "amax", Scatter.Min: "amin", Scatter.Mul: "prod"}
PIXELS, OFFSETS, SCALES = floats(1, 2, 2, 3), floats(3), floats(3)

# Method, inputs, further arguments, expected results.
CASES = [
    *((name, [X], (), X) for name in ("detach", "nop", "tensorremap")),
    ("shapeddropout", [X], ([3, 1],), X),
    ("gelu", [X], (), functional.gelu(t(X), approximate="tanh")),
    ("geluerf", [X], (), functional.gelu(t(X))),
    ("swish", [X], (), functional.silu(t(X))),
    ("expm1", [Y], (), np.expm1(Y)),
    ("log1p", [Y], (), np.log1p(Y)),
    ("round", [HALVES], (), np.float32([-3, -1, 0, 1, 2, 3, 3])),
    ("nearbyint", [HALVES], (), np.rint(HALVES)),
    ("atan2", [X, Y], (), np.arctan2(X, Y)),
    ("fmod", [X, ROW], (), np.fmod(X, ROW)),
    ("remainder", [X, ROW], (), np.remainder(X, ROW)),
    ("bitwisenot", [INTS], (), ~INTS),
    ("bitwiseand", [INTS, OTHER_INTS], (), INTS & OTHER_INTS),
    ("bitwiseor", [INTS, OTHER_INTS], (), INTS | OTHER_INTS),
    ("bitwisexor", [INTS, OTHER_INTS], (), INTS ^ OTHER_INTS),
    ("bitwisexnor", [INTS, OTHER_INTS], (), ~(INTS ^ OTHER_INTS)),
    ("scale", [X], (0.3,), X * 0.3),
    ("scale", [INTS], (2.5,), np.int32(INTS * 2.5)),
    ("scaledadd", [X, Y], (2, -3), 2 * X - 3 * Y),
    ("scaledadd", [X, Y, np.array(2, np.float32), np.array(4, np.float32)], (), 2 * X + 4 * Y),
    ("incrementmod", [np.abs(INTS)], (2, 5), (np.abs(INTS) + 2) % 5),
    *(("l1loss", [X], (0.1, kind), reduced(0.1 * np.abs(X), kind)) for kind in REDUCTIONS),
    *(("identityloss", [X], (kind,), reduced(X, kind)) for kind in REDUCTIONS),
    *(("nllloss", [PROBABILITIES, LABELS], (kind,), nll(kind, np.log(PROBABILITIES))) for kind in REDUCTIONS),
    *(("nllloss", [PROBABILITIES, LABELS], (kind, 2, True), nll(kind, PROBABILITIES, 2)) for kind in REDUCTIONS),
    *(("ctcloss", CTC, (kind,), ctc(kind)) for kind in REDUCTIONS),
    ("groupnormalization", NORM[:3], (2,), group_norm(*NORM[:3])),
    ("batchnormalization", NORM, (1,), functional.batch_norm(t(IMAGE), *map(t, NORM[3:]), *map(t, NORM[1:3]))),
    ("lstm", LSTM, (), lstm(*LSTM)),
    ("lstm", LSTM, (0,), [lstm(*LSTM)[0][-1], lstm(*LSTM)[1]]),
    ("normalize_image", [PIXELS, OFFSETS, SCALES], (2,), functional.pad(t((PIXELS * 2 - OFFSETS) * SCALES), (0, 1))),
    ("splinebasis", SPLINE, (1,), linear_spline(*SPLINE)),
    (
        "splineweighting",
        WEIGHTING,
        (),
        np.einsum("ei,esio,es->eo", WEIGHTING[0], WEIGHTING[1][WEIGHTING[3]], WEIGHTING[2]),
    ),
    ("reshape", [X], ([2, 6],), X.reshape(2, 6)),
    ("reverse", [IMAGE], ([0, 3],), IMAGE[::-1, :, :, ::-1]),
    ("slice", [X], ([-1], [1], [1]), X[:, 1:-1]),
    ("subsample", [X], ([2, 3],), X[::2, ::3]),
    ("depthtospace", [IMAGE], (2, "CRD"), functional.pixel_shuffle(t(IMAGE), 2)),
    ("dynamicslice", [X, START], ([0, 1], [2, 2]), WINDOW),
    ("dynamicslice", [X, np.array(2, np.uint32), ROW], ([0], [1]), X[2]),
    ("dynamicupdate", [X, START, PATCH], ([0, 1], [2, 2]), with_window(X, PATCH)),
    ("dynamicadd", [X, START, PATCH], ([0, 1], [2, 2]), with_window(X, WINDOW + PATCH)),
    ("dynamiczero", [X, START], ([0, 1], [2, 2]), with_window(X, 0)),
    *(("sequenceslice", SEQUENCES, (zero,), sequence_slice(zero)) for zero in (0, 1)),
    ("groupedgather", [X, GROUPED], (1, 3), np.take_along_axis(X, GROUPED, 1)),
    *(("scatterreduce", [X, TARGETS[:, None]], (5, 0, k), scattered(X, TARGETS, 5, m)) for k, m in SCATTERS.items()),
    *(
        ("scatterreduce", [X, abs(INTS) % 3, Y], (3, 0, kind), scattered(X, abs(INTS) % 3, 3, mode, Y))
        for kind, mode in SCATTERS.items()
    ),
    ("groupedscatterreduce", [X, abs(INTS) % 2], (2, 1, Scatter.Sum, 3), scattered(X.T, abs(INTS.T) % 2, 2, "sum").T),
    ("sort", [X], (0, 1), with_int32(t(X).sort(0, descending=True))),
    ("reducemedian", [X], ([1], 0), with_int32(t(X).median(1))),
    *(
        ("bucketize", [HALVES, HALVES[1:5]], (r,), np.int32(np.searchsorted(HALVES[1:5], HALVES, s)))
        for r, s in enumerate(["left", "right"])
    ),
]
TESTED_ALONE = """abort call copyvarupdate ctcbeamsearchdecoder init multiconv packedDataBlock printtensor version
    replicatedallgather replicatedallreduce replicatedreducescatter"""


def test_every_method_has_a_case():
    methods = {name for name in dir(popart.Builder().aiGraphcore) if not name.startswith("_")}
    assert methods - {case[0] for case in CASES} == set(TESTED_ALONE.split())


@pytest.mark.parametrize(("method", "inputs", "args", "expected"), CASES, ids=[case[0] for case in CASES])
def test_op(method, inputs, args, expected):
    builder, outputs, feed = build(lambda b, ids: getattr(b.aiGraphcore, method)(ids, *args), *inputs)
    anchors = step(prepared(builder, outputs), feed)
    assert_same([anchors[name] for name in outputs], expected if isinstance(expected, list) else [expected])
    for name in outputs:
        assert popart.TensorInfo(anchors[name]) == popart.TensorInfo(
            builder.getTensorDtypeString(name), builder.getTensorShape(name)
        )


def test_strided_group_norm():
    order = [0, 2, 1, 3]
    results = evaluate(
        lambda b, ids: b.aiGraphcore.groupnormalization(ids, 2), *NORM[:3], groupNormStridedChannelGrouping=True
    )
    assert_same(results[:1], [group_norm(IMAGE[:, order], NORM[1][order], NORM[2][order])[0][:, order]])


def test_init():
    results = evaluate(lambda b, _: b.aiGraphcore.init([2, 3], popart.DataType.INT32, popart.InitType.Zero, "name"))
    assert_same(results, [np.zeros((2, 3), np.int32)])


def test_multiconv():
    first, second = floats(3, 4, 3, 3), floats(2, 2, 1, 1)
    results = evaluate(
        lambda b, ids: b.aiGraphcore.multiconv([ids[:2], ids[::2]], strides=[[2, 2], [1, 1]]), IMAGE, first, second
    )
    assert_same(
        results, [functional.conv2d(t(IMAGE), t(first), stride=2), functional.conv2d(t(IMAGE), t(second), groups=2)]
    )


def test_a_callee_takes_each_calls_shapes_and_sees_its_parent():
    def make(builder, ids):
        callee = builder.createSubgraphBuilder()
        callee.addOutputTensor(
            callee.aiGraphcore.scale([callee.aiOnnx.add([callee.addUntypedInputTensor(), ids[2]])], 2)
        )
        outputs = [builder.aiGraphcore.call([name], 1, callee)[0] for name in ids[:2]]
        assert [builder.getTensorShape(name) for name in outputs] == [[3, 4], [2, 4]]
        return outputs

    assert_same(evaluate(make, X, Y[:2], ROW), [2 * (X + ROW), 2 * (Y[:2] + ROW)])


def test_packed_data_block():
    def make(builder, ids):
        callback = builder.createSubgraphBuilder()
        block = callback.addUntypedInputTensor()
        callback.addOutputTensor(callback.aiOnnx.add([block, callback.aiOnnx.reducesum([block], [1])]))
        return builder.aiGraphcore.packedDataBlock([*ids, *ids[1:]], [3], 6, 2, callback)

    data, offsets, lengths = floats(6, 2), np.uint32([0, 1, 4, 5]), np.uint32([1, 3, 1, 1])
    expected = np.concatenate([part + part.sum(axis=0) for part in np.split(data, offsets[1:])])
    assert_same(evaluate(make, data, offsets, lengths), [expected])


def test_copyvarupdate_carries_a_value_to_the_next_run():
    def make(builder, ids):
        total = builder.addInitializedInputTensor(np.zeros_like(X))
        return builder.aiGraphcore.copyvarupdate([total, builder.aiOnnx.add([total, *ids])])

    builder, [total], feed = build(make, X)
    session = prepared(builder, [total])
    assert_same([step(session, feed)[total] for _ in range(2)], [X, 2 * X])


def test_abort_stops_the_run_only_when_its_input_is_set():
    builder, [y], _ = build(lambda b, ids: b.aiGraphcore.abort(ids) or b.aiOnnx.neg(ids), np.int32([0]))
    session = prepared(builder, [y])
    step(session, {"input": np.int32([0])})
    with pytest.raises(popart.poplar_runtime_error, match="aborted"):
        step(session, {"input": np.int32([1])})


def test_beam_search_finds_the_likeliest_labels():
    scores = t(floats(4, 1, 3) * 2).log_softmax(2).numpy()
    totals = {}
    for path in itertools.product(range(3), repeat=4):
        labels = tuple(label for label, _ in itertools.groupby(path) if label)
        totals[labels] = np.logaddexp(totals.get(labels, -np.inf), scores[range(4), 0, path].sum())
    best = sorted(totals, key=totals.get, reverse=True)[:2]
    results = evaluate(lambda b, ids: b.aiGraphcore.ctcbeamsearchdecoder(ids, top_paths=2), scores, np.uint32([4]))
    padded = [[*labels, *[0] * (4 - len(labels))] for labels in best]
    assert_same(results, [np.float32([[totals[x] for x in best]]), np.uint32([[*map(len, best)]]), np.uint32([padded])])


@pytest.mark.parametrize("mode", ["input_channels", "reducing_dim", "output_channels"])
def test_a_serialised_matmul_is_several_products(mode):
    left, right = floats(2, 6, 9), floats(9, 3)
    builder, [y], feed = build(lambda b, ids: b.aiOnnx.matmul(ids), left, right)
    builder.setSerializeMatMul({y}, mode, 3)
    session = prepared(builder, [y])
    assert session._serializeIr().count('"type":"MatMul"') == 3
    assert_same([step(session, feed)[y]], [left @ right])
    builder.setSerializeMatMul({y}, mode, 4)
    with pytest.raises(popart.popart_exception, match="Invalid serialisation factor 4"):
        prepared(builder, [y])
