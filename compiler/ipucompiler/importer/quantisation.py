"""Converters for quantised ops. The chip has no integer matrix unit, so their products go at the rate of half."""

import ml_dtypes
import numpy as np

from ipucompiler.builder import Builder, resized
from ipucompiler.formats import FLOAT, is_float, widened
from ipucompiler.graph import Tensor
from ipucompiler.importer.model_files import dtype_of
from ipucompiler.importer.nodes import Node, as_onnx, converter
from ipucompiler.importer.products import matmul
from ipucompiler.importer.reductions import per_channel
from ipucompiler.importer.windows import sliding_windows
from ipucompiler.ops.narrow_casts import onnx_cast

UINT8, INT16, INT32 = np.dtype(np.uint8), np.dtype(np.int16), np.dtype(np.int32)


def spread(b: Builder, values: Tensor, x: Tensor, axis: int, block: int = 0) -> Tensor:
    """Shape scales or zero points, given for the tensor, along an axis or by blocks, to broadcast against `x`."""
    if values.size == 1:
        return b.reshape(values, ())
    if not block:
        return b.reshape(values, resized((1,) * x.rank, axis, x.shape[axis]))
    axis %= x.rank
    if values.shape != resized(x.shape, axis, -(-x.shape[axis] // block)):
        raise ValueError(f"scales of shape {list(values.shape)} do not match blocks of {block}")
    column = b.reshape(values, (*values.shape[: axis + 1], 1, *values.shape[axis + 1 :]))
    repeated = b.expand(column, resized(column.shape, axis + 1, block))
    return b.slice(b.reshape(repeated, resized(x.shape, axis, values.shape[axis] * block)), axis, 0, x.shape[axis])


def _scale_and_zero(b: Builder, node: Node) -> tuple[Tensor, Tensor | None]:
    x, zero, axis, block = node.inputs[0], node.input(2), node.attr("axis", 1), node.attr("block_size", 0)
    return spread(b, node.inputs[1], x, axis, block), zero and spread(b, zero, x, axis, block)


def to_integers(b: Builder, scaled: Tensor, zero: Tensor | None, dtype: np.dtype) -> Tensor:
    """Round to even, shift and saturate."""
    rounded, limits = b.cast(b.op("Round", scaled), widened(scaled.dtype)), ml_dtypes.iinfo(dtype)
    shifted = b.add(rounded, b.cast(zero, rounded.dtype)) if zero else rounded
    return b.cast(b.op("Clip", shifted, limits.min, limits.max), dtype)


def quantised(b: Builder, x: Tensor, scale: Tensor, zero: Tensor | None, dtype: np.dtype) -> Tensor:
    return to_integers(b, b.div(x, b.cast(scale, x.dtype)), zero, dtype)


def dequantised(b: Builder, x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    values = b.cast(x, FLOAT)
    return b.mul(b.sub(values, b.cast(zero, FLOAT)) if zero else values, b.cast(scale, FLOAT))


def _named_type(b: Builder, node: Node, attribute: str, default: np.dtype) -> np.dtype:
    return dtype_of(node.attrs[attribute], f"the {attribute} of {b.origin}") if node.attr(attribute) else default


@converter("QuantizeLinear")
def quantise(b: Builder, node: Node) -> Tensor:
    x, (scale, zero) = node.inputs[0], _scale_and_zero(b, node)
    dtype = zero.dtype if zero else _named_type(b, node, "output_dtype", UINT8)
    precision = _named_type(b, node, "precision", x.dtype if x.dtype == scale.dtype and is_float(x.dtype) else FLOAT)
    scaled = b.div(b.cast(x, precision), b.cast(scale, precision))
    if not is_float(dtype):
        return to_integers(b, scaled, zero, dtype)
    shifted = b.add(scaled, b.cast(zero, precision)) if zero else scaled
    return onnx_cast(b, shifted, dtype, node.attr("saturate", 1), "up")


@converter("DequantizeLinear")
def dequantise(b: Builder, node: Node) -> Tensor:
    scale, zero = _scale_and_zero(b, node)
    return b.cast(dequantised(b, node.inputs[0], scale, zero), _named_type(b, node, "output_dtype", scale.dtype))


def dynamically_quantised(b: Builder, x: Tensor) -> list[Tensor]:
    """The bytes, the scale and the zero point. The range always includes zero."""
    low, high = (b.op(kind, b.reshape(b.reduce(f"Reduce{kind}", x, range(x.rank)), ()), 0) for kind in ("Min", "Max"))
    scale = b.op("Where", b.op("Equal", high, low), 1, b.div(b.sub(high, low), 255))
    zero = quantised(b, b.op("Neg", low), scale, None, UINT8)
    return [quantised(b, x, scale, zero, UINT8), scale, zero]


@converter("DynamicQuantizeLinear")
def dynamic_quantise(b: Builder, node: Node) -> list[Tensor]:
    return dynamically_quantised(b, node.inputs[0])


def _centred(b: Builder, x: Tensor, zero: Tensor | None) -> Tensor:
    """The difference of two bytes needs nine bits."""
    dtype = FLOAT if is_float(x.dtype) else INT16
    return b.sub(b.cast(x, dtype), b.cast(zero, dtype)) if zero else b.cast(x, dtype)


def _per_row(b: Builder, values: Tensor) -> Tensor:
    return b.reshape(values, (values.size, 1)) if values.rank == 1 and values.size > 1 else _per_column(b, values)


def _per_column(b: Builder, values: Tensor) -> Tensor:
    return b.reshape(values, ()) if values.size == 1 else values


def integer_matmul(b: Builder, x: Tensor, w: Tensor, x_zero: Tensor | None, w_zero: Tensor | None) -> Tensor:
    x, w = _centred(b, x, x_zero and _per_row(b, x_zero)), _centred(b, w, w_zero and _per_column(b, w_zero))
    return matmul(b, x, w, to=FLOAT if is_float(x.dtype) else INT32)


def product_scale(b: Builder, x_scale: Tensor, w_scale: Tensor) -> Tensor:
    return b.mul(b.cast(_per_row(b, x_scale), FLOAT), b.cast(_per_column(b, w_scale), FLOAT))


def requantised(b: Builder, node: Node, sums: Tensor, scale: Tensor, y_scale: Tensor, y_zero: Tensor) -> Tensor:
    scaled = b.mul(b.cast(sums, FLOAT), b.div(scale, b.cast(_per_column(b, y_scale), FLOAT)))
    return as_onnx(b, node, "QuantizeLinear", scaled, b.constant(1, FLOAT), y_zero)[0]


@converter("MatMulInteger")
def matmul_integer(b: Builder, node: Node) -> Tensor:
    return integer_matmul(b, node.inputs[0], node.inputs[1], node.input(2), node.input(3))


@converter("QLinearMatMul")
def quantised_matmul(b: Builder, node: Node) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero = node.inputs
    sums = integer_matmul(b, x, w, x_zero, w_zero)
    return requantised(b, node, sums, product_scale(b, x_scale, w_scale), y_scale, y_zero)


def _integer_conv(b: Builder, node: Node, x: Tensor, w: Tensor, x_zero: Tensor | None, w_zero: Tensor | None) -> Tensor:
    x, w = _centred(b, x, x_zero and b.reshape(x_zero, ())), _centred(b, w, w_zero and spread(b, w_zero, w, 0))
    windows = sliding_windows(node, x.shape[2:], w.shape[2:])[0]
    return b.op("Conv", x, w, windows=windows, groups=node.attr("group", 1), to=INT32)


@converter("ConvInteger")
def conv_integer(b: Builder, node: Node) -> Tensor:
    return _integer_conv(b, node, node.inputs[0], node.inputs[1], node.input(2), node.input(3))


@converter("QLinearConv")
def quantised_conv(b: Builder, node: Node) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *bias = node.inputs
    sums = _integer_conv(b, node, x, w, x_zero, w_zero)
    sums = b.add(sums, per_channel(b, bias[0], sums)) if bias else sums
    return requantised(b, node, sums, b.mul(b.reshape(x_scale, ()), spread(b, w_scale, sums, 1)), y_scale, y_zero)
