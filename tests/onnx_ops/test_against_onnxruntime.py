"""Settings, opsets and shapes that ONNX's node tests leave out, at both depths."""

from itertools import product

import numpy as np
import pytest

import ipusim
from oracles import Net, check, device

F = np.float32


def indices(net, size, *shape):
    return net.feed(net.rng.integers(-size, size, shape))


@pytest.mark.parametrize(
    "settings",
    [
        {"strides": [2, 3], "pads": [1, 0, 2, 1], "output_padding": [1, 2]},
        {"strides": [2, 1], "dilations": [2, 3], "group": 2},
        {"strides": [2, 2], "auto_pad": "SAME_LOWER"},
        {"strides": [2, 2], "auto_pad": "SAME_UPPER", "group": 4},
        {"strides": [3, 2], "output_shape": [14, 13]},
        {"pads": [3, 2, 0, 2]},
    ],
)
def test_transposed_convolution(settings):
    net = Net()
    bias = net.weight(3 * settings.get("group", 1))
    net.op("ConvTranspose", net.input(2, 4, 5, 7), net.weight(4, 3, 3, 2), bias, **settings)
    assert check(net, target=device(14)).profile().to_dict()["ops"][0]["plan"]


@pytest.mark.parametrize("order", [0, 1])
def test_max_pool_indices(order):
    net = Net()
    settings = {"kernel_shape": [3, 2], "strides": [2, 1], "pads": [1, 0, 1, 1], "dilations": [1, 2]}
    net.op("MaxPool", net.input(2, 3, 7, 6), outputs=2, storage_order=order, **settings)
    check(net)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(
    "transformation", ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
)
def test_resize(mode, transformation):
    net, settings = Net(), {"mode": mode, "coordinate_transformation_mode": transformation}
    x = net.input(2, 3, 11, 37)
    results = [net.op("Resize", x, "", F([1, 1, *scales]), **settings) for scales in ([2, 3], [1.75, 0.5], [0.375, 1])]
    results += [net.op("Resize", x, "", "", np.array([2, 3, *sizes]), **settings) for sizes in ([1, 50], [29, 8])]
    check(net, *results)


@pytest.mark.parametrize(("op_type", "opset"), [("Upsample", 7), ("Upsample", 9), ("Resize", 10)])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resize_in_old_opsets(op_type, opset, mode):
    net, scales = Net(opset=opset), [1.0, 1.0, 2.5, 0.625 if op_type == "Resize" else 3.0]
    inputs, settings = ([], {"scales": scales}) if opset == 7 else ([F(scales)], {})
    net.op(op_type, net.input(1, 2, 5, 9), *inputs, mode=mode, **settings)
    check(net)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 5, 4), (2, 3, 7, 4)]),
        ("ij,jk,kl->li", [(3, 5), (5, 7), (7, 2)]),
        ("...ij,...jk", [(2, 1, 3, 5), (1, 4, 5, 2)]),
        ("iij,jk->ik", [(3, 3, 5), (5, 2)]),
        ("abc,cd->d", [(2, 3, 5), (5, 4)]),
        ("i,j", [(3,), (5,)]),
        ("zb,ba", [(3, 1), (1, 4)]),
        ("ab,ab,b->a", [(3, 5), (3, 5), (5,)]),
    ],
)
def test_einsum(equation, shapes):
    net = Net()
    net.op("Einsum", *(net.input(*shape) for shape in shapes), equation=equation)
    check(net)


@pytest.mark.parametrize("tiles", [4, 1472])
def test_picking_and_placing(tiles):
    net = Net()
    x, long = net.input(5, 7, 6), net.input(2, 9001)
    results = [net.op("GatherElements", x, indices(net, 7, 4, 9, 6), axis=1)]
    results += [net.op("GatherElements", long, indices(net, 9001, 2, 3), axis=-1)]
    results += [net.op("GatherND", x, indices(net, 6, 5, 3, depth), batch_dims=1) for depth in (1, 2)]
    results += [net.op("ScatterND", net.input(5003, 3), [[7], [-1], [2600]], net.input(3, 3))]
    for reduction in "add", "mul", "max", "min":
        results += [
            net.op("ScatterElements", long, indices(net, 9001, 2, 300), net.input(2, 300), axis=1, reduction=reduction)
        ]
        results += [
            net.op("ScatterElements", x, indices(net, 7, 4, 9, 5), net.input(4, 9, 5), axis=1, reduction=reduction)
        ]
        results += [net.op("ScatterND", x, indices(net, 5, 11, 2), net.input(11, 6), reduction=reduction)]
    for exclusive, reverse in product((0, 1), repeat=2):
        results += [net.op("CumSum", x, np.array(1), exclusive=exclusive, reverse=reverse)]
    check(net, *results, net.op("CumSum", net.input(30011), np.array(0)), target=device(tiles))


@pytest.mark.parametrize(("length", "k"), [(13, 13), (9001, 5), (50257, 50), (30011, 30011)])
@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_breaks_ties_by_position(length, k, largest):
    net = Net()
    net.op("TopK", net.feed(net.random(2, length).round(1)), np.array([k]), outputs=2, largest=largest)
    check(net, target=device(64))


@pytest.mark.parametrize("opset", [7, 9, 11, 12])
def test_old_opsets(opset):
    net = Net(opset=opset)
    x = net.input(2, 8, 4, 6)
    results = [net.op(op_type, x, axis=2) for op_type in ("Hardmax", "Softmax", "LogSoftmax", "LpNormalization")]
    results += [net.op(op_type, x, blocksize=2) for op_type in ("DepthToSpace", "SpaceToDepth")]
    results += [net.op("LpNormalization", x, p=1), net.op("GlobalLpPool", x, p=3)]
    results += [net.op("LpPool", x, kernel_shape=[2, 3], p=1, pads=[0, 1, 1, 0])]
    results += [
        net.op("MaxRoiPool", x, F([[1, 0, 0, 9, 6], [0, 2.6, 1, 3, 30]]), pooled_shape=[2, 3], spatial_scale=0.5)
    ]
    if opset >= 9:
        results += [net.op("Shrink", x, bias=0.3), net.op("MeanVarianceNormalization", x)]
    check(net, *results)


@pytest.mark.parametrize("opset", [10, 16])
@pytest.mark.parametrize(("mode", "samples"), [("avg", 0), ("avg", 2), ("max", 1)])
def test_aligned_regions(opset, mode, samples):
    net, regions = Net(opset=opset), F([[0, 0, 17, 12], [3.3, 4.1, 4, 5], [-6, 2, 25, 30]])
    settings = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5, "mode": mode, "sampling_ratio": samples}
    net.op("RoiAlign", net.input(2, 3, 7, 9), net.feed(regions), net.feed([1, 0, 1]), **settings)
    check(net)


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_grid_sample(mode):
    net = Net(opset=16)
    x, grid = net.input(2, 3, 5, 7), net.input(2, 4, 6, 2)
    choices = product(("zeros", "border", "reflection"), (0, 1))
    check(net, *(net.op("GridSample", x, grid, mode=mode, padding_mode=p, align_corners=a) for p, a in choices))


def test_deformable_convolution():
    net = Net(opset=22)
    inputs = (
        net.input(2, 4, 6, 5),
        net.weight(6, 2, 3, 2),
        net.input(2, 24, 3, 5),
        net.weight(6),
        net.input(2, 12, 3, 5),
    )
    net.op("DeformConv", *inputs, group=2, offset_group=2, strides=[2, 1], pads=[1, 0, 1, 1])
    check(net)


def test_the_reference_fallback_in_an_old_opset_is_marked_and_never_free():
    net = Net(opset=17)
    results = net.op("DFT", net.input(2, 8, 6, 1), onesided=1), net.op("Det", net.input(3, 4, 4))
    for row in check(net, *results).profile().to_dict()["ops"]:
        assert row["estimated"] and row["cycles"] > 0


def test_a_loss_over_a_large_vocabulary_is_spread_over_the_tiles():
    net = Net()
    net.op("SoftmaxCrossEntropyLoss", net.input(128, 30522), net.feed(np.arange(128)))
    profile = ipusim.compile(net.model()).profile().to_dict()
    assert profile["memory"]["fits"] and not profile["ops"][0]["estimated"]


def test_short_time_transform_of_a_flat_signal():
    net = Net(opset=17)
    net.op("STFT", net.input(2, 103), np.array(5), net.weight(20), np.array(20))
    check(net)


def test_layers_share_one_causal_mask():
    net = Net(opset=23)
    x = net.input(1, 2, 9, 4)
    for _ in range(3):
        x = net.op("Attention", x, x, x, is_causal=1)
    assert len({x for op in check(net).graph.ops for x in op.inputs if x.load and x.size > 1}) == 1


def test_quantised_products_with_a_scale_for_each_channel():
    net = Net()
    x, image = (net.feed(net.rng.integers(0, 256, shape, np.uint8)) for shape in ((2, 5, 33), (2, 4, 7, 6)))
    w, kernel = (net.rng.integers(-60, 60, shape, np.int8) for shape in ((33, 6), (6, 2, 3, 3)))
    x_terms, w_terms = (F(0.02), np.uint8(120)), (net.rng.uniform(0.01, 0.02, 6).astype(F), np.zeros(6, np.int8))
    bias = net.rng.integers(-999, 999, 6, np.int32)
    results = [
        net.op("MatMulInteger", x, w, np.uint8(7), np.arange(6, dtype=np.int8)),
        net.op("QLinearMatMul", x, *x_terms, w, *w_terms, F(0.07), np.uint8(128)),
        net.op("QLinearConv", image, *x_terms, kernel, *w_terms, F(0.05), np.uint8(100), bias, group=2, pads=[1] * 4),
    ]
    check(net, *results)


def test_quantised_weights_stay_small_on_the_tiles():
    def weight_bytes(is_quantised):
        net, codes = Net(), np.ones((256, 256), np.int8)
        w = net.op("DequantizeLinear", codes, F(0.5)) if is_quantised else codes.astype(F)
        net.op("MatMul", net.input(4, 256), w)
        return check(net).profile().to_dict()["memory"]["worst_tile"]["bytes_by_kind"]["weights"]

    assert weight_bytes(True) < 0.3 * weight_bytes(False)


def test_sequences_inside_a_graph():
    net = Net()
    parts = net.op("SplitToSequence", net.input(3, 7), np.array(3), axis=1)
    longer = net.op("SequenceInsert", net.op("SequenceErase", parts, np.array(0)), net.input(3, 2), np.array(-1))
    rows = net.op("SplitToSequence", net.input(3, 7), keepdims=0)
    results = [net.op("ConcatFromSequence", longer, axis=1), net.op("ConcatFromSequence", rows, axis=-1, new_axis=1)]
    check(net, *results, net.op("SequenceAt", parts, net.feed(-1)), net.op("SequenceLength", longer))
