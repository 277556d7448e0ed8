"""Matrix multiplication, and the way into the planner that convolution shares with it."""

from typing import Any

from ipucompiler.arithmetic import Arithmetic
from ipucompiler.builder import Builder
from ipucompiler.formats import HALF, Format, native, tile_bytes, widened
from ipucompiler.graph import Op, Tensor
from ipucompiler.lowering import Lowering
from ipucompiler.ops.multiplying import multiply, planned_sums
from ipucompiler.ops.registry import OpDefinition, Results, register
from ipucompiler.planner.problem import Problem
from ipucompiler.planner.steps import TileKernel, lower_planned
from ipucompiler.program import Placed


def lower_product(lowering: Lowering, op: Op, kernel: TileKernel, **sizes: Any) -> Placed:
    x, w, result = *op.inputs, op.output
    if not x.size:
        return lowering.compute_whole(op.type, [lowering.place(x), lowering.place(w)], 0)[0]
    # Integers, and FP8 on a chip without it, go at the rate of the narrowest float that holds them.
    inputs: Format = "float" if max(tile_bytes(x.dtype), tile_bytes(w.dtype)) == 4 else "half"
    if native(x.dtype) == native(w.dtype) == "quarter" and lowering.device.matrix_unit.quarter_half:
        inputs = "quarter"
    wants_half = lowering.options.partials_for(op) == "half" and inputs == "half" and result.dtype == HALF
    half = wants_half or inputs == "quarter"
    partials = HALF if half else widened(result.dtype)
    problem = Problem(
        inputs=inputs,
        partials="half" if half else "float",
        x_bytes=tile_bytes(x.dtype),
        w_bytes=tile_bytes(w.dtype),
        partial_bytes=tile_bytes(partials),
        result_bytes=tile_bytes(result.dtype),
        **sizes,
    )
    return lower_planned(lowering, problem, partials, kernel)


def _infer_matmul(op: Op) -> Results:
    """[groups, m, k] by [groups, k, n]."""
    x, w = op.inputs
    if x.shape[0] != w.shape[0] or x.shape[2] != w.shape[1]:
        raise ValueError(f"the inner dimensions {x.shape[2]} and {w.shape[1]} differ.")
    return [((*x.shape[:2], w.shape[2]), op.attrs.get("to", x.dtype))]


def _lower_matmul(lowering: Lowering, op: Op) -> Placed:
    (groups, m, k), n = op.inputs[0].shape, op.output.shape[2]
    sizes = {"groups": groups, "batch": m, "in_channels": k, "out_channels": n}
    arithmetic = Arithmetic(checks=lowering.options.float_checks)
    return lower_product(lowering, op, lambda _, x, w: multiply(op, arithmetic, x, w, 1), kind="matmul", **sizes)


def _matmul_gradient(builder: Builder, op: Op, gradient: Tensor, index: int) -> Tensor:
    other = builder.transpose(op.inputs[1 - index], (0, 2, 1))
    return builder.op("MatMul", other, gradient) if index else builder.op("MatMul", gradient, other)


register(
    "MatMul",
    OpDefinition(
        _infer_matmul,
        lambda op, arithmetic, x, w: multiply(op, arithmetic, x, w, planned_sums(op)),
        _lower_matmul,
        gradient=_matmul_gradient,
        takes_arithmetic=True,
    ),
)
