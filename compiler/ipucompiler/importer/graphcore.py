"""Converters for PopART's ai.graphcore domain: arithmetic, calls and debugging. Its other families lie beside this."""

from functools import partial

import numpy as np

from ipucompiler.builder import Builder
from ipucompiler.formats import BOOL, FLOAT, is_float
from ipucompiler.graph import Tensor
from ipucompiler.importer.elementwise import drop, same_name, trains_with_dropout
from ipucompiler.importer.model_files import dtype_of
from ipucompiler.importer.nodes import Node, as_onnx, converter
from ipucompiler.ops.printing import PrintFormat

graphcore = partial(converter, domain="ai.graphcore")

_RENAMED = {"Gelu": "GeluTanh", "GeluErf": "Gelu", "NearbyInt": "Round", "Remainder": "Mod"}
_PRINT_FIELDS = {
    "summariseThreshold": "summarise_threshold",
    "edgeItems": "edge_items",
    "maxLineWidth": "line_width",
    "digits": "digits",
    "floatFormat": "float_format",
    "separator": "separator",
    "openBracket": "open_bracket",
    "closeBracket": "close_bracket",
}


@graphcore("Atan2", "Detach", "Expm1", "Fmod", "Log1p", *_RENAMED)
def primitive(b: Builder, node: Node) -> Tensor:
    return b.op(_RENAMED.get(node.type, node.type), *node.inputs)


graphcore("BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor")(same_name)


@graphcore("Nop", "TensorRemap")
def unchanged(b: Builder, node: Node) -> Tensor:
    """The compiler chooses every layout itself."""
    return node.inputs[0]


@graphcore("ShapedDropout")
def shaped_dropout(b: Builder, node: Node) -> Tensor:
    x, shape = node.inputs[0], tuple(node.attr("shape", ()))
    if np.broadcast_shapes(x.shape, shape) != x.shape:
        raise ValueError(f"a mask of shape {list(shape)} does not broadcast to {list(x.shape)}")
    return drop(b, x, node.attr("ratio", 0.5), shape=shape)[0] if trains_with_dropout(node) else x


@graphcore("CopyVarUpdate")
def copy_to_variable(b: Builder, node: Node) -> Tensor:
    """Gives the new value. It is the `updates` option that stores it in the variable."""
    variable, value = node.inputs
    return b.reshape(value, variable.shape)


@graphcore("Init")
def init(b: Builder, node: Node) -> Tensor:
    return b.full(node.attr("shape", ()), 0, dtype_of(node.attrs["data_type"], f"the result of {b.origin}"))


@graphcore("BitwiseXnor")
def bitwise_xnor(b: Builder, node: Node) -> Tensor:
    return b.op("BitwiseNot", as_onnx(b, node, "BitwiseXor", *node.inputs)[0])


@graphcore("Round")
def round_away_from_zero(b: Builder, node: Node) -> Tensor:
    x = node.inputs[0]
    nearest = b.op("Round", x)
    is_tie = b.op("Equal", b.op("Abs", b.sub(x, nearest)), 0.5)
    return b.op("Where", is_tie, b.add(x, b.mul(b.op("Sign", x), 0.5)), nearest)


@graphcore("Swish")
def swish(b: Builder, node: Node) -> Tensor:
    return b.mul(node.inputs[0], b.op("Sigmoid", node.inputs[0]))


@graphcore("Scale")
def scale(b: Builder, node: Node) -> Tensor:
    x = node.inputs[0]
    return b.cast(b.scale(x if is_float(x.dtype) else b.cast(x, FLOAT), node.attrs["scale"]), x.dtype)


@graphcore("ScaledAdd")
def scaled_add(b: Builder, node: Node) -> Tensor:
    """Each scale is an input if there is one, and else an attribute."""

    def term(index: int) -> Tensor:
        x, factor = node.inputs[index], node.input(2 + index)
        return b.mul(x, b.cast(factor, x.dtype)) if factor else b.scale(x, node.attr(f"scale{index}", 1))

    return b.add(term(0), term(1))


@graphcore("IncrementMod")
def increment_modulo(b: Builder, node: Node) -> Tensor:
    return b.op("Fmod", b.add(node.inputs[0], node.attrs["increment"]), node.attrs["modulus"])


@graphcore("Call")
def call(b: Builder, node: Node) -> list[Tensor]:
    """The callee is inlined, so that each call is planned for the layouts that it meets."""
    return node.importer.inline(node.attrs["callee"], node.inputs, node.scope)


@graphcore("PrintTensor")
def print_tensor(b: Builder, node: Node) -> Tensor:
    title, name = node.attr("title"), node.proto.input[0]
    fields = {field: node.attrs[key] for key, field in _PRINT_FIELDS.items() if key in node.attrs}
    if any(isinstance(value, int) and value < 0 for value in fields.values()):
        raise ValueError("no setting of its format can be negative")
    gradient_title = f"{title}_gradient" if title else f"Gradient___{name}"
    return b.op(
        "PrintTensor",
        node.inputs[0],
        format=PrintFormat(title or name, **fields),
        gradient_title=gradient_title if node.attr("print_gradient", 1) else None,
    )


@graphcore("Abort")
def abort(b: Builder, node: Node) -> list[Tensor]:
    b.op("Abort", node.input(0) or b.constant(True, BOOL))
    return []
