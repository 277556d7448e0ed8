"""Recognises the GELUs, norms and softmaxes that exporters decompose, and makes one op of each.

A match is used only if nothing else reads its intermediate results.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import permutations
from typing import Any

import ml_dtypes
import numpy as np

from ipucompiler.builder import Builder
from ipucompiler.formats import is_convertible
from ipucompiler.graph import Graph, Op, Tensor
from ipucompiler.ops.functions import GELU_CUBIC, GELU_SCALE
from ipucompiler.passes.algebra import Algebra, made_by, plain
from ipucompiler.passes.rewriting import beneath, rewrite

Axes = tuple[int, ...]

_GELU_FORMS = {
    "Erf": ("Gelu", [math.sqrt(0.5), 0]),
    "Tanh": ("GeluTanh", [GELU_SCALE * GELU_CUBIC, 0, GELU_SCALE, 0]),
}
"""For each curve, the op and the polynomial of x inside the curve."""


@dataclass
class Match:
    """The result is `op_type(x)`, times the scales, plus the shift."""

    reported_as: str
    op_type: str
    x: Tensor
    attrs: dict[str, Any] = field(default_factory=dict)
    scales: Sequence[Tensor] = ()
    shift: Tensor | None = None


def fuse_patterns(graph: Graph) -> None:
    algebra, fused = Algebra(graph), set[Op]()

    def fuse(builder: Builder, op: Op) -> Tensor | None:
        for match in _matches(algebra, op):
            leaves = [match.x, *match.scales, *filter(None, [match.shift])]
            if match.x.shape == op.output.shape and (ops := algebra.private_ops(op, leaves)):
                fused.update(ops)
                builder.origin = replace(op.origin, type=match.reported_as)
                if match.op_type == "Normalize" and not match.shift:
                    for step in _affine_steps(algebra, op.output, ["Add"] if match.scales else ["Mul", "Add"]):
                        step.origin = builder.origin
                return _build(builder, match)
        return None

    rewrite(graph, fuse)
    graph.ops = [op for op in graph.ops if op not in fused]


def _build(builder: Builder, match: Match) -> Tensor:
    result = builder.op(match.op_type, match.x, **match.attrs)
    for scale in match.scales:
        result = builder.mul(result, scale)
    return builder.add(result, match.shift) if match.shift else result


def _affine_steps(algebra: Algebra, tensor: Tensor, op_types: list[str]) -> Iterator[Op]:
    """A norm's own scale and shift, which belong in its row of the report."""
    for op_type in op_types:
        [op, *others] = algebra.readers[tensor] or [None]
        if op and not others and op.type == op_type and any(x.load for x in op.inputs):
            tensor = op.output
            yield op


def _matches(algebra: Algebra, op: Op) -> Iterator[Match]:
    if op.type in ("Mul", "Div", "Add", "Sub") and is_convertible(op.output.dtype):
        rules = {"Add": [_norm_as_scale_and_shift], "Sub": [_log_softmax]}.get(op.type, [_gelu, _softmax, _norm])
        for rule in rules:
            yield from rule(algebra, op)


def _close(found: np.ndarray | float | None, wanted: Sequence[float] | float, like: Tensor) -> bool:
    """Constants are written with few digits, and stored in the model's own type."""
    if not is_convertible(like.dtype):
        return False
    tolerance = max(5e-5, 2 * float(ml_dtypes.finfo(like.dtype).eps))
    return found is not None and np.shape(found) == np.shape(wanted) and np.allclose(found, wanted, tolerance, 0)


def _gelu(algebra: Algebra, op: Op) -> Iterator[Match]:
    """x * (1 + curve(polynomial of x)) / 2"""
    product = algebra.product(op.output)
    if product.below or len(product.above) != 2:
        return
    for x, gate in permutations(product.above):
        add = made_by(gate, "Add")
        for factor in (factor for term in (add.inputs if add else ()) for factor in _factors(algebra, term)):
            if curve := made_by(factor, *_GELU_FORMS):
                op_type, inside = _GELU_FORMS[curve.type]
                outside = algebra.polynomial(gate, curve.output)
                within = algebra.polynomial(curve.inputs[0], x)
                if _close(outside, [0.5 / product.coefficient] * 2, x) and _close(within, inside, x):
                    yield Match("Gelu", op_type, x)


def _factors(algebra: Algebra, tensor: Tensor) -> list[Tensor]:
    return [] if tensor.load else algebra.product(tensor).above


def _softmax(algebra: Algebra, op: Op) -> Iterator[Match]:
    """exp(z) / sum(exp(z))"""
    product = algebra.product(op.output)
    if (product.coefficient, len(product.above), len(product.below)) == (1, 1, 1):
        exp, total = made_by(product.above[0], "Exp"), made_by(product.below[0], "ReduceSum")
        if exp and total and plain(total.inputs[0]) is exp.output:
            yield from _unshifted("Softmax", plain(exp.inputs[0]), total.attrs["axes"])


def _log_softmax(algebra: Algebra, op: Op) -> Iterator[Match]:
    """z - log(sum(exp(z)))"""
    log = made_by(op.inputs[1], "Log")
    total = log and made_by(log.inputs[0], "ReduceSum")
    exp = total and made_by(total.inputs[0], "Exp")
    if total and exp and plain(exp.inputs[0]) is plain(op.inputs[0]):
        yield from _unshifted("LogSoftmax", plain(op.inputs[0]), total.attrs["axes"])


def _unshifted(op_type: str, z: Tensor, axes: Axes) -> Iterator[Match]:
    """z may be x - max(x), which the op subtracts anyway."""
    sub = made_by(z, "Sub")
    largest = sub and made_by(beneath(sub.inputs[1], "Detach"), "ReduceMax")
    if sub and largest and largest.attrs["axes"] == axes and plain(largest.inputs[0]) is plain(sub.inputs[0]):
        yield Match(op_type, op_type, plain(sub.inputs[0]), {"axes": axes})
    yield Match(op_type, op_type, z, {"axes": axes})


def _norm(algebra: Algebra, op: Op) -> Iterator[Match]:
    """d / sqrt(mean(d * d) + epsilon), perhaps with scales. It is a layer norm if d is x - mean(x)."""
    for variance, epsilon, others in _over_deviation(algebra, op.output):
        for d in others:
            scales, centring = _without(others, d), _centring(algebra, d)
            if centring and _is_variance(algebra, variance, *centring):
                yield _normalize(*centring, epsilon, True, scales)
            if (axes := _mean_square_axes(algebra, variance, d)) is not None:
                yield _normalize(d, axes, epsilon, False, scales)


def _norm_as_scale_and_shift(algebra: Algebra, op: Op) -> Iterator[Match]:
    """TensorFlow's layer norm: x * k + (shift - mean(x) * k), where k is scale / sqrt(variance + epsilon)."""
    for first, second in permutations(op.inputs):
        scaled, offset = made_by(first, "Mul"), made_by(second, "Sub")
        scaled_mean = offset and made_by(offset.inputs[1], "Mul")
        if not (scaled and offset and scaled_mean):
            continue
        for x, k in permutations(map(plain, scaled.inputs)):
            rest = _without([plain(factor) for factor in scaled_mean.inputs], k)
            mean = _mean(algebra, rest[0]) if len(rest) == 1 else None
            if mean and mean[0] is x:
                for variance, epsilon, scales in _over_deviation(algebra, k):
                    if _is_variance(algebra, variance, *mean):
                        yield replace(_normalize(*mean, epsilon, True, scales), shift=offset.inputs[0])


def _normalize(x: Tensor, axes: Axes, epsilon: float, centred: bool, scales: Sequence[Tensor]) -> Match:
    attrs = {"axes": axes, "epsilon": epsilon, "centred": centred}
    return Match("LayerNormalization" if centred else "RMSNormalization", "Normalize", x, attrs, scales)


def _over_deviation(algebra: Algebra, tensor: Tensor) -> Iterator[tuple[Tensor, float, list[Tensor]]]:
    """Reads a tensor as others / sqrt(variance + epsilon), and gives the variance, epsilon and the others."""
    product = algebra.product(tensor)
    if product.coefficient != 1 or len(product.below) > 1:
        return
    for factor in product.below or product.above:
        root = made_by(factor, "Sqrt", "Rsqrt", "Pow")
        power = root and ({"Sqrt": 0.5, "Rsqrt": -0.5}.get(root.type) or algebra.scalar(root.inputs[1]))
        if root and power == (0.5 if product.below else -0.5) and (add := made_by(root.inputs[0], "Add")):
            for variance, addend in permutations(add.inputs):
                if (epsilon := algebra.scalar(addend)) is not None:
                    yield variance, epsilon, _without(product.above, factor)


def _mean(algebra: Algebra, tensor: Tensor) -> tuple[Tensor, Axes] | None:
    """What a tensor is the mean of, and over which axes."""
    product = algebra.product(tensor)
    reduction = len(product.above) == 1 and not product.below and made_by(product.above[0], "ReduceMean", "ReduceSum")
    if not (reduction and tensor.size and reduction.inputs[0].size):
        return None
    share = 1 if reduction.type == "ReduceMean" else reduction.output.size / reduction.inputs[0].size
    return (plain(reduction.inputs[0]), reduction.attrs["axes"]) if _close(product.coefficient, share, tensor) else None


def _centring(algebra: Algebra, tensor: Tensor) -> tuple[Tensor, Axes] | None:
    """x and the axes, if a tensor is x - mean(x)."""
    sub = made_by(tensor, "Sub")
    mean = sub and _mean(algebra, sub.inputs[1])
    return mean if sub and mean and mean[0] is plain(sub.inputs[0]) else None


def _square_root(tensor: Tensor) -> Tensor | None:
    square = made_by(tensor, "Mul")
    return plain(square.inputs[0]) if square and plain(square.inputs[0]) is plain(square.inputs[1]) else None


def _mean_square_axes(algebra: Algebra, tensor: Tensor, x: Tensor) -> Axes | None:
    mean = _mean(algebra, tensor)
    return mean[1] if mean and _square_root(mean[0]) is x else None


def _is_variance(algebra: Algebra, tensor: Tensor, x: Tensor, axes: Axes) -> bool:
    """mean((x - mean(x))**2), or mean(x**2) - mean(x)**2."""
    if difference := made_by(tensor, "Sub"):
        mean = _square_root(difference.inputs[1])
        is_square_mean = mean is not None and _mean(algebra, mean) == (x, axes)
        return is_square_mean and _mean_square_axes(algebra, difference.inputs[0], x) == axes
    squares = _mean(algebra, tensor)
    d = _square_root(squares[0]) if squares and squares[1] == axes else None
    return d is not None and _centring(algebra, d) == (x, axes)


def _without(tensors: list[Tensor], tensor: Tensor) -> list[Tensor]:
    """Only the first occurrence goes."""
    at = tensors.index(tensor) if tensor in tensors else len(tensors)
    return tensors[:at] + tensors[at + 1 :]
