"""Finds the parts of a model that must stay in float when the rest goes to half.

Half holds whole numbers only up to 2048, and nothing past 65504. So these stay in float:

- what is computed from wide integers, such as positions, and what is computed to become one, such as indices
  and shapes;
- sums of squares, and what a half model itself widens to float;
- a product or quotient with a scalar that half cannot hold.

An island spreads through cheap ops, and ends where it meets a half tensor, a real matrix product or a bounded function.
"""

import numpy as np

from ipucompiler.formats import HALF, is_convertible
from ipucompiler.graph import Graph, Kind, Op, Tensor
from ipucompiler.ops.registry import definition
from ipucompiler.passes.rewriting import scalar_value

_SUMS = ("ReduceSum", "ReduceMean", "SumPool")
_BOUNDED = ("Sin", "Cos", "Tanh", "Sigmoid", "Erf", "Softmax", "Normalize")
_HALF = np.finfo(HALF)


def float_islands(graph: Graph) -> set[Op | Tensor]:
    """The ops that compute in float, and the tensors that need it."""
    wide, readers = _becoming_integers(graph), graph.consumers()
    for op in graph.ops:
        floats = [x for x in op.inputs if is_convertible(x.dtype) and x.kind is not Kind.CONSTANT]
        inherits = floats and wide.issuperset(floats) and (_is_cheap(op) or op.type in _BOUNDED)
        if inherits or op in wide or _starts_island(op, readers):
            wide.add(op)
            if op.type not in _BOUNDED:
                wide.update(op.outputs)
    return wide


def _becoming_integers(graph: Graph) -> set[Op | Tensor]:
    wide: set[Op | Tensor] = set()
    for op in reversed(graph.ops):
        makes_integers = op.type == "Guard" or (op.type == "Cast" and _is_wide_integer(op.output.dtype))
        if makes_integers or (_is_cheap(op) and not wide.isdisjoint(op.outputs)):
            floats = [x for x in op.inputs if is_convertible(x.dtype)]
            wide.update([op, *floats] if floats else ())
    # The results of other ops are half, whoever reads them.
    return wide - {x for op in graph.ops if op not in wide for x in op.outputs} - set(graph.variables.values())


def _starts_island(op: Op, readers: dict[Tensor, list[Op | None]]) -> bool:
    if not (op.outputs and is_convertible(op.output.dtype)):
        return False
    if op.type == "Cast" and _is_wide_integer(op.inputs[0].dtype):
        return True
    if op.type in ("Cast", *_SUMS):
        return op.inputs[0].dtype.itemsize == HALF.itemsize < op.output.dtype.itemsize
    if op.type == "Mul" and op.inputs[0] is op.inputs[1]:
        return _is_only_summed(op.output, readers)
    if op.type in ("Mul", "Div"):
        factors = [abs(value) for value in map(scalar_value, op.inputs) if value and np.isfinite(value)]
        return any(not float(_HALF.smallest_normal) <= factor <= float(_HALF.max) for factor in factors)
    return op.type == "ReduceSumSquare"


def _is_only_summed(tensor: Tensor, readers: dict[Tensor, list[Op | None]]) -> bool:
    return all(
        op and (op.type in _SUMS or (definition(op).is_view and _is_only_summed(op.output, readers)))
        for op in readers[tensor]
    )


def _is_wide_integer(dtype: np.dtype) -> bool:
    return dtype.kind in "iu" and dtype.itemsize > 1


def _is_cheap(op: Op) -> bool:
    rules = definition(op)
    is_outer_product = op.type == "MatMul" and op.inputs[0].shape[2] == 1
    return rules.is_elementwise or rules.is_view or op.type in ("Expand", *_SUMS) or is_outer_product
