"""The fused steps that optimisers are made of, and the ops that hold a training step together.

Each step works in float, whatever its operands are stored in. Its result has the first one's type, or else `to`.
"""

from collections.abc import Callable

import numpy as np

from ipucompiler.graph import Op
from ipucompiler.lowering import Lowering
from ipucompiler.ops.elementwise import Rates, elementwise
from ipucompiler.ops.registry import OpDefinition, like_input, register
from ipucompiler.ops.views import identity_view, stored, view
from ipucompiler.program import Placed

Array = np.ndarray


def _fused(op_type: str, rates: Rates) -> Callable[[Callable[..., Array]], Callable[..., Array]]:
    def register_step(function: Callable[..., Array]) -> Callable[..., Array]:
        elementwise(op_type, lambda *arrays, to=None: function(*arrays), rates)
        return function

    return register_step


@_fused("ScaledAdd", Rates(1.5, 0.75))
def _scaled_add(x: Array, y: Array, rate: Array) -> Array:
    return x + rate * y


@_fused("Blend", Rates(2, 1))
def _blend(x: Array, y: Array, keep: Array, rate: Array) -> Array:
    return keep * x + rate * y


@_fused("BlendSquare", Rates(2.5, 1.25))
def _blend_square(x: Array, y: Array, keep: Array, rate: Array) -> Array:
    return keep * x + rate * y * y


@_fused("BlendMax", Rates(3, 1.5))
def _blend_max(x: Array, y: Array, keep: Array, rate: Array, epsilon: Array) -> Array:
    return np.maximum(keep * x, np.abs(rate * y) + epsilon)


@_fused("RootStep", Rates(13, 13))
def _root_step(x: Array, y: Array, square: Array, keep: Array, rate: Array, inside: Array, outside: Array) -> Array:
    return _blend(x, y / (np.sqrt(square + inside) + outside), keep, rate)


def _bias(log_decay: Array, step: Array) -> Array:
    """How far a moving average has come from zero. Float could not tell a decay close to 1 from 1."""
    return -np.expm1(log_decay * step)


@_fused("AdamStep", Rates(13, 13))
def _adam_step(
    x: Array, mean: Array, square: Array, step: Array, keep: Array, rate: Array, epsilon: Array, *log_decays: Array
) -> Array:
    mean_bias, root_bias = _bias(log_decays[0], step), np.sqrt(_bias(log_decays[1], step))
    return _blend(x, mean / (np.sqrt(square) + epsilon * root_bias), keep, rate * root_bias / mean_bias)


@_fused("AdamaxStep", Rates(7, 7))
def _adamax_step(
    x: Array, mean: Array, largest: Array, step: Array, keep: Array, rate: Array, log_decay: Array
) -> Array:
    return _blend(x, mean / largest, keep, rate / _bias(log_decay, step))


elementwise("Zero", np.zeros_like, Rates(0.5, 0.25), is_exact=True)


def _lower_rearrange(lowering: Lowering, op: Op) -> Placed:
    source, like = stored(lowering, op.inputs[0]), op.output.like
    if like and lowering.is_placed(like):
        target = lowering.place(like)
        source = lowering.move(lowering.regroup(source, target.minor), target.layout)
    return lowering.view([source], source.layout, lambda whole: whole, source.minor)


# Brings a gradient to where `output.like` lies, once for all the steps that read it.
register("Rearrange", view(like_input, lambda op, x: x, _lower_rearrange))
# Marks a tensor until the graph is differentiated: see `training.marks`.
register("Mark", identity_view(has_effect=True))
# Has its input computed, though nothing reads it.
register(
    "Keep",
    OpDefinition(lambda op: [], lambda op, x: (), lambda lowering, op: [], is_exact=True, has_effect=True),
)
