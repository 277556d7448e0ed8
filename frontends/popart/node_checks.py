"""The commonest faults in a graph, in PopART's words, which scripts match. The compiler reports all others."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, defs, helper

from popart.exceptions import popart_exception
from popart.model_files import attributes_of, opset_of
from popart.shapes import UNKNOWN, Scope
from popart.tensor_info import spaced


def check_nodes(model: onnx.ModelProto) -> Scope:
    """Gives the types that it has worked out on the way."""
    scope, opset = Scope(), opset_of(model) or defs.onnx_opset_version()
    scope.add_graph(model.graph, opset)
    for node in model.graph.node:
        check = _CHECKS.get(node.op_type)
        operands = [scope.types.get(name, UNKNOWN) for name in node.input]
        if check and operands and all(x.shape is not None for x in operands) and (fault := check(node, operands)):
            version = 1 if node.domain else defs.get_schema(node.op_type, opset).since_version
            inputs, outputs = ", ".join(node.input), ", ".join(node.output)
            op = f"Op({node.domain or 'ai.onnx'}.{node.op_type}:{version}, inputs=[{inputs}], outputs=[{outputs}])"
            raise popart_exception(fault.replace("<op>", op))
    return scope


def _mixed_types(operands: list[Any]) -> str | None:
    """Only floats against integers: other mixtures have an obvious meaning."""
    if len({"float" in helper.tensor_dtype_to_np_dtype(x.element).name for x in operands if x.element}) < 2:
        return None
    return f"incompatible types {' and '.join(TensorProto.DataType.Name(x.element) for x in operands)}"


def _binary(node: onnx.NodeProto, operands: list[Any]) -> str | None:
    shapes = " and ".join(spaced(x.shape) for x in operands)
    if mixed := _mixed_types(operands):
        return f"np broadcasting failed on '<op>', {mixed} (shapes {shapes})"
    try:
        if "axis" not in attributes_of(node):
            np.broadcast_shapes(*(x.shape for x in operands))
    except ValueError:
        return f"np broadcasting failed on '<op>', frames {shapes} are not aligned"
    return None


def _matmul(node: onnx.NodeProto, operands: list[Any]) -> str | None:
    sides = list(zip(("lhs", "rhs"), node.input, (x.shape for x in operands), strict=False))
    for side, name, shape in sides:
        if not shape:
            return f"<op> doesn't support scalar tensor {name} as the {side} input"
    if operands[0].shape[-1] != operands[-1].shape[-2:][0]:
        described = ", ".join(f"{side} '{name}' {spaced(shape)}" for side, name, shape in sides)
        return f"<op> contracting dimensions unequal: {described}"
    return (mixed := _mixed_types(operands)) and f"<op> has {mixed}"


def _conv(node: onnx.NodeProto, operands: list[Any]) -> str | None:
    group, channels = attributes_of(node).get("group", 1), [x.shape[1] for x in operands[:2] if len(x.shape) > 1]
    if group < 1:
        return f"Invalid value for group ({group}) in <op>. group must be greater than 0"
    if len(channels) == 2 and channels[0] != group * channels[1]:
        return (
            f"Invalid value for group ({group}) in <op>. The number of input channels ({channels[0]}) must equal "
            f"group times the channels of the weights ({channels[1]})"
        )
    return (mixed := _mixed_types(operands)) and f"<op> has {mixed}"


def _dropout(node: onnx.NodeProto, operands: list[Any]) -> str | None:
    if 0 <= (ratio := attributes_of(node).get("ratio", 0.5)) < 1:
        return None
    return f"{node.op_type} ratio value {ratio:g} is not valid. Please use a value in the interval [0,1) in <op>"


_CHECKS: dict[str, Callable[[onnx.NodeProto, list[Any]], str | None]] = {
    **dict.fromkeys(("Add", "Sub", "Mul", "Div", "Sum", "Mean", "Max", "Min"), _binary),
    **dict.fromkeys(("Dropout", "ShapedDropout"), _dropout),
    "MatMul": _matmul,
    "Conv": _conv,
}
