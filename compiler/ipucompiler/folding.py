"""Works out at compile time, and only when asked, the values that are known before a run."""

from collections.abc import Callable
from functools import partial

import numpy as np

from ipucompiler import host_memory
from ipucompiler.arithmetic import NEAREST
from ipucompiler.graph import Kind, Op, Tensor
from ipucompiler.ops.registry import apply


def sources(tensor: Tensor) -> list[Tensor]:
    """The stored constants, variables, streams and seeds that a tensor is computed from."""
    return _ancestry(tensor)[0]


def is_constant(tensor: Tensor) -> bool:
    return tensor.kind is Kind.CONSTANT or all(source.kind is Kind.CONSTANT for source in sources(tensor))


def fold(tensor: Tensor) -> None:
    """Make a constant of a tensor that depends only on constants. Its producer stays behind as the recipe."""
    tensor.kind, tensor.load = Kind.CONSTANT, partial(evaluate, tensor)


def evaluate(tensor: Tensor, read: Callable[[Tensor], np.ndarray] | None = None) -> np.ndarray:
    """Compute a tensor on the host. `read` gives the sources that are not constants."""
    leaves, ops = _ancestry(tensor)
    host_memory.require([*leaves, *(result for op in ops for result in op.outputs)], f"computing {tensor.name!r}")
    values = {}
    for leaf in leaves:
        if leaf.kind is Kind.CONSTANT and leaf.load:
            values[leaf] = leaf.load()
        else:
            assert read, f"{leaf.name} is not known at compile time"
            values[leaf] = read(leaf)
    with np.errstate(all="ignore"):
        for op in ops:
            values.update(zip(op.outputs, apply(op, [values[x] for x in op.inputs], NEAREST), strict=True))
    return values[tensor]


def _ancestry(tensor: Tensor) -> tuple[list[Tensor], list[Op]]:
    """The leaves beneath a tensor, and the ops between in an order that can run. Deep graphs rule out recursion."""
    leaves: dict[Tensor, None] = {}
    ordered: dict[Op, None] = {}
    stack = [(tensor, False)]
    while stack:
        current, inputs_done = stack.pop()
        op = current.producer
        if op is None:
            leaves[current] = None
        elif inputs_done:
            ordered[op] = None
        elif op not in ordered:
            stack += [(current, True), *((source, False) for source in op.inputs)]
    return list(leaves), list(ordered)
