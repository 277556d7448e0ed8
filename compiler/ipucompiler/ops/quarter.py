"""Conversion to the chip's FP8, in which each tensor carries a power-of-two scale."""

import math

import ml_dtypes
import numpy as np

from ipucompiler.arithmetic import round_to_bits
from ipucompiler.costs.vertices import cast_cycles
from ipucompiler.formats import tile_bytes
from ipucompiler.graph import Op
from ipucompiler.lowering import Lowering
from ipucompiler.ops.registry import OpDefinition, register
from ipucompiler.program import Placed, WholeCompute

_FORMAT = ml_dtypes.finfo(ml_dtypes.float8_e4m3fnuz)
"""The chip's 1-4-3 format: a bias of 8, and 240 at most."""
_SCALE_EXPONENTS = (-32, 31)


def _to_quarter(op: Op, x: np.ndarray) -> np.ndarray:
    """The scale is the smallest that avoids overflow. The result holds each value times that scale."""
    largest = float(np.abs(x).max(initial=0, where=np.isfinite(x)))
    exponent = np.clip(math.ceil(math.log2(largest / float(_FORMAT.max))) if largest else 0, *_SCALE_EXPONENTS)
    return round_to_bits(x, _FORMAT.nmant, _FORMAT.minexp + int(exponent))


def _lower(lowering: Lowering, op: Op) -> Placed:
    """Each tile casts what it holds. On the chip the scale is chosen beforehand, so no reduction is charged."""
    source = lowering.place(op.inputs[0])
    result = lowering.allocate(op.output.dtype, source.layout, source.minor)
    cycles = cast_cycles(source.layout.elements, source.element_bytes, tile_bytes(result.dtype))
    lowering.steps.append(WholeCompute(op=op, reads=[source], writes=[result], codelet=op.type, tile_cycles=cycles))
    return result


register(
    "ToQuarter",
    OpDefinition(
        lambda op: [(op.inputs[0].shape, op.attrs["to"])],
        _to_quarter,
        _lower,
        gradient=lambda builder, op, gradient, _: gradient,
    ),
)
