"""The commonest faults in a graph, in PopART's words, which scripts match. The compiler reports all others.

Some of these graphs would run on the simulator. They are refused because they would not run on an IPU.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, defs, helper, numpy_helper

from popart.exceptions import popart_exception
from popart.model_files import attributes_of, opset_of
from popart.shapes import UNKNOWN, Scope, Type, is_scaled_half
from popart.tensor_info import spaced

_RECURRENT_ACTIVATIONS = ("sigmoid", "tanh", "relu", "hardsigmoid")


class Node(NamedTuple):
    """A node whose operands all have known shapes."""

    proto: onnx.NodeProto
    operands: list[Any]
    attributes: dict[str, Any]
    scope: Scope

    def constant(self, index: int) -> list[Any] | None:
        stored = self.scope.constants.get(self.proto.input[index]) if index < len(self.proto.input) else None
        return None if stored is None else numpy_helper.to_array(stored).ravel().tolist()


Check = Callable[[Node], str | None]
"""Gives the fault, with `<op>` standing for the node."""

_CHECKS: dict[str, Check] = {}


def check_nodes(model: onnx.ModelProto) -> Scope:
    """Gives the types that it has worked out on the way."""
    scope, opset = Scope(), opset_of(model) or defs.onnx_opset_version()
    scope.add_graph(model.graph, opset)
    for node in (node for node in model.graph.node if node.op_type in _CHECKS):
        operands = [scope.types.get(name, UNKNOWN) for name in node.input if name]
        if any(x.shape is None or not x.element for x in operands):
            continue
        try:
            fault = _CHECKS[node.op_type](Node(node, operands, attributes_of(node), scope))
        except (LookupError, TypeError, ValueError):
            continue  # The node is malformed, and the compiler says how.
        if fault:
            is_standard = not node.domain and defs.has(node.op_type, opset)
            version = defs.get_schema(node.op_type, opset).since_version if is_standard else 1
            inputs, outputs = ", ".join(node.input), ", ".join(node.output)
            op = f"Op({node.domain or 'ai.onnx'}.{node.op_type}:{version}, inputs=[{inputs}], outputs=[{outputs}])"
            raise popart_exception(fault.replace("<op>", op))
    return scope


def _checks(*op_types: str) -> Callable[[Check], Check]:
    def register(check: Check) -> Check:
        _CHECKS.update(dict.fromkeys(op_types, check))
        return check

    return register


def _type_name(element: int) -> str:
    return TensorProto.DataType.Name(element)


def _mixed_types(operands: list[Type]) -> str | None:
    """Integers may mix, since PopART's indices have 32 bits where ONNX's have 64."""
    if len({x.element if x.is_float else None for x in operands}) < 2:
        return None
    return f"incompatible types {' and '.join(_type_name(x.element) for x in operands)}"


@_checks("Add", "Sub", "Mul", "Div", "Sum", "Mean", "Max", "Min")
def _binary(node: Node) -> str | None:
    shapes = " and ".join(spaced(x.shape) for x in node.operands)
    if not is_scaled_half(node.proto, node.operands) and (mixed := _mixed_types(node.operands)):
        return f"np broadcasting failed on '<op>', {mixed} (shapes {shapes})"
    try:
        if "axis" not in node.attributes:
            np.broadcast_shapes(*(x.shape for x in node.operands))
    except ValueError:
        return f"np broadcasting failed on '<op>', frames {shapes} are not aligned"
    return None


@_checks("Concat")
def _same_types(node: Node) -> str | None:
    return (mixed := _mixed_types(node.operands)) and f"<op> has {mixed}"


@_checks("MatMul")
def _matmul(node: Node) -> str | None:
    left, right = (x.shape for x in node.operands)
    sides = list(zip(("lhs", "rhs"), node.proto.input, (left, right), strict=True))
    for side, name, shape in sides:
        if not shape:
            return f"<op> doesn't support scalar tensor {name} as the {side} input"
    described = ", ".join(f"{side} '{name}' {spaced(shape)}" for side, name, shape in sides)
    if left[-1] != right[-2:][0]:
        return f"<op> contracting dimensions unequal: {described}"
    if any(1 not in pair and pair[0] != pair[1] for pair in zip(left[-3::-1], right[-3::-1], strict=False)):
        return f"np broadcasting failed on '<op>', the batch dimensions are not aligned: {described}"
    return _same_types(node)


@_checks("Conv")
def _conv(node: Node) -> str | None:
    group, (data, weights, *bias) = node.attributes.get("group", 1), (x.shape for x in node.operands)
    if group < 1:
        return f"Invalid value for group ({group}) in <op>. group must be greater than 0"
    if data[1] != group * weights[1]:
        return (
            f"Invalid value for group ({group}) in <op>. The number of input channels ({data[1]}) must equal "
            f"group times the channels of the weights ({weights[1]})"
        )
    if bias and math.prod(bias[0]) != weights[0]:
        return f"<op> has {weights[0]} output channels, and a bias of shape {spaced(bias[0])}"
    return _same_types(node)


@_checks("BatchNormalization", "InstanceNormalization")
def _norm(node: Node) -> str | None:
    x, *parameters = (x.shape for x in node.operands)
    expected = x[1 : 2 if node.attributes.get("spatial", 1) else None] or (1,)
    for name, shape in zip(node.proto.input[1:], parameters, strict=True):
        if shape != expected:
            return f"Input '{name}' of <op> has shape {spaced(shape)}, and not the expected shape {spaced(expected)}"
    return None


@_checks("LSTM", "GRU", "RNN")
def _recurrent(node: Node) -> str | None:
    for activation in map(bytes.decode, node.attributes.get("activations", ())):
        if activation.lower() not in _RECURRENT_ACTIVATIONS:
            return f"Activation function '{activation}' is not supported by <op>"
    if (given := node.attributes.get("hidden_size")) and given != (size := node.operands[2].shape[2]):
        return f"{node.proto.op_type}Op hidden_size attribute, {given}, does not match calculated hidden size, {size}."
    return None


@_checks("Dropout", "ShapedDropout")
def _dropout(node: Node) -> str | None:
    if not 0 <= (ratio := node.attributes.get("ratio", 0.5)) < 1:
        return f"{node.proto.op_type} ratio value {ratio:g} is not valid. Please use a value in the interval [0,1)"
    shape, mask = node.operands[0].shape, node.attributes.get("shape", ())
    if len(mask) > len(shape) or any(
        size not in (1, full) for size, full in zip(mask[::-1], shape[::-1], strict=False)
    ):
        return f"<op> has incompatible input tensor and dropout shape: {spaced(mask)} must broadcast to {spaced(shape)}"
    return None


@_checks("RandomNormal", "RandomUniform", "RandomNormalLike", "RandomUniformLike")
def _random(node: Node) -> str | None:
    if "seed" in node.attributes:
        return "<op>: Optional seed attribute is not supported. Use session::setRandomSeed instead."
    element = node.attributes.get("dtype", node.operands[0].element if node.operands else TensorProto.FLOAT)
    return None if Type(element, None).is_float else f"<op>: Unsupported data type requested: {_type_name(element)}"


@_checks("Reshape")
def _reshape(node: Node) -> str | None:
    if (node.constant(1) or []).count(-1) > 1:
        return "shape input to ReshapeOp can only use -1 to specify one unknown dimension, in <op>"
    return None


@_checks("Tile")
def _tile(node: Node) -> str | None:
    repeats, described = node.constant(1), f"In <op>, the 'repeats' tensor '{node.proto.input[1]}'"
    if repeats and min(repeats) < 0:
        return f"{described} has invalid value {min(repeats)}"
    if repeats is not None and len(repeats) != len(node.operands[0].shape):
        return f"{described} should have one element for each dimension of the data tensor"
    return None


@_checks("Reverse")
def _reverse(node: Node) -> str | None:
    axes, rank = node.attributes["dimensions"], len(node.operands[0].shape)
    for axis in axes:
        if not -rank <= axis < rank:
            return f"<op> has invalid dimension '{axis}' for input tensor of rank {rank}"
        if axes.count(axis) > 1:
            return f"Dimension {axis} appears multiple times in <op>"
    return None


@_checks("BitwiseNot", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseXnor")
def _bitwise(node: Node) -> str | None:
    types = [helper.tensor_dtype_to_np_dtype(x.element) for x in node.operands]
    if len({dtype.kind for dtype in types}) > 1 or types[0].kind not in "iub":
        return f"<op> takes integers of one type, not {' and '.join(_type_name(x.element) for x in node.operands)}"
    return None
