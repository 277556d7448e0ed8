"""The faults that the chip traps when floating-point checks are on."""

from collections.abc import Sequence

import numpy as np

from ipucompiler.errors import Error
from ipucompiler.formats import HALF
from ipucompiler.graph import Op

_HALF_OVERFLOWS_AT = 65520
"""Halfway from the largest half to the next power of two."""
_HAVE_POLES = ("Div", "Reciprocal", "Rsqrt", "Log", "Log1p", "Atanh")


def check_result(op: Op, operands: Sequence[np.ndarray], result: np.ndarray, dtype: np.dtype) -> None:
    """`result` is not rounded yet. An infinity or a NaN that was already in the operands is no fault of this op."""
    if not all(operand.size for operand in operands):
        return
    if dtype == HALF and (largest := np.abs(result).max(initial=0, where=np.isfinite(result))) >= _HALF_OVERFLOWS_AT:
        raise _trap(op, f"overflow: {largest:.4g} is past the range of half", "Scale its inputs down or use float")
    if np.isfinite(result).all():
        return
    if np.isnan(result).any() and not any(np.isnan(x).any() for x in operands):
        raise _trap(op, "an invalid operation, which gave NaN", "Check its inputs")
    if all(np.isfinite(x).all() for x in operands):
        fault = "a division by zero" if op.type in _HAVE_POLES else "overflow"
        raise _trap(op, f"{fault}, which gave infinity", "Check its inputs")


def _trap(op: Op, fault: str, advice: str) -> Error:
    return Error(f"floating-point check: {op.origin} met {fault}. {advice}, or turn float_checks off.")
