"""onnxruntime's own ops, against onnxruntime."""

from functools import partial

import numpy as np
import pytest

import ipusim
from oracles import Net, check

F, I32 = np.float32, np.int32


@pytest.fixture
def net():
    net = Net()
    net.fused = partial(net.op, domain="com.microsoft")
    return net


def test_activations_and_norms(net):
    x, skip, scale, shift, bias = net.input(2, 5, 8), net.input(2, 5, 8), net.weight(8), net.weight(8), net.weight(8)
    results = [net.fused(op_type, x, bias) for op_type in ("BiasGelu", "FastGelu")]
    results += [net.fused(op_type, x) for op_type in ("Gelu", "FastGelu", "QuickGelu")]
    results += net.fused("SkipLayerNormalization", x, skip, scale, shift, bias, outputs=4)[::3]
    results += net.fused("SkipSimplifiedLayerNormalization", x, skip, scale, bias, outputs=4, epsilon=1e-3)[::3]
    check(net, *results, net.op("SimplifiedLayerNormalization", x, scale, axis=-1, epsilon=1e-2))


def test_embedding(net):
    words, segments = (net.feed(net.rng.integers(0, size, (2, 5), I32)) for size in (11, 2))
    tables, mask = [net.weight(size, 8) for size in (11, 9, 2)], net.feed(I32([[1] * 5, [1, 1, 1, 0, 0]]))
    net.fused("EmbedLayerNormalization", words, segments, *tables, net.weight(8), net.weight(8), mask, outputs=3)
    check(net)


def test_products(net):
    x, image = net.input(3, 2, 5, 4), net.input(1, 2, 6, 5)
    clip = {"activation": "Clip", "activation_params": [-0.5, 1.0]}
    results = [
        net.fused("FusedMatMul", x, net.input(3, 2, 7, 4), transB=1, alpha=0.3),
        net.fused("FusedMatMul", x, net.input(2, 5, 3, 6), transBatchA=1, transA=1),
        net.fused(
            "FusedGemm", net.input(3, 4), net.weight(4, 5), net.weight(5), activation="LeakyRelu", activation_alpha=0.2
        ),
        net.fused("FusedConv", image, net.weight(3, 2, 3, 3), net.weight(3), net.input(1, 3, 4, 3), **clip),
    ]
    check(net, *results)


@pytest.mark.parametrize("mask", [None, [5, 3], [5, 4, 0, 1], [[1] * 5, [1, 1, 0, 1, 0]], [np.tri(5), np.tri(5).T]])
def test_attention_masks(net, mask):
    inputs = (
        net.input(2, 5, 6),
        net.weight(6, 20, scale=0.5),
        net.weight(20),
        "" if mask is None else net.feed(I32(mask)),
    )
    net.fused("Attention", *inputs, "", net.input(1, 2, 5, 5), num_heads=2, qkv_hidden_sizes=[8, 8, 4])
    check(net)


def test_attention_with_a_past(net):
    inputs = net.input(2, 3, 8), net.weight(8, 24, scale=0.5), net.weight(24), "", net.input(2, 2, 2, 4, 4)
    net.fused("Attention", *inputs, outputs=2, num_heads=2, unidirectional=1)
    check(net)


def test_multi_head_attention(net):
    inputs = [net.input(2, 3, 8) for _ in range(3)]
    mask, past = net.feed(I32([[1] * 7, [0, 1, 1, 1, 0, 1, 1]])), [net.input(2, 2, 4, 4) for _ in range(2)]
    results = net.fused(
        "MultiHeadAttention", *inputs, net.weight(24), mask, "", *past, outputs=3, num_heads=2, unidirectional=1
    )
    check(net, *results, net.fused("MultiHeadAttention", inputs[0], *past, num_heads=2, scale=0.7))


@pytest.mark.parametrize(("batch", "length", "past"), [(2, 5, 0), (2, 1, 6), (1, 3, 4)])
@pytest.mark.parametrize("settings", [{}, {"do_rotary": 1, "local_window_size": 3, "softcap": 2.0}])
def test_group_query_attention(net, batch, length, past, settings):
    inputs = [net.input(batch, length, heads * 16) for heads in (4, 2, 2)] + [
        net.input(batch, 2, past, 16) for _ in "kv"
    ]
    inputs += [net.feed(I32([past + length - 1] * batch)), net.feed(I32(past + length))]
    inputs += [net.weight(9, 8), net.weight(9, 8)] if settings else []
    net.fused("GroupQueryAttention", *inputs, outputs=3, num_heads=4, kv_num_heads=2, **settings)
    check(net)


@pytest.mark.parametrize("positions", [[2], [[0, 3, 1], [4, 5, 6]]])
@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding(net, positions, interleaved):
    tables = net.weight(7, 2), net.weight(7, 2)
    net.fused("RotaryEmbedding", net.input(2, 3, 12), net.feed(positions), *tables, interleaved=interleaved)
    check(net)


@pytest.mark.parametrize("has_zero_points", [False, True])
def test_four_bit_weights(net, has_zero_points):
    zeros = [net.rng.integers(0, 256, (5, 2), np.uint8)] * has_zero_points
    packed = net.rng.integers(0, 256, (5, 3, 8), np.uint8)
    net.fused("MatMulNBits", net.input(2, 3, 40), packed, net.weight(5, 3), *zeros, K=40, N=5, bits=4, block_size=16)
    check(net)


@pytest.mark.parametrize("codebook", [0, 1])
def test_four_bit_codebooks(net, codebook):
    packed = net.rng.integers(0, 256, 103, np.uint8)
    net.fused("MatMulBnb4", net.input(3, 41), packed, net.weight(13), K=41, N=5, block_size=16, quant_type=codebook)
    check(net)


def test_quantised_layers(net):
    x, y, image = (net.feed(net.rng.integers(0, 256, shape, np.uint8)) for shape in ((4, 9), (4, 9), (2, 3, 5, 5)))
    w, terms, result = net.rng.integers(-60, 60, (9, 6), np.int8), (F(0.0213), np.uint8(121)), (F(0.0371), np.uint8(99))
    w_terms = F(0.011), np.int8(0)
    results = [
        net.fused(op_type, x, *terms, y, F(0.017), np.uint8(3), *result) for op_type in ("QLinearAdd", "QLinearMul")
    ]
    results += [
        net.fused("QLinearSigmoid", x, *terms, *result),
        net.fused("QLinearConcat", *result, x, *terms, y, *result, axis=1),
        net.fused("QLinearGlobalAveragePool", image, *terms, *result, channels_last=1),
        net.fused("QGemm", x, *terms, w, *w_terms, np.arange(6, dtype=I32), *result),
        net.fused("DynamicQuantizeMatMul", net.input(4, 9), w, *w_terms, net.weight(6)),
        net.fused("MatMulIntegerToFloat", x, w, terms[0], w_terms[0], terms[1], w_terms[1]),
    ]
    check(net, *results)


def test_a_rare_setting_is_refused_by_name(net):
    net.fused("Attention", net.input(1, 3, 8), net.weight(8, 24), net.weight(24), num_heads=2, do_rotary=1)
    with pytest.raises(ipusim.Error, match=r"attention0.*do_rotary"):
        ipusim.compile(net.model(), "tiny")
