"""Tells the user which of the model's types the chip lacks, and what they are costed as."""

import numpy as np

from ipucompiler.formats import FLOAT, HALF, QUARTER, is_float, native, tile_bytes
from ipucompiler.graph import Graph
from ipucompiler.target import Device


def note_foreign_types(graph: Graph, device: Device) -> None:
    tensors = [*graph.inputs.values(), *(x for op in graph.all_ops() for x in (*op.inputs, *op.outputs))]
    for dtype in sorted({tensor.dtype for tensor in tensors}, key=str):
        if stand_in := _stand_in(dtype, device):
            graph.note(f"{device.name} has no {dtype.name}: its values are computed as such, and costed as {stand_in}.")


def _stand_in(dtype: np.dtype, device: Device) -> str | None:
    """64-bit integers are in nearly every model, as indices, and go without saying."""
    if dtype in (FLOAT, HALF, QUARTER) or dtype.kind in "biu":
        return None
    if not is_float(dtype):
        return "8-bit integers"
    if tile_bytes(dtype) > 1:
        return native(dtype)
    return "its own FP8" if device.matrix_unit.quarter_half else "half, stored in one byte"
