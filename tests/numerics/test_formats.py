import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

import ipusim
from ipucompiler.arithmetic import NEAREST
from ipucompiler.formats import HALF
from ipusim import check_against_float
from oracles import Net, assert_match, check, onnxruntime_outputs

BOTH_DEPTHS = pytest.mark.parametrize("tile_exact", [False, True])
f32, f16 = np.float32, np.float16


def result(net, device="tiny", tile_exact=False, **options):
    [value] = ipusim.compile(net.model(), device, **options).run(net.feeds, tile_exact=tile_exact).values()
    return value


def check_half(net):
    executable = ipusim.compile(net.model(), "tiny", precision="fp16")
    for tile_exact in False, True:
        assert_match(
            executable.run(net.feeds, tile_exact=tile_exact), onnxruntime_outputs(net.model(), net.feeds), 1e-2
        )
    return executable


@pytest.mark.parametrize("dtype", [f32, np.float64])
def test_rounding_agrees_with_numpy_at_and_around_every_tie(dtype):
    halves = np.arange(0x7C00, dtype=np.uint16).view(f16).astype(dtype)
    ties = (halves[1:] + halves[:-1]) / 2
    values = np.concatenate([halves, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    values = np.concatenate([values, -values])
    assert NEAREST.settle(values, HALF).tobytes() == values.astype(f16).astype(f32).tobytes()


def test_finite_overflow_saturates():
    net = Net()
    net.op("Mul", net.feed(np.array([300, -300, np.inf, np.nan, 1], f16)), f16(300))
    np.testing.assert_array_equal(result(net), [65504, -65504, np.inf, np.nan, 300])


@BOTH_DEPTHS
@pytest.mark.parametrize("device", ["tiny", "mk2"])
def test_half_partials_lose_accuracy_over_a_long_sum(device, tile_exact):
    net = Net(dtype=f16)
    x, w = net.random(16, 4096), net.random(4096, 16)
    net.op("MatMul", net.feed(x), w)
    exact = x.astype(float) @ w.astype(float)
    in_float, in_half = (np.std(result(net, device, tile_exact, partials=kind) - exact) for kind in ("float", "half"))
    assert 1.2 * in_float < in_half < 1e-2 * np.abs(exact).max()


@BOTH_DEPTHS
@pytest.mark.parametrize(("start", "spacing"), [(1, 2**-10), (-3, 2**-9), (0, 2**-24)])
def test_stochastic_rounding_is_unbiased_and_seeded(start, spacing, tile_exact):
    net, count = Net(), 20_000
    net.op("Cast", net.feed(np.full(count, start + spacing / 4, f32)), to=TensorProto.FLOAT16)
    first, again, other = (result(net, "tiny", tile_exact, stochastic_rounding=True, seed=seed) for seed in (1, 1, 2))
    steps = (first.astype(float) - start) / spacing
    assert set(steps) == {0, 1}
    assert abs(steps.mean() - 0.25) < 4 * (0.25 * 0.75 / count) ** 0.5
    assert (first == again).all()
    assert (first != other).any()


@BOTH_DEPTHS
@pytest.mark.parametrize(
    ("op_type", "x", "y", "fault"),
    [
        ("MatMul", f16(300), f16(300), "overflow"),
        ("Mul", f32(1e30), f32(1e30), "overflow"),
        ("Div", f32(1), f32(0), "division by zero"),
        ("Sub", f32(np.inf), f32(np.inf), "invalid"),
    ],
)
def test_float_checks_name_the_op(op_type, x, y, fault, tile_exact):
    net = Net()
    net.op(op_type, net.feed(np.full((2, 2), x)), np.full((2, 2), y), name="culprit")
    with pytest.raises(ipusim.Error, match=f"culprit.*{fault}"):
        result(net, "tiny", tile_exact, float_checks=True)


def test_float_checks_allow_infinite_masks():
    net = Net()
    net.op("Softmax", net.op("Add", net.input(2, 3), np.array([0, -np.inf, 0], f32)))
    check(net, float_checks=True)


@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("name", "FLOAT8E4M3FN FLOAT8E4M3FNUZ FLOAT8E5M2 FLOAT8E5M2FNUZ FLOAT4E2M1 FLOAT8E8M0".split())
def test_narrow_casts_follow_onnx(name, saturate):
    net = Net(opset=24)
    x = net.feed(np.array([0, 1e-7, 0.3, 1.5, -2.6, 250, 470, 1e6, -1e6, 3e38, np.inf], f32))
    net.op("Cast", x, to=getattr(TensorProto, name), saturate=saturate, round_mode="nearest")
    [expected] = ReferenceEvaluator(net.model()).run(None, net.feeds)
    np.testing.assert_array_equal(result(net).astype(f32), expected.astype(f32))


def test_a_foreign_type_gets_a_note():
    net = Net(dtype=ml_dtypes.bfloat16)
    net.op("Relu", net.input(4))
    assert "costed as half" in str(ipusim.compile(net.model(), "tiny").graph.notes)


def test_precision_costs_what_a_half_model_costs_and_keeps_the_users_types():
    def model(dtype):
        net = Net(dtype=dtype)
        net.op("Softmax", net.op("MatMul", net.input(8, 32), net.weight(32, 16, scale=0.2)))
        return net

    converted, stored = check_half(model(f32)), ipusim.compile(model(f16).model(), "tiny")
    assert converted.profile().to_dict()["cycles"] == stored.profile().to_dict()["cycles"]
    assert result(model(f16), precision="fp32").dtype == f16


def test_half_survives_masks():
    net = Net()
    kept = net.op("Cast", net.feed(np.array([1, 1, 0, 1])), to=TensorProto.FLOAT)
    net.op("Softmax", net.op("Add", net.input(3, 4), net.op("Mul", net.op("Sub", f32(1), kept), f32(-3.4e38))))
    check_half(net)


def test_half_survives_tiny_epsilons():
    net = Net()
    x = net.feed(np.array([0, 2], f32))
    net.op("Div", x, net.op("Max", x, f32(1e-12)))
    check_half(net)


def test_half_keeps_positions_and_indices_whole():
    net = Net()
    angles = net.op("Mul", net.op("Cast", net.feed(np.arange(4001, 4009)), to=TensorProto.FLOAT), f32(0.9))
    rows = net.op("Cast", net.feed(np.arange(4001, 4009, dtype=f32)), to=TensorProto.INT64)
    net.op("Mul", net.op("Sin", angles), net.op("Gather", net.weight(5000), rows))
    check_half(net)


@pytest.mark.parametrize("op_type", ["LayerNormalization", "ReduceL2"])
def test_half_sums_squares_in_float(op_type):
    net = Net()
    net.op(op_type, net.feed(net.random(4, 256) * 500), net.weight(256) if op_type != "ReduceL2" else [1])
    check_half(net)


@pytest.mark.parametrize("dtype", [f32, f16])
def test_half_sums_squares_over_windows_in_float(dtype):
    net = Net(dtype=dtype)
    net.op("LRN", net.feed(net.random(1, 8, 3, 3) * 500), size=3)
    check_half(net)


def test_half_tells_apart_the_values_that_set_a_shape():
    net = Net()
    net.op("Range", f32(4000), net.feed(f32(4096)), f32(1))
    executable = ipusim.compile(net.model(), "tiny", precision="fp16")
    assert [len(*executable.run({"x0": f32(limit)}).values()) for limit in (4096, 4097)] == [96, 97]


def test_batch_norm_is_folded_before_it_is_rounded():
    net = Net()
    conv = net.op("Conv", net.input(1, 3, 6, 6), net.weight(4, 3, 3, 3, scale=1e5))
    net.op("BatchNormalization", conv, net.weight(4), net.weight(4), net.weight(4), np.full(4, 1e11, f32))
    check_half(net)


def test_precision_reaches_loop_bodies_and_variables():
    def declared(*names):
        return [helper.make_empty_tensor_value_info(name) for name in names]

    net = Net()
    w = net.weight(8, 8, scale=0.3)
    nodes = [helper.make_node("MatMul", ["h", w], ["next"]), helper.make_node("Identity", ["go"], ["again"])]
    body = helper.make_graph(nodes, "body", declared("i", "go", "h"), declared("again", "next"))
    net.op("Loop", np.int64(3), np.True_, net.input(4, 8), body=body)
    executable = ipusim.compile(net.model(), "tiny", precision="fp16", variables=[w])
    assert {op.output.dtype for op in executable.graph.all_ops() if op.type == "MatMul"} == {HALF}
    executable.variables[w] = np.eye(8, dtype=f32) * f32(1.0001)
    np.testing.assert_array_equal(executable.variables[w], np.eye(8, dtype=f32), strict=True)
    np.testing.assert_array_equal(*executable.run(net.feeds).values(), net.feeds["x0"].astype(f16))


@BOTH_DEPTHS
@pytest.mark.parametrize("chip", ["c600", "mk2"])
def test_fp8_rounds_scaled_operands(chip, tile_exact):
    def rounded(x):
        scale = 2 ** np.ceil(np.log2(np.abs(x).max() / 240))
        return (x.astype(f16).astype(f32) / scale).astype(ml_dtypes.float8_e4m3fnuz).astype(f32) * scale

    net = Net()
    x, w = net.random(8, 64) * 1000, net.random(64, 16) / 1000
    net.op("MatMul", net.feed(x), w)
    actual = result(net, ipusim.Device.load(chip, tiles_per_ipu=4), tile_exact, precision="fp8")
    assert_match({"y": actual}, {"y": rounded(x) @ rounded(w)}, 3e-3)


def test_fp8_is_faster_only_where_it_is_native():
    def cycles(chip, precision):
        return ipusim.compile("matmul:256x512x256", ipusim.Device.load(chip, tiles_per_ipu=16), precision=precision)

    for chip, is_native in ("c600", True), ("mk2", False):
        quarter, half = (
            cycles(chip, precision).profile().to_dict()["cycles"]["total"] for precision in ("fp8", "fp16")
        )
        assert (quarter < half) == is_native


def test_the_check_blames_the_error_that_reaches_the_output():
    net = Net()
    x = net.feed(net.random(4, 8) * 1000)
    harmless = net.op("Tanh", net.op("Mul", x, f32(900)))
    big = net.op("Mul", net.op("Relu", x), f32(800), name="culprit")
    net.op("Add", harmless, net.op("Div", big, f32(800)))
    found = check_against_float(ipusim.compile(net.model(), "tiny", precision="fp16"), net.feeds)
    assert not found.matches
    assert "'culprit' (Mul)" in str(found)
    assert check_against_float(ipusim.compile(net.model(), "tiny"), net.feeds).matches


def test_overwriting_spares_what_only_looks_like_a_copy():
    net = Net(dtype=f16)
    x = net.op("Relu", net.input(4, 8))
    wide = net.op("Cast", x, to=TensorProto.FLOAT)
    check(net, net.op("Neg", x), net.op("Exp", wide))
