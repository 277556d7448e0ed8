"""Ops whose values come from a function on whole tensors, and whose cost is a generic estimate."""

from collections.abc import Callable, Sequence

import numpy as np

from ipucompiler.builder import Builder
from ipucompiler.costs.exchange import exchange_cycles
from ipucompiler.costs.links import cycles_of
from ipucompiler.errors import Error
from ipucompiler.formats import held_as, is_float, tile_bytes
from ipucompiler.graph import Op, Tensor
from ipucompiler.lowering import Lowering
from ipucompiler.ops.registry import OpDefinition, Results, no_gradient, register
from ipucompiler.program import Placed
from ipucompiler.tiles.layout import ceil_div

_START_CYCLES = 500
_CYCLES_PER_ELEMENT = 20
"""About what scalar code takes to load, compute and store, with a branch."""


def opaque(
    b: Builder,
    function: Callable[..., Sequence[np.ndarray]],
    inputs: Sequence[Tensor],
    results: Results,
    steps: int = 0,
    slope: Callable[..., Sequence[np.ndarray]] | None = None,
) -> list[Tensor]:
    """`function` takes and gives arrays of the types that are declared here, and raises ValueError on bad values.

    `steps` counts its work, where that is much more than one pass over the elements. `slope` takes the first
    result's gradient and the inputs, and gives the first input's gradient. The other inputs then count as settings.
    """
    takes = [x.dtype for x in inputs]
    return b.append("Opaque", inputs, function=function, takes=takes, gives=results, steps=steps, slope=slope).outputs


def host_call(
    b: Builder, function: Callable[..., Sequence[np.ndarray]], inputs: Sequence[Tensor], results: Results
) -> list[Tensor]:
    """As `opaque`, but the host runs the function, each time that the device comes to it."""
    return b.append("HostCall", inputs, function=function, takes=[x.dtype for x in inputs], gives=results).outputs


def lower_estimated(lowering: Lowering, op: Op, steps: float = 0) -> list[Placed]:
    """Every element crosses the exchange once. A step is spent on each, and `steps` more, evenly over the tiles."""
    op.estimated = True
    tensors, tiles = [*op.inputs, *op.outputs], lowering.num_tiles
    moved_bytes = np.full(tiles, ceil_div(sum(x.size * tile_bytes(x.dtype) for x in tensors), tiles))
    exchange = lowering.device.exchange
    work = np.ceil((steps + sum(x.size for x in tensors)) / tiles) * _CYCLES_PER_ELEMENT
    cycles = _START_CYCLES + work + exchange_cycles(moved_bytes, moved_bytes / exchange.bytes_per_cycle, exchange)
    return lowering.compute_whole(op.type, [lowering.place(x) for x in op.inputs], cycles)


def _infer(op: Op) -> Results:
    """Float results follow the inputs when `precision` converts those."""
    now = {declared: x.dtype for declared, x in zip(op.attrs["takes"], op.inputs, strict=True) if is_float(declared)}
    return [(shape, now.get(dtype, dtype)) for shape, dtype in op.attrs["gives"]]


def _call(op: Op, *arrays: np.ndarray) -> tuple[np.ndarray, ...]:
    try:
        results = op.attrs["function"](
            *(np.array(x, dtype) for x, dtype in zip(arrays, op.attrs["takes"], strict=True))
        )
    except ValueError as failure:
        raise Error(f"{op.origin} failed: {str(failure).rstrip('.')}.") from failure
    if [np.shape(result) for result in results] != [x.shape for x in op.outputs]:
        raise Error(f"the shapes of the results of {op.origin} cannot be settled at compile time.")
    return tuple(np.asarray(x).astype(held_as(tensor.dtype)) for x, tensor in zip(results, op.outputs, strict=True))


def _gradient(b: Builder, op: Op, gradient: Tensor, index: int) -> Tensor | None:
    if not op.attrs["slope"]:
        raise no_gradient(op)
    like = [(op.inputs[0].shape, op.inputs[0].dtype)]
    return None if index else opaque(b, op.attrs["slope"], [gradient, *op.inputs], like, op.attrs["steps"])[0]


def _lower(lowering: Lowering, op: Op) -> list[Placed]:
    return lower_estimated(lowering, op, op.attrs["steps"])


def _lower_host_call(lowering: Lowering, op: Op) -> list[Placed]:
    """The tiles wait for the way there and the way back. The host's own work is not simulated."""
    op.estimated = True
    link, moved_bytes = lowering.device.host, sum(x.size * tile_bytes(x.dtype) for x in (*op.inputs, *op.outputs))
    cycles = cycles_of(2 * link.latency_seconds + moved_bytes / link.bytes_per_second, lowering.device)
    return lowering.compute_whole(op.type, [lowering.place(x) for x in op.inputs], cycles)


register("Opaque", OpDefinition(_infer, _call, _lower, gradient=_gradient))
register("HostCall", OpDefinition(_infer, _call, _lower_host_call, has_effect=True))
