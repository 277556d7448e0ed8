"""Converters for the fused and quantised layers that onnxruntime's optimisers write (the com.microsoft domain)."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from ipucompiler.builder import Builder
from ipucompiler.formats import FLOAT
from ipucompiler.graph import Tensor
from ipucompiler.importer import quantisation as quantised
from ipucompiler.importer.nodes import Node, as_onnx, converter
from ipucompiler.importer.products import gemm, matmul
from ipucompiler.importer.reductions import normalize, positions_along, scale_and_shift
from ipucompiler.importer.shapes import take
from ipucompiler.importer.windows import convolution

microsoft = partial(converter, domain="com.microsoft")

microsoft("QuantizeLinear")(quantised.quantise)
microsoft("DequantizeLinear")(quantised.dequantise)


def refuse_features(
    node: Node, attributes: Sequence[str] = (), inputs: Sequence[int] = (), outputs: Sequence[int] = ()
) -> None:
    """These ops have many rare settings. None is ignored in silence."""
    used = [f"attribute {name!r}" for name in attributes if node.attr(name) not in (None, 0, "NONE")]
    used += [f"input {at}" for at in inputs if node.input(at)] + [f"output {at}" for at in outputs if node.wants(at)]
    if used:
        raise ValueError(f"ipusim does not support its {' or '.join(used)}")


def plus(b: Builder, x: Tensor, addend: Tensor | None) -> Tensor:
    return b.add(x, addend) if addend else x


@microsoft("Gelu", "BiasGelu", "FastGelu")
def gelu(b: Builder, node: Node) -> Tensor:
    return b.op("GeluTanh" if node.type == "FastGelu" else "Gelu", plus(b, node.inputs[0], node.input(1)))


@microsoft("QuickGelu")
def quick_gelu(b: Builder, node: Node) -> Tensor:
    x = node.inputs[0]
    return b.mul(x, b.op("Sigmoid", b.scale(x, node.attr("alpha", 1.702))))


@microsoft("BiasSplitGelu")
def gated_gelu(b: Builder, node: Node) -> Tensor:
    x = b.add(*node.inputs)
    half = x.shape[-1] // 2
    return b.mul(b.slice(x, -1, 0, half), b.op("Gelu", b.slice(x, -1, half, None)))


@microsoft("BiasAdd")
def bias_add(b: Builder, node: Node) -> Tensor:
    x, bias, skip = node.inputs
    return b.add(b.add(x, bias), skip)


@converter("SimplifiedLayerNormalization")
def simplified_layer_norm(b: Builder, node: Node) -> list[Tensor]:
    """onnxruntime writes this one in ONNX's own domain."""
    x, scale = node.inputs
    result, _, _, inverse = normalize(b, x, range(node.axis(-1), x.rank), node.attr("epsilon", 1e-5), centred=False)
    return [scale_and_shift(b, result, scale, None), inverse]


@microsoft("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
def skip_layer_norm(b: Builder, node: Node) -> list[Tensor]:
    (x, skip, scale), centred = node.inputs[:3], node.type == "SkipLayerNormalization"
    shift, bias = (node.input(3), node.input(4)) if centred else (None, node.input(3))
    total = plus(b, b.add(x, skip), bias)
    result, mean, _, inverse = normalize(b, total, [total.rank - 1], node.attr("epsilon", 1e-12), centred)
    return [scale_and_shift(b, result, scale, shift), mean, inverse, total]


@microsoft("EmbedLayerNormalization")
def embed_layer_norm(b: Builder, node: Node) -> list[Tensor]:
    words, segments, word_table, position_table, segment_table, scale, shift, mask, positions = map(
        node.input, range(9)
    )
    if not (words and word_table and position_table):
        raise ValueError("it needs words, and tables of words and positions")

    def embedded(table: Tensor, indices: Tensor) -> Tensor:
        return as_onnx(b, node, "Gather", table, indices)[0]

    total = b.add(embedded(word_table, words), embedded(position_table, positions or positions_along(b, words, 1)))
    total = plus(b, total, segments and segment_table and embedded(segment_table, segments))
    result = scale_and_shift(b, normalize(b, total, [2], node.attr("epsilon", 1e-12))[0], scale, shift)
    lengths = b.flatten(b.reduce("ReduceSum", mask, [1])) if mask else b.full(words.shape[:1], 0, quantised.INT32)
    return [result, lengths, total]


@microsoft("FusedMatMul")
def fused_matmul(b: Builder, node: Node) -> Tensor:
    def operand(x: Tensor, side: str) -> Tensor:
        x = b.move_axis(x, 0, -2) if node.attr(f"transBatch{side}") else x
        return b.move_axis(x, -1, -2) if node.attr(f"trans{side}") else x

    return b.scale(matmul(b, *map(operand, node.inputs, "AB")), node.attr("alpha", 1))


@microsoft("FusedGemm")
def fused_gemm(b: Builder, node: Node) -> list[Tensor]:
    settings = {name: node.attr(f"activation_{name}") for name in ("alpha", "beta", "gamma")}
    return as_onnx(b, node, node.attr("activation", "Identity"), gemm(b, node), **settings)


@microsoft("FusedConv")
def fused_convolution(b: Builder, node: Node) -> list[Tensor]:
    activation = node.attr("activation", "Identity")
    names = ("min", "max") if activation == "Clip" else ("alpha", "beta")
    settings = dict(zip(names, node.attr("activation_params", ()), strict=False))
    return as_onnx(b, node, activation, plus(b, convolution(b, node), node.input(3)), **settings)


@microsoft("MatMulIntegerToFloat", "DynamicQuantizeMatMul")
def integer_matmul_to_float(b: Builder, node: Node) -> Tensor:
    x, w = node.inputs[:2]
    if node.type == "DynamicQuantizeMatMul":
        w_scale, w_zero, bias = node.inputs[2], node.input(3), node.input(4)
        x, x_scale, x_zero = quantised.dynamically_quantised(b, x)
        sums = quantised.integer_matmul(b, x, w, x_zero, w_zero)
    else:
        x_scale, w_scale, bias = node.inputs[2], node.inputs[3], node.input(6)
        sums = quantised.integer_matmul(b, x, w, node.input(4), node.input(5))
    scaled = b.mul(b.cast(sums, FLOAT), quantised.product_scale(b, x_scale, w_scale))
    return plus(b, b.cast(scaled, w_scale.dtype), bias)


@microsoft("QGemm")
def quantised_gemm(b: Builder, node: Node) -> Tensor:
    (x, x_scale, x_zero, w, w_scale, w_zero), y_scale, y_zero = node.inputs[:6], node.input(7), node.input(8)
    x, w = (b.move_axis(side, 0, 1) if node.attr(flag) else side for side, flag in ((x, "transA"), (w, "transB")))
    sums = plus(b, quantised.integer_matmul(b, x, w, x_zero, w_zero), node.input(6))
    scale = b.scale(quantised.product_scale(b, x_scale, w_scale), node.attr("alpha", 1))
    if y_scale and y_zero:
        return quantised.requantised(b, node, sums, scale, y_scale, y_zero)
    return b.mul(b.cast(sums, FLOAT), scale)


_QUANTISED_FORMS = "Add Mul Sigmoid LeakyRelu Softmax AveragePool GlobalAveragePool Concat".split()


@microsoft(*(f"QLinear{op_type}" for op_type in _QUANTISED_FORMS))
def quantised_form(b: Builder, node: Node) -> Tensor:
    """The float op, between conversions. Each operand comes with a scale and a zero point, and so does the result."""
    op_type, slots = node.type.removeprefix("QLinear"), [*node.slots, None]
    count = 3 * ((len(slots) - 2) // 3)
    operands, (scale, zero) = (
        (slots[2 : 2 + count], slots[:2]) if op_type == "Concat" else (slots[:count], slots[count:][:2])
    )
    triples = [operands[at : at + 3] for at in range(0, count, 3)]
    values = [as_onnx(b, node, "DequantizeLinear", *triple)[0] for triple in triples]
    settings = {name: value for name, value in node.attrs.items() if name not in ("channels_last", "opset")}
    if op_type == "Softmax" and node.attr("opset", 13) < 13:
        values, settings = [b.flatten(values[0], node.axis(-1))], {}
    values = [b.move_axis(x, -1, 1) if node.attr("channels_last") else x for x in values]
    result = as_onnx(b, node, op_type, *values, **settings)[0]
    result = b.move_axis(result, 1, -1) if node.attr("channels_last") else result
    result = b.reshape(result, node.inputs[0].shape) if op_type == "Softmax" else result
    assert operands[0]
    return as_onnx(b, node, "QuantizeLinear", result, scale, zero or b.constant(0, operands[0].dtype))[0]


def _unpacked(b: Builder, packed: Tensor, bits: int, rows: int) -> Tensor:
    """The codes in each row of bytes, low bits first."""
    if packed.dtype.kind not in "iu":
        raise ValueError(f"its packed codes should be bytes, and not {packed.dtype}")
    column = b.reshape(packed, (rows, packed.size // rows, 1))
    shifted = b.op("ShiftRight", column, b.constant(np.arange(0, 8, bits), packed.dtype))
    return b.flatten(b.op("BitwiseAnd", shifted, 2**bits - 1), 1)


@microsoft("MatMulNBits")
def block_quantised_matmul(b: Builder, node: Node) -> Tensor:
    """The weights stay one byte each on the tiles, and are widened for each product."""
    refuse_features(node, ["weight_prepacked"], inputs=[4])
    (x, packed, scales), zeros = node.inputs[:3], node.input(3)
    bits, block, columns, inner = node.attr("bits", 4), node.attrs["block_size"], node.attrs["N"], node.attrs["K"]
    if bits not in (2, 4, 8):
        raise ValueError(f"ipusim does not support codes of {bits} bits")
    blocks = -(-inner // block)
    codes = b.cast(b.reshape(_unpacked(b, packed, bits, columns), (columns, blocks, block)), x.dtype)
    if zeros and zeros.dtype == packed.dtype:
        zeros = b.cast(b.slice(_unpacked(b, zeros, bits, columns), 1, 0, blocks), x.dtype)
    centred = b.sub(codes, b.reshape(zeros, (columns, blocks, 1)) if zeros else 2 ** (bits - 1))
    weights = b.slice(b.flatten(b.mul(centred, b.reshape(scales, (columns, blocks, 1))), 1), 1, 0, inner)
    return plus(b, matmul(b, x, b.move_axis(weights, 0, 1)), node.input(5))


_FP4_MAGNITUDES = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
_NORMAL_FLOATS = (
    *(-1, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1),
)
_CODEBOOKS = {0: (*_FP4_MAGNITUDES, *-_FP4_MAGNITUDES), 1: _NORMAL_FLOATS}
"""The values of the codes of bitsandbytes' FP4 and NF4."""


@microsoft("MatMulBnb4")
def codebook_matmul(b: Builder, node: Node) -> Tensor:
    """Blocks run on from one row of the weights to the next, and a byte holds its first code in its high bits."""
    (x, packed, scales), columns, inner = node.inputs, node.attrs["N"], node.attrs["K"]
    codes = b.flatten(b.slice(_unpacked(b, packed, 4, packed.size), 1, None, None, -1))
    values = take(b, b.constant(_CODEBOOKS[node.attrs["quant_type"]], x.dtype), 0, b.cast(codes, quantised.INT16))
    values = b.slice(values, 0, 0, columns * inner)
    weights = b.mul(values, quantised.spread(b, b.flatten(scales), values, 0, node.attrs["block_size"]))
    weights = b.reshape(weights, (columns, inner))
    return matmul(b, x, b.move_axis(weights, 0, 1) if node.attr("transB", 1) else weights)
