"""Gathering and scattering the rows of a table. Both are planned, and obey the memory proportion."""

from functools import partial
from typing import Literal

import numpy as np

from ipucompiler.builder import Builder
from ipucompiler.errors import Error
from ipucompiler.formats import native, tile_bytes, widened
from ipucompiler.graph import Op, Tensor
from ipucompiler.lowering import Lowering
from ipucompiler.ops.registry import OpDefinition, register
from ipucompiler.planner.problem import Problem
from ipucompiler.planner.steps import lower_planned
from ipucompiler.program import Placed


def _rows(op: Op, indices: np.ndarray, count: int) -> np.ndarray:
    """Negative indices count from the end."""
    outside = indices[(indices < -count) | (indices >= count)]
    if outside.size:
        raise Error(f"{op.origin} got the index {outside[0]}, outside the range from {-count} to {count - 1}.")
    indices = indices.astype(np.int64)
    return np.where(indices < 0, indices + count, indices)


def _gather(op: Op, part: dict[str, slice], indices: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Rows that lie on other tiles are left as zeros, to be added in later."""
    rows = _rows(op, indices, op.inputs[1].shape[0]) - part["in"].start
    hit = (rows >= 0) & (rows < len(table))
    result = table[rows * hit]
    result[~hit] = 0
    return result


def _scatter_add(op: Op, part: dict[str, slice], indices: np.ndarray, updates: np.ndarray) -> np.ndarray:
    rows = _rows(op, indices, op.attrs["rows"]) - part["batch"].start
    result = np.zeros((part["batch"].stop - part["batch"].start, updates.shape[1]), updates.dtype)
    hit = (rows >= 0) & (rows < len(result))
    np.add.at(result, rows[hit], updates[hit])
    return result


def _lower(lowering: Lowering, op: Op, kind: Literal["gather", "scatter"]) -> Placed:
    indices, data = op.inputs
    if not data.size:
        return lowering.compute_whole(op.type, [lowering.place(indices), lowering.place(data)], 0)[0]
    partials = data.dtype if kind == "gather" else widened(data.dtype)
    problem = Problem(
        kind,
        groups=1,
        batch=op.output.shape[0],
        in_channels=data.shape[0],
        out_channels=data.shape[1],
        inputs=native(data.dtype),
        partials=native(partials),
        x_bytes=tile_bytes(indices.dtype),
        w_bytes=tile_bytes(data.dtype),
        partial_bytes=tile_bytes(partials),
        result_bytes=tile_bytes(data.dtype),
    )
    return lower_planned(lowering, problem, partials, partial(_gather if kind == "gather" else _scatter_add, op))


def _gather_gradient(builder: Builder, op: Op, gradient: Tensor, _: int) -> Tensor:
    return builder.op("ScatterAdd", op.inputs[0], gradient, rows=op.inputs[1].shape[0])


# Gather(indices[q], table[rows, columns]) gives [q, columns].
register(
    "Gather",
    OpDefinition(
        lambda op: [((op.inputs[0].size, op.inputs[1].shape[1]), op.inputs[1].dtype)],
        lambda op, indices, table: table[_rows(op, indices, len(table))],
        partial(_lower, kind="gather"),
        gradient=_gather_gradient,
        is_exact=True,
    ),
)
# ScatterAdd(indices[q], updates[q, columns]) adds the updates into `rows` rows of zeros.
register(
    "ScatterAdd",
    OpDefinition(
        lambda op: [((op.attrs["rows"], op.inputs[1].shape[1]), op.inputs[1].dtype)],
        lambda op, indices, updates: _scatter_add(op, {"batch": slice(0, op.attrs["rows"])}, indices, updates),
        partial(_lower, kind="scatter"),
        gradient=lambda builder, op, gradient, _: builder.op("Gather", op.inputs[0], gradient),
    ),
)
