"""What the compiler must know of an op, and the table of all ops."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ipucompiler.arithmetic import Arithmetic
from ipucompiler.formats import HALF, held_as
from ipucompiler.graph import Graph, Op, Shape, Tensor

if TYPE_CHECKING:
    from ipucompiler.builder import Builder
    from ipucompiler.lowering import Lowering
    from ipucompiler.program import Placed
    from ipucompiler.tiles.layout import Layout

Results = list[tuple[Shape, np.dtype]]
RunBody = Callable[[Graph, Sequence[np.ndarray]], list[np.ndarray]]


@dataclass(frozen=True)
class OpDefinition:
    """A primitive has a `kernel` and a `lower`. A composite has only an `expand`."""

    infer: Callable[[Op], Results]
    """The shape and type of each result. Raises ValueError if the inputs do not go together."""
    kernel: Callable[..., Any] | None = None
    """`kernel(op, *arrays)` gives the result, or a tuple of them. It never changes its arguments.

    An op with bodies is called as `kernel(op, run_body, *arrays)`, and gives a list.
    """
    lower: Callable[[Lowering, Op], Placed | Sequence[Placed]] | None = None
    expand: Callable[[Builder, Op], Tensor | Sequence[Tensor] | None] | None = None
    """Rewrites the op into others just before lowering; None leaves it as it is."""
    gradient: Callable[[Builder, Op, Tensor, int], Tensor | None] | None = None
    """`gradient(builder, op, output_gradient, index)` builds the gradient of one input."""
    gradients: Callable[[Builder, Op, list[Tensor | None], list[bool]], Sequence[Tensor | None]] | None = None
    """In place of `gradient`: from the gradient of each result, builds those of all the wanted inputs at once."""
    pull_back: Callable[[Op, Layout], Layout | None] | None = None
    """For a view: the layout of its input that would give its result this one."""
    ufunc: np.ufunc | None = None
    """The kernel, if it is one ufunc: that can write its result over an operand."""
    is_view: bool = False
    """The result may share the memory of the inputs."""
    is_exact: bool = False
    """The kernel only selects among the values that it is given, so its result needs no rounding."""
    is_elementwise: bool = False
    takes_arithmetic: bool = False
    """The kernel rounds on the way to its result, so it is called as `kernel(op, arithmetic, *arrays)`."""
    has_effect: bool = False
    """Never removed or folded, even if nothing reads its result."""


_DEFINITIONS: dict[str, OpDefinition] = {}


def register(op_type: str, op_definition: OpDefinition) -> None:
    _DEFINITIONS[op_type] = op_definition


@cache
def definitions() -> dict[str, OpDefinition]:
    import_modules("ipucompiler.ops")
    return _DEFINITIONS


def import_modules(package: str) -> None:
    """Families register themselves when they are imported."""
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
        importlib.import_module(f"{package}.{module.name}")


def definition(op: Op) -> OpDefinition:
    return definitions()[op.type]


def like_input(op: Op) -> Results:
    return [(op.inputs[0].shape, op.inputs[0].dtype)]


def apply(
    op: Op, arrays: Sequence[np.ndarray], arithmetic: Arithmetic, run_body: RunBody | None = None
) -> list[np.ndarray]:
    """An op's results on whole tensors, rounded to their types."""
    rules = definition(op)
    if op.outputs and not any(tensor.size for tensor in op.outputs):
        return [np.empty(tensor.shape, held_as(tensor.dtype)) for tensor in op.outputs]
    if rules.kernel is None:
        return _apply_composite(op, arrays, arithmetic)
    if op.bodies:
        return rules.kernel(op, run_body or partial(run_graph, arithmetic=arithmetic), *arrays)
    results = rules.kernel(op, arithmetic, *arrays) if rules.takes_arithmetic else rules.kernel(op, *arrays)
    results = results if isinstance(results, tuple) else (results,)
    if rules.is_exact:
        return [np.asarray(result) for result in results]
    return [
        arithmetic.store(op, arrays, x, tensor.dtype, overwrite=tensor.dtype == HALF and is_fresh(op, x, arrays))
        for x, tensor in zip(results, op.outputs, strict=True)
    ]


def is_fresh(op: Op, result: np.ndarray, operands: Sequence[np.ndarray]) -> bool:
    """Whether nothing else looks at a result's memory. Other kinds of op may hand out arrays that they keep."""
    rules = definition(op)
    keeps_nothing = rules.is_elementwise or rules.takes_arithmetic or rules.is_view
    return keeps_nothing and not any(np.may_share_memory(result, operand) for operand in operands)


def _apply_composite(op: Op, arrays: Sequence[np.ndarray], arithmetic: Arithmetic) -> list[np.ndarray]:
    """Only compile-time evaluation meets composites: by run time they have been expanded."""
    from ipucompiler.builder import Builder

    builder, expand = Builder(Graph(op.type)).follow(op), definition(op).expand
    assert expand
    results = expand(builder, op)
    builder.graph.inputs = {str(at): tensor for at, tensor in enumerate(op.inputs)}
    builder.graph.outputs = {
        str(at): x for at, x in enumerate([results] if isinstance(results, Tensor) else results or ())
    }
    return run_graph(builder.graph, arrays, arithmetic)


def run_graph(graph: Graph, arrays: Sequence[np.ndarray], arithmetic: Arithmetic) -> list[np.ndarray]:
    """The outputs of a small graph with no variables."""
    values = dict(zip(graph.inputs.values(), arrays, strict=True))

    def read(tensor: Tensor) -> np.ndarray:
        return tensor.load() if tensor.load and tensor not in values else values[tensor]

    for op in graph.ops:
        values.update(zip(op.outputs, apply(op, [read(x) for x in op.inputs], arithmetic), strict=True))
    return [read(tensor) for tensor in graph.outputs.values()]
