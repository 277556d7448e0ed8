"""Applies ops' kernels to whole tensors, and rounds their results."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ipucompiler.arithmetic import Arithmetic
from ipucompiler.builder import Builder
from ipucompiler.formats import HALF, held_as
from ipucompiler.graph import Graph, Op, Tensor
from ipucompiler.ops.registry import RunBody, definition

Bound = Callable[..., list[np.ndarray]]
"""From an op's operands to its results."""


def apply(
    op: Op, arrays: Sequence[np.ndarray], arithmetic: Arithmetic, run_body: RunBody | None = None
) -> list[np.ndarray]:
    """An op's results on whole tensors, rounded to their types."""
    return _bind(op, arithmetic, run_body or BodyRunner(arithmetic))(*arrays)


def _bind(op: Op, arithmetic: Arithmetic, run_body: RunBody) -> Bound:
    """Settles all that does not depend on the arrays, so that a loop does not do so on every trip."""
    rules = definition(op)
    if op.outputs and not any(tensor.size for tensor in op.outputs):
        return lambda *arrays: [np.empty(tensor.shape, held_as(tensor.dtype)) for tensor in op.outputs]
    if rules.kernel is None:
        expanded = _expansion(op)
        return lambda *arrays: run_body(expanded, arrays)
    if op.bodies:
        return partial(rules.kernel, op, run_body)
    kernel = partial(rules.kernel, op, arithmetic) if rules.takes_arithmetic else partial(rules.kernel, op)

    def stored(arrays: Sequence[np.ndarray], result: np.ndarray, dtype: np.dtype) -> np.ndarray:
        if rules.is_exact:
            return np.asarray(result)
        return arithmetic.store(op, arrays, result, dtype, dtype == HALF and is_fresh(op, result, arrays))

    def bound(*arrays: np.ndarray) -> list[np.ndarray]:
        results = kernel(*arrays)
        if isinstance(results, tuple):
            return [stored(arrays, x, tensor.dtype) for x, tensor in zip(results, op.outputs, strict=True)]
        return [stored(arrays, results, op.outputs[0].dtype)]

    return bound


def is_fresh(op: Op, result: np.ndarray, operands: Sequence[np.ndarray]) -> bool:
    """Whether nothing else looks at a result's memory. Other kinds of op may hand out arrays that they keep."""
    rules = definition(op)
    keeps_nothing = rules.is_elementwise or rules.takes_arithmetic or rules.is_view
    return keeps_nothing and not any(np.may_share_memory(result, operand) for operand in operands)


def _expansion(op: Op) -> Graph:
    """Only compile-time evaluation meets composites: by run time they have been expanded."""
    builder, expand = Builder(Graph(op.type)).follow(op), definition(op).expand
    assert expand
    results = expand(builder, op)
    builder.graph.inputs = {str(at): tensor for at, tensor in enumerate(op.inputs)}
    builder.graph.outputs = {
        str(at): x for at, x in enumerate([results] if isinstance(results, Tensor) else results or ())
    }
    return builder.graph


def _load(constant: Tensor) -> np.ndarray:
    assert constant.load
    return constant.load()


class BodyRunner:
    """Runs the bodies of loops and branches. Each body's kernels are bound, and its sources read, only once."""

    def __init__(self, arithmetic: Arithmetic, read_source: Callable[[Tensor], np.ndarray] = _load) -> None:
        self.arithmetic = arithmetic
        self.read_source = read_source
        self._prepared: dict[Graph, tuple[dict[Tensor, np.ndarray], list[tuple[Op, Bound]]]] = {}

    def __call__(self, body: Graph, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        sources, steps = self._prepared.get(body) or self._prepare(body)
        values = sources | dict(zip(body.inputs.values(), arrays, strict=True))
        read = values.__getitem__
        for op, kernel in steps:
            values.update(zip(op.outputs, kernel(*map(read, op.inputs)), strict=False))
        return list(map(read, body.outputs.values()))

    def _prepare(self, body: Graph) -> tuple[dict[Tensor, np.ndarray], list[tuple[Op, Bound]]]:
        made = {*body.inputs.values(), *(x for op in body.ops for x in op.outputs)}
        sources = {x: self.read_source(x) for x in body.consumers() if x not in made}
        self._prepared[body] = sources, [(op, _bind(op, self.arithmetic, self)) for op in body.ops]
        return self._prepared[body]
