"""Carries out a plan: distribute, multiply and reduce, once for each pass."""

from collections.abc import Callable
from functools import partial

import numpy as np

from ipucompiler.costs import vertices
from ipucompiler.formats import tile_bytes
from ipucompiler.lowering import Lowering
from ipucompiler.partials import combine_partials
from ipucompiler.planner.estimate import hoisted_operand
from ipucompiler.planner.geometry import Geometry, Pass, geometry
from ipucompiler.planner.problem import Problem
from ipucompiler.planner.search import choose
from ipucompiler.program import Buffer, Phase, Placed, Use
from ipucompiler.tiles.layout import Layout

TileKernel = Callable[[dict[str, slice], np.ndarray, np.ndarray], np.ndarray]
"""Takes a tile's interval of each of the problem's dimensions, and its pieces of `x` and `w`."""


def lower_planned(lowering: Lowering, problem: Problem, partials: np.dtype, kernel: TileKernel) -> Placed:
    op = lowering.op
    op.plan = choose(problem, lowering.device, lowering.options.proportion_for(op))
    plan = op.plan.plan
    boxes = geometry(plan, lowering.num_tiles)
    operands = {}
    for name, tensor in zip("xw", op.inputs, strict=True):
        # Vertices read along the summed channels; a lookup copies along rows.
        minor = _axis_of(problem, name, "out" if problem.is_lookup else "in")
        operands[name] = lowering.regroup(lowering.place(tensor, partial(_home, boxes, name), minor), minor)

    kept = {}
    if hoisted := hoisted_operand(problem, plan.serial):
        [kept[hoisted]] = lowering.fetch((operands.pop(hoisted), boxes.passes[0].needs[hoisted]))
    pass_dtype = partials if plan.serial.dim == "in" else op.output.dtype
    total, passes = None, []
    for current in boxes.passes:
        first_step = len(lowering.steps)
        fetched = lowering.fetch(*((placed, current.needs[name]) for name, placed in operands.items()))
        pieces = kept | dict(zip(operands, fetched, strict=True))
        result = _multiply(lowering, boxes, current, [pieces["x"], pieces["w"]], partials, kernel)
        if plan.depth > 1:
            shallow = vertices.reduction_stages(plan.depth) == 1
            result = combine_partials(lowering, result, np.add, pass_dtype, current.results if shallow else None)
        else:
            result = _cast(lowering, result, pass_dtype)
        if plan.serial.dim == "in":
            total = _accumulate(lowering, total, result) if total else result
        else:
            total = _write_slice(lowering, total, result, boxes.result) if plan.serial.dim else result
        passes.append([step for step in lowering.steps[first_step:] if isinstance(step, Phase)])
    _share_one_loop_body(passes)
    assert total
    total = _cast(lowering, total, op.output.dtype)
    total.minor = _axis_of(problem, "result", "batch" if problem.kind == "matmul" else "out")
    return total


def _share_one_loop_body(passes: list[list[Phase]]) -> None:
    """The chip runs the passes as a loop: later ones add no code, and a smaller one is padded to the first's size."""
    for later in passes[1:]:
        for step in later:
            step.repeats_code = True
        for first, step in zip(passes[0], later, strict=False):
            if type(first) is type(step) and first.tile_cycles.max() > step.tile_cycles.max():
                step.tile_cycles = first.tile_cycles


def _home(boxes: Geometry, operand: str) -> Layout:
    return boxes.homes[operand]


def _axis_of(problem: Problem, tensor: str, dim: str) -> int | None:
    """The channel axis of a tensor. Depthwise vertices read across groups, which share that axis."""
    if problem.kind == "conv" and tensor == "w" and problem.in_channels == 1:
        return 0
    return next((at for at, axis in enumerate(problem.axes[tensor]) if dim in axis), None)


def _multiply(
    lowering: Lowering, boxes: Geometry, current: Pass, pieces: list[Placed], partials: np.dtype, kernel: TileKernel
) -> Placed:
    def vertex(box: int, x: np.ndarray, w: np.ndarray) -> np.ndarray:
        part = {dim: slice(int(lo[box % len(lo)]), int(hi[box % len(hi)])) for dim, (lo, hi) in current.part.items()}
        return kernel(part, x, w).reshape(current.partials.extents[:, box])

    result = lowering.compute(boxes.plan.method.name, vertex, pieces, current.partials, partials, boxes.tile_cycles)
    scratch = Buffer(f"{lowering.op.name}: padding and unrolled windows", Use.TEMPORARIES, boxes.scratch_bytes, 1)
    lowering.steps[-1].scratch = (scratch,)
    return result


def _cast(lowering: Lowering, source: Placed, dtype: np.dtype) -> Placed:
    if source.dtype == dtype:
        return source
    cycles = vertices.cast_cycles(source.layout.elements, source.element_bytes, tile_bytes(dtype))
    return lowering.compute("Cast", lambda _, piece: piece, [source], source.layout, dtype, cycles)


def _accumulate(lowering: Lowering, total: Placed, result: Placed) -> Placed:
    cycles = vertices.accumulate_cycles(total.layout.elements, total.element_bytes)
    return lowering.compute(
        "Add", lambda _, left, right: left + right, [total, result], total.layout, total.dtype, cycles, overwrite=total
    )


def _write_slice(lowering: Lowering, total: Placed | None, result: Placed, layout: Layout) -> Placed:
    def write(box: int, piece: np.ndarray, so_far: np.ndarray | None = None) -> np.ndarray:
        updated = np.zeros(layout.extents[:, box], piece.dtype) if so_far is None else so_far.copy()
        start = result.layout.lo[:, box] - layout.lo[:, box]
        updated[tuple(map(slice, start, start + piece.shape))] = piece
        return updated

    cycles = vertices.dynamic_slice_cycles(result.layout.elements, result.element_bytes)
    operands = [result, total] if total else [result]
    return lowering.compute("DynamicUpdate", write, operands, layout, result.dtype, cycles, overwrite=total)
