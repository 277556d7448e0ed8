"""Ops that work element by element, with broadcasting."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from ipucompiler.builder import Builder, Operand
from ipucompiler.costs.vertices import cast_cycles
from ipucompiler.formats import BOOL, is_float, native, tile_bytes
from ipucompiler.graph import Op, Tensor
from ipucompiler.lowering import Lowering
from ipucompiler.ops import functions
from ipucompiler.ops.registry import OpDefinition, Results, register
from ipucompiler.program import Placed
from ipucompiler.tiles.layout import PerTile
from ipucompiler.tiles.traffic import broadcast_need

Derivative = Callable[..., Tensor | None]
"""`derivative(builder, gradient, result, *inputs)` gives one input's gradient, before broadcasting is undone."""


@dataclass(frozen=True)
class Rates:
    """Cycles for each element, with all workers busy (PopLibs' estimates)."""

    on_float: float
    on_half: float
    on_int: float = 7


_CHEAP = Rates(1.5, 0.75)
_COMPARE = Rates(3.5, 2.25, 5.5)
_LOGIC = Rates(1.25, 1.25, 1.25)
_BITS = Rates(7, 7)
_ROUND = Rates(3, 1.5, 1)
_LIBRARY_CALL = Rates(136, 144.5, 144.5)
"""PopLibs gives no figure for these; they are charged as atan2 is."""

_SCALAR_OPERAND_SPEEDUP = 1.5
_CYCLES_PER_EXTRA_BOX = 40


def elementwise(
    op_type: str,
    function: Callable[..., np.ndarray],
    rates: Rates,
    *derivatives: Derivative | None,
    result: np.dtype | None = None,
    is_exact: bool = False,
) -> None:
    """Register an op. Its attributes reach `function` as keywords. A derivative of None is zero."""

    def infer(op: Op) -> Results:
        typed = op.inputs[-1] if op_type == "Where" else op.inputs[0]
        return [(np.broadcast_shapes(*(x.shape for x in op.inputs)), op.attrs.get("to", result or typed.dtype))]

    def kernel(op: Op, *arrays: np.ndarray) -> np.ndarray:
        if function in (np.subtract, np.negative, np.sign) and arrays[0].dtype == bool:
            arrays = (arrays[0].astype(np.int8), *arrays[1:])  # NumPy has none of these for booleans.
        return function(*arrays, **op.attrs)

    def gradient(builder: Builder, op: Op, incoming: Tensor, index: int) -> Tensor | None:
        derivative = derivatives[index] if index < len(derivatives) else None
        full = derivative(builder, incoming, op.output, *op.inputs) if derivative else None
        return sum_to_shape(builder, full, op.inputs[index].shape) if full else None

    register(
        op_type,
        OpDefinition(
            infer,
            kernel,
            partial(lower_elementwise, rates=rates, kernel=kernel),
            gradient=gradient if derivatives else None,
            ufunc=function if isinstance(function, np.ufunc) else None,
            is_elementwise=True,
            is_exact=is_exact,
        ),
    )


def sum_to_shape(builder: Builder, x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Undo broadcasting."""
    aligned = (1,) * (x.rank - len(shape)) + shape
    axes = [axis for axis, size in enumerate(aligned) if size != x.shape[axis]]
    return builder.reshape(builder.reduce("ReduceSum", x, axes) if axes else x, shape)


def lower_elementwise(lowering: Lowering, op: Op, rates: Rates, kernel: Callable[..., np.ndarray]) -> Placed:
    """The result takes the layout of one full-sized input, and the other inputs are brought to match."""
    shape = op.output.shape
    full = [x for x in op.inputs if x.shape == shape]
    if op.in_place is not None:
        full = [op.inputs[op.in_place]]
    settled = [_place_alike(lowering, x) for x in [x for x in full if lowering.is_placed(x)] or full[:1]]
    leader = min((x for x in settled if not x.immediate), key=lambda x: x.layout.elements.max(), default=None)
    layout, minor = (leader.layout, leader.minor) if leader else (lowering.linear(op.output), None)

    wanted = []
    for x in op.inputs:
        if x.shape == shape:
            source = lowering.regroup(lowering.place(x, lambda: layout, minor), minor)
        else:
            source = lowering.place(x)
        wanted.append((source, broadcast_need(layout, x.shape)))
    operands = lowering.fetch(*wanted)

    def vertex(box: int, *pieces: np.ndarray) -> np.ndarray:
        return np.broadcast_to(kernel(op, *pieces), layout.extents[:, box])

    cycles = _cycles(op, rates, layout.elements) + _CYCLES_PER_EXTRA_BOX * (layout.boxes - 1)
    overwrite = leader if op.in_place is not None and leader and leader.buffers else None
    return lowering.compute(op.type, vertex, operands, layout, op.output.dtype, cycles, minor, overwrite)


def _place_alike(lowering: Lowering, tensor: Tensor) -> Placed:
    if not (tensor.like and lowering.is_placed(tensor.like)):
        return lowering.place(tensor)
    model = lowering.place(tensor.like)
    return lowering.place(tensor, lambda: model.layout, model.minor)


def _cycles(op: Op, rates: Rates, elements: PerTile) -> PerTile:
    source, result = op.inputs[0].dtype, op.output.dtype
    if op.type == "Cast" and is_float(source) and is_float(result):
        return cast_cycles(elements, tile_bytes(source), tile_bytes(result))
    number = native(result if op.type == "Where" else source)
    rate = {"float": rates.on_float, "int": rates.on_int}.get(number, rates.on_half)
    if len(op.inputs) == 1:
        return 122 + elements * (rate / _SCALAR_OPERAND_SPEEDUP if rates is _CHEAP and op.in_place == 0 else rate)
    if rates is _CHEAP and any(x.shape != op.output.shape for x in op.inputs):
        # A broadcast operand stays in registers, which saves a load for each vector.
        return 131 + elements * (rate / _SCALAR_OPERAND_SPEEDUP)
    return 176 + elements * rate


def _cast(x: np.ndarray, to: np.dtype) -> np.ndarray:
    """`Arithmetic.settle` does the converting."""
    return x


def _gate(b: Builder, condition: Tensor, gradient: Tensor) -> Tensor:
    return b.op("Where", condition, gradient, 0)


def _extreme_share(b: Builder, gradient: Tensor, result: Tensor, own: Tensor, other: Tensor) -> Tensor:
    """A tie shares the gradient equally, as in torch."""
    return _gate(
        b, b.op("Equal", own, result), b.op("Where", b.op("Equal", own, other), b.mul(gradient, 0.5), gradient)
    )


def _power_slope(b: Builder, gradient: Tensor, result: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """An exponent of zero is not lowered, which would turn a base of zero into NaN."""
    lowered = b.op("Where", b.op("Equal", y, 0), y, b.sub(y, 1))
    return b.mul(b.mul(gradient, b.cast(y, x.dtype)), b.op("Pow", x, lowered))


def _over_root(b: Builder, gradient: Tensor, square: Tensor) -> Tensor:
    return b.div(gradient, b.op("Sqrt", square))


def _squared_length(b: Builder, x: Tensor, y: Operand) -> Tensor:
    return b.add(b.mul(x, x), b.mul(y, y) if isinstance(y, Tensor) else y * y)


_function: np.ufunc

# fmt: off
elementwise("Add", np.add, _CHEAP, lambda b, g, *_: g, lambda b, g, *_: g)
elementwise("Sub", np.subtract, _CHEAP, lambda b, g, *_: g, lambda b, g, *_: b.op("Neg", g))
elementwise("Mul", np.multiply, _CHEAP, lambda b, g, z, x, y: b.mul(g, y), lambda b, g, z, x, y: b.mul(g, x))
elementwise("Div", functions.divide, Rates(5, 5.25, 277),
            lambda b, g, z, x, y: b.div(g, y), lambda b, g, z, x, y: b.op("Neg", b.div(b.mul(g, z), y)))
elementwise("Pow", functions.power, Rates(312, 325, 32),
            _power_slope,
            lambda b, g, z, x, y: _gate(b, b.op("Greater", x, 0), b.mul(b.mul(g, z), b.op("Log", x))))
elementwise("Mod", np.mod, Rates(66.5, 75, 292),
            lambda b, g, *_: g, lambda b, g, z, x, y: b.mul(g, b.div(b.sub(z, x), y)))
elementwise("Fmod", np.fmod, Rates(66.5, 75, 292),
            lambda b, g, *_: g, lambda b, g, z, x, y: b.mul(g, b.div(b.sub(z, x), y)))
elementwise("Atan2", np.arctan2, _LIBRARY_CALL,
            lambda b, g, z, y, x: b.div(b.mul(g, x), _squared_length(b, x, y)),
            lambda b, g, z, y, x: b.op("Neg", b.div(b.mul(g, y), _squared_length(b, x, y))))
for _name, _function in ("Max", np.maximum), ("Min", np.minimum):
    elementwise(_name, _function, Rates(1.5, 1), _extreme_share, lambda b, g, z, x, y: _extreme_share(b, g, z, y, x))
elementwise("Clip", np.clip, Rates(2, 1),
            lambda b, g, z, x, low, high: _gate(b, b.op("Equal", x, z), g),
            lambda b, g, z, x, low, high: _gate(b, b.op("Less", x, low), g),
            lambda b, g, z, x, low, high: _gate(b, b.op("Greater", x, high), g))
elementwise("Where", np.where, Rates(5, 5, 5), None,
            lambda b, g, z, condition, *_: _gate(b, condition, g),
            lambda b, g, z, condition, *_: b.op("Where", condition, 0, g))
elementwise("Cast", _cast, Rates(2, 2, 2), lambda b, g, z, x: b.cast(g, x.dtype))

elementwise("Neg", np.negative, Rates(1, 0.5, 6), lambda b, g, *_: b.op("Neg", g), is_exact=True)
elementwise("Abs", np.abs, Rates(2.5, 1.25, 6), lambda b, g, z, x: b.mul(g, b.op("Sign", x)), is_exact=True)
elementwise("Reciprocal", lambda x: 1 / x, Rates(3, 3.75, 277), lambda b, g, z, x: b.op("Neg", b.mul(g, b.mul(z, z))))
elementwise("Sqrt", np.sqrt, Rates(5, 5.75), lambda b, g, z, x: b.div(b.mul(g, 0.5), z))
elementwise("Rsqrt", lambda x: 1 / np.sqrt(x), Rates(4, 4.75), lambda b, g, z, x: b.mul(b.div(b.mul(z, -0.5), x), g))
elementwise("Exp", np.exp, Rates(3, 1), lambda b, g, z, x: b.mul(g, z))
elementwise("Expm1", np.expm1, Rates(8, 2.25), lambda b, g, z, x: b.mul(g, b.add(z, 1)))
elementwise("Log", np.log, Rates(6, 1), lambda b, g, z, x: b.div(g, x))
elementwise("Log1p", np.log1p, Rates(11, 5.5), lambda b, g, z, x: b.div(g, b.add(x, 1)))
elementwise("Erf", functions.erf, Rates(41, 13),
            lambda b, g, z, x: b.mul(b.mul(b.op("Exp", b.op("Neg", b.mul(x, x))), 2 / np.sqrt(np.pi)), g))
elementwise("Sin", np.sin, Rates(2304, 25), lambda b, g, z, x: b.mul(g, b.op("Cos", x)))
elementwise("Cos", np.cos, Rates(2304, 25), lambda b, g, z, x: b.op("Neg", b.mul(g, b.op("Sin", x))))
elementwise("Tan", np.tan, Rates(4613, 55), lambda b, g, z, x: b.mul(g, _squared_length(b, z, 1)))
elementwise("Sinh", np.sinh, Rates(9.5, 4), lambda b, g, z, x: b.mul(g, b.op("Cosh", x)))
elementwise("Cosh", np.cosh, Rates(9.5, 4), lambda b, g, z, x: b.mul(g, b.op("Sinh", x)))
elementwise("Asin", np.arcsin, _LIBRARY_CALL, lambda b, g, z, x: _over_root(b, g, b.sub(1, b.mul(x, x))))
elementwise("Acos", np.arccos, _LIBRARY_CALL, lambda b, g, z, x: b.op("Neg", _over_root(b, g, b.sub(1, b.mul(x, x)))))
elementwise("Atan", np.arctan, _LIBRARY_CALL, lambda b, g, z, x: b.div(g, _squared_length(b, x, 1)))
elementwise("Asinh", np.arcsinh, Rates(15, 9), lambda b, g, z, x: _over_root(b, g, _squared_length(b, x, 1)))
elementwise("Acosh", np.arccosh, Rates(15, 9), lambda b, g, z, x: _over_root(b, g, b.sub(b.mul(x, x), 1)))
elementwise("Atanh", np.arctanh, Rates(15, 9), lambda b, g, z, x: b.div(g, b.sub(1, b.mul(x, x))))

elementwise("Relu", functions.relu, _CHEAP,
            lambda b, g, z, x: b.op("ReluGrad", g, z), is_exact=True)
elementwise("ReluGrad", lambda g, z: g * (z > 0), _CHEAP, is_exact=True)
elementwise("Tanh", np.tanh, Rates(5, 0.5), lambda b, g, z, x: b.mul(g, b.sub(1, b.mul(z, z))))
elementwise("Sigmoid", functions.sigmoid, Rates(5, 1), lambda b, g, z, x: b.mul(g, b.mul(z, b.sub(1, z))))
elementwise("Softplus", lambda x: np.logaddexp(x, 0), Rates(17, 8), lambda b, g, z, x: b.mul(g, b.op("Sigmoid", x)))
elementwise("Gelu", functions.gelu, Rates(22, 16), lambda b, g, z, x: b.op("GeluGrad", g, x))
elementwise("GeluGrad", lambda g, x: g * functions.gelu_slope(x), Rates(28, 19))
elementwise("GeluTanh", functions.gelu_tanh, Rates(5, 1.25), lambda b, g, z, x: b.op("GeluTanhGrad", g, x))
elementwise("GeluTanhGrad", lambda g, x: g * functions.gelu_tanh_slope(x), Rates(10, 3))

elementwise("Sign", np.sign, Rates(4.5, 2.25, 9), None, is_exact=True)
for _name, _function in {"Floor": np.floor, "Ceil": np.ceil, "Round": np.rint}.items():
    elementwise(_name, _function, _ROUND, None)
for _name, _function in {"Equal": np.equal, "Less": np.less, "Greater": np.greater, "LessOrEqual": np.less_equal,
                         "GreaterOrEqual": np.greater_equal, "IsNaN": np.isnan}.items():
    elementwise(_name, _function, _COMPARE, result=BOOL)
for _name, _function in {"And": np.logical_and, "Or": np.logical_or, "Xor": np.logical_xor,
                         "Not": np.logical_not}.items():
    elementwise(_name, _function, _LOGIC, result=BOOL)
for _name, _function in {"BitwiseAnd": np.bitwise_and, "BitwiseOr": np.bitwise_or, "BitwiseXor": np.bitwise_xor,
                         "BitwiseNot": np.invert}.items():
    elementwise(_name, _function, _BITS)
# fmt: on
