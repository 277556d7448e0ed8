"""Converters for arithmetic, logic and activations."""

from functools import reduce

import numpy as np

from ipucompiler import folding
from ipucompiler.builder import Builder, Operand
from ipucompiler.formats import BOOL, FLOAT, HALF, is_float
from ipucompiler.graph import SEED, Tensor
from ipucompiler.importer.model_files import dtype_of
from ipucompiler.importer.nodes import Node, converter
from ipucompiler.ops.narrow_casts import onnx_cast


@converter(
    *"Abs Acos Acosh Asin Asinh Atan Atanh BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Ceil Cos Cosh Erf Exp".split(),
    *"Expm1 Floor GreaterOrEqual IsNaN LessOrEqual Log Log1p Neg Not Reciprocal Relu Round Sigmoid".split(),
    *"Sign Sin Sinh Softplus Sqrt Tan Tanh Where".split(),
)
def same_name(b: Builder, node: Node) -> Tensor:
    if node.type.startswith("Bitwise") and any(is_float(x.dtype) for x in node.inputs):
        raise ValueError("it takes integers, and is given floats")
    return b.op(node.type, *node.inputs)


@converter("Identity")
def identity(b: Builder, node: Node) -> Tensor:
    [x] = node.inputs
    return x


@converter("Add", "Sub", "Mul", "Div", "And", "Or", "Xor", "Equal", "Less", "Greater", "Pow")
def binary(b: Builder, node: Node) -> Tensor:
    x, y = node.inputs
    if "axis" in node.attrs:
        # Opset 6 lines the second operand up from a given axis.
        y = b.reshape(y, y.shape + (1,) * (x.rank - node.axis(0) - y.rank))
    if node.type == "Mul" and (x.dtype, y.dtype) == (FLOAT, HALF) and x.size == 1:
        x, y = y, x  # PopART scales half by a single float on either side, and the result is half.
    if node.type == "Pow" and y.shape in ((), (1,) * x.rank, (1,) * min(x.rank, 1)) and folding.is_constant(y):
        # A general power costs 200 times as much as a multiplication.
        exponent = folding.evaluate(y).item()
        if exponent in (2, 3):
            return reduce(b.mul, [x] * int(exponent))
    return b.op(node.type, x, y)


@converter("Sum", "Mean", "Max", "Min")
def variadic(b: Builder, node: Node) -> Tensor:
    step = node.type if node.type in ("Max", "Min") else "Add"
    total = reduce(lambda x, y: b.op(step, x, y), node.inputs)
    return b.div(total, len(node.inputs)) if node.type == "Mean" else total


@converter("Mod")
def modulo(b: Builder, node: Node) -> Tensor:
    return b.op("Fmod" if node.attr("fmod") else "Mod", *node.inputs)


@converter("Cast", "CastLike")
def cast(b: Builder, node: Node) -> Tensor:
    dtype = node.inputs[1].dtype if node.type == "CastLike" else dtype_of(node.attrs["to"], f"the result of {b.origin}")
    return onnx_cast(b, node.inputs[0], dtype, node.attr("saturate", 1), node.attr("round_mode", "up"))


@converter("BitShift")
def bit_shift(b: Builder, node: Node) -> Tensor:
    return b.op({"LEFT": "ShiftLeft", "RIGHT": "ShiftRight"}[node.attrs["direction"]], *node.inputs)


@converter("Clip")
def clip(b: Builder, node: Node) -> Tensor:
    x, low, high = node.inputs[0], node.input(1) or node.attr("min"), node.input(2) or node.attr("max")
    low, high = (b.reshape(end, ()) if isinstance(end, Tensor) and end.size == 1 else end for end in (low, high))
    if is_float(x.dtype) and x.dtype.itemsize > 1 and (low is None) != (high is None):
        # Unlike Min and Max, Clip passes the whole gradient at its bound.
        low, high = -np.inf if low is None else low, np.inf if high is None else high
    if low is None or high is None:
        return x if low is high else b.op("Min", x, high) if low is None else b.op("Max", x, low)
    return b.op("Clip", x, low, high)


@converter("IsInf")
def is_infinite(b: Builder, node: Node) -> Tensor:
    x = b.cast(node.inputs[0], FLOAT) if node.inputs[0].dtype.itemsize < 2 else node.inputs[0]
    signs = [sign for sign, name in ((1, "detect_positive"), (-1, "detect_negative")) if node.attr(name, 1)]
    found = [b.op("Equal", x, sign * np.inf) for sign in signs]
    return reduce(lambda x, y: b.op("Or", x, y), found) if found else b.full(x.shape, 0, BOOL)


def _where_positive(b: Builder, x: Tensor, otherwise: Operand) -> Tensor:
    return b.op("Where", b.op("Greater", x, 0), x, otherwise)


@converter("LeakyRelu")
def leaky_relu(b: Builder, node: Node) -> Tensor:
    x, slope = node.inputs[0], node.attr("alpha", 0.01)
    return _where_positive(b, x, b.mul(x, slope))


@converter("PRelu")
def parametric_relu(b: Builder, node: Node) -> Tensor:
    x, slope = node.inputs
    if node.opset < 7 and slope.rank == 1 and x.rank > 2:
        slope = b.reshape(slope, (slope.size, *[1] * (x.rank - 2)))
    return _where_positive(b, x, b.mul(x, slope))


@converter("Elu", "Celu", "Selu")
def exponential_linear(b: Builder, node: Node) -> Tensor:
    x, is_scaled = node.inputs[0], node.type == "Selu"
    alpha = node.attr("alpha", 1.67326319217681884765625 if is_scaled else 1.0)
    exponent = b.scale(b.op("Clip", x, -np.inf, 0), 1 / alpha if node.type == "Celu" else 1)
    result = _where_positive(b, x, b.scale(b.op("Expm1", exponent), alpha))
    return b.scale(result, node.attr("gamma", 1.05070102214813232421875 if is_scaled else 1.0))


def _hard_sigmoid(b: Builder, x: Tensor, alpha: float, beta: float) -> Tensor:
    return b.op("Clip", b.add(b.mul(x, alpha), beta), 0, 1)


@converter("HardSigmoid")
def hard_sigmoid(b: Builder, node: Node) -> Tensor:
    return _hard_sigmoid(b, node.inputs[0], node.attr("alpha", 0.2), node.attr("beta", 0.5))


@converter("HardSwish")
def hard_swish(b: Builder, node: Node) -> Tensor:
    return b.mul(node.inputs[0], _hard_sigmoid(b, node.inputs[0], 1 / 6, 0.5))


@converter("Softsign")
def softsign(b: Builder, node: Node) -> Tensor:
    return b.div(node.inputs[0], b.add(b.op("Abs", node.inputs[0]), 1))


@converter("Gelu")
def gelu(b: Builder, node: Node) -> Tensor:
    return b.op("GeluTanh" if node.attr("approximate") == "tanh" else "Gelu", node.inputs[0])


def random(b: Builder, distribution: str, shape: tuple[int, ...], dtype: np.dtype, seed: float | None = None) -> Tensor:
    """A standard draw, independent of every other op's unless the model gives both one seed."""
    salt = len(b.graph.ops) if seed is None else 2**32 + int(np.float32(seed).view(np.uint32))
    return b.op("Random", SEED, distribution=distribution, shape=tuple(shape), to=dtype, salt=salt)


def trains_with_dropout(node: Node) -> bool:
    train = node.importer.options.train
    return train is not None and "Dropout" in train.ops_in_training_mode


def drop(
    b: Builder, x: Tensor, ratio: float, seed: float | None = None, shape: tuple[int, ...] | None = None
) -> list[Tensor]:
    """Dropout as in training: the result and the mask. A mask of another `shape` is broadcast."""
    kept = b.op("GreaterOrEqual", random(b, "uniform", x.shape if shape is None else shape, FLOAT, seed), ratio)
    return [b.mul(x, b.mul(b.cast(kept, x.dtype), 1 / (1 - ratio) if ratio < 1 else 0)), kept]


@converter("Dropout")
def dropout(b: Builder, node: Node) -> list[Tensor]:
    x = node.inputs[0]
    if (trains_with_dropout(node) or node.setting("training_mode", 2, False)) and (
        ratio := node.setting("ratio", 1, 0.5)
    ):
        return drop(b, x, ratio, node.attr("seed"))
    return [x, b.full(x.shape, 1, BOOL if node.opset >= 10 else x.dtype)] if node.wants(1) else [x]
