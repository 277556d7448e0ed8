"""What the compiler must know of an op, and the table of all ops."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from ipucompiler.errors import Error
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


def no_gradient(op: Op) -> Error:
    return Error(
        f"{op.origin} lies between the weights and the loss, and has no gradient."
        " Freeze the weights before it, or replace the op."
    )


def like_input(op: Op) -> Results:
    return [(op.inputs[0].shape, op.inputs[0].dtype)]
