"""Works out at compile time, and only when asked, the values that are known before a run."""

from collections import ChainMap
from collections.abc import Callable, Container, Iterator
from functools import partial
from weakref import WeakKeyDictionary, WeakSet

import numpy as np

from ipucompiler import host_memory, limits
from ipucompiler.arithmetic import NEAREST
from ipucompiler.graph import Kind, Op, Tensor
from ipucompiler.kernels import apply

_VARYING: WeakSet[Tensor] = WeakSet()
_SETTLED: WeakKeyDictionary[Tensor, np.ndarray] = WeakKeyDictionary()
"""Tensors found to depend on the run, and the shapes and counters that were worked out.

Without these, each question about a deep graph would walk all of it.
"""


def sources(tensor: Tensor) -> list[Tensor]:
    """The stored constants, variables, streams and seeds that a tensor is computed from."""
    return [found for found in _ancestry(tensor) if isinstance(found, Tensor)]


def is_constant(tensor: Tensor) -> bool:
    seen, path = {tensor}, [tensor]
    while path:
        current = path[-1]
        if current in _VARYING or (current.kind is not Kind.CONSTANT and not current.producer):
            _VARYING.update(path)
            return False
        inputs = current.producer.inputs if current.producer and current.kind is not Kind.CONSTANT else ()
        if source := next((x for x in inputs if x not in seen and x not in _SETTLED), None):
            seen.add(source)
            path.append(source)
        else:
            path.pop()
    return True


def fold(tensor: Tensor) -> None:
    """Make a constant of a tensor that depends only on constants. Its producer stays behind as the recipe."""
    tensor.kind, tensor.load = Kind.CONSTANT, partial(evaluate, tensor)
    tensor.off_chip = bool(tensor.producer and any(source.off_chip for source in tensor.producer.inputs))
    if (op := tensor.producer) and op.inputs and f"/{op.type}:" in tensor.name:
        # Reports should name the weight, rather than the step that reshaped or scaled it.
        tensor.name = max(op.inputs, key=lambda source: source.size).name


def evaluate(
    tensor: Tensor, read: Callable[[Tensor], np.ndarray] | None = None, known: dict[Tensor, np.ndarray] | None = None
) -> np.ndarray:
    """Compute a tensor on the host. `read` gives the sources that are not constants; `known` keeps work for reuse."""
    values = ChainMap({} if known is None else known, _SETTLED)
    ancestry = list(_ancestry(tensor, values))
    leaves, ops = [x for x in ancestry if isinstance(x, Tensor)], [op for op in ancestry if isinstance(op, Op)]
    host_memory.require([*leaves, *(result for op in ops for result in op.outputs)], f"computing {tensor.name!r}")
    for leaf in leaves:
        if leaf.kind is Kind.CONSTANT and leaf.load:
            values[leaf] = leaf.load()
        else:
            assert read, f"{leaf.name} is not known at compile time"
            values[leaf] = read(leaf)
    with np.errstate(all="ignore"):
        for op in ops:
            values.update(zip(op.outputs, apply(op, [values[x] for x in op.inputs], NEAREST), strict=True))
    if not read and tensor.dtype.kind in "biu" and tensor.size <= limits.TENSOR_RANK:
        _SETTLED[tensor] = values[tensor]
    return values[tensor]


def _ancestry(tensor: Tensor, known: Container[Tensor] = ()) -> Iterator[Tensor | Op]:
    """The leaves beneath a tensor, and the ops between in an order that can run. Deep graphs rule out recursion."""
    seen: set[Tensor | Op] = set()
    stack = [(tensor, False)]
    while stack:
        current, inputs_done = stack.pop()
        found = current.producer or current
        if found in seen or current in known:
            continue
        if isinstance(found, Op) and not inputs_done:
            stack += [(current, True), *((source, False) for source in found.inputs)]
        else:
            seen.add(found)
            yield found
