"""Ops that stop a run which would otherwise go wrong in silence."""

import numpy as np

from ipucompiler.arithmetic import NEAREST
from ipucompiler.costs.vertices import copy_cycles
from ipucompiler.errors import Error
from ipucompiler.formats import BOOL, INDEX
from ipucompiler.graph import Op
from ipucompiler.lowering import Lowering
from ipucompiler.ops.elementwise import Rates, elementwise
from ipucompiler.ops.registry import OpDefinition, register
from ipucompiler.program import Placed


class ShapeChanged(Error):
    """A value that set a shape at compile time is different in this run."""

    def __init__(self, op: Op, value: np.ndarray) -> None:
        super().__init__(
            f"{op.origin} has a shape that depends on values, and they change within the run. The chip fixes shapes"
            " at compile time: run one micro-batch at a time, on one replica."
        )
        self.number: int = op.attrs["number"]
        self.value = np.array(value)


def _guard(op: Op, value: np.ndarray) -> np.ndarray:
    if not np.array_equal(value, NEAREST.settle(op.attrs["expected"], op.inputs[0].dtype), equal_nan=True):
        raise ShapeChanged(op, value)
    return np.array(True)


def _lower_guard(lowering: Lowering, op: Op) -> list[Placed]:
    source = lowering.place(op.inputs[0])
    return lowering.compute_whole(op.type, [source], copy_cycles(source.layout.elements, source.element_bytes))


# Guard(value) raises ShapeChanged unless the value is `expected`.
register("Guard", OpDefinition(lambda op: [((), BOOL)], _guard, _lower_guard, has_effect=True, is_exact=True))


def checked_positions(indices: np.ndarray, size: int, where: str) -> np.ndarray:
    """Negative indices count from the end."""
    outside = indices[(indices < -size) | (indices >= size)]
    if outside.size:
        raise Error(f"{where} got the index {outside[0]}, outside the range from {-size} to {size - 1}.")
    indices = indices.astype(INDEX)
    return np.where(indices < 0, indices + size, indices)


elementwise("Position", checked_positions, Rates(7, 7), result=INDEX)
