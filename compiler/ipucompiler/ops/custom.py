"""Ops that users define by NumPy functions. The definition travels with each op, as its `custom` attribute."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ipucompiler.builder import Builder
from ipucompiler.errors import Error
from ipucompiler.graph import Op, Tensor
from ipucompiler.lowering import Lowering
from ipucompiler.ops.elementwise import Rates, lower_elementwise, sum_to_shape
from ipucompiler.ops.opaque import lower_estimated
from ipucompiler.ops.registry import OpDefinition, Results, like_input, register
from ipucompiler.program import Placed
from ipucompiler.target import Device


@dataclass(frozen=True, repr=False)
class CustomOp:
    """As `register_op` describes it. Each function also gets the node's `attributes`, as keywords."""

    kernel: Callable[..., Any]
    results: Callable[..., Any] | None
    cycles: Callable[..., Any] | None
    cycles_per_element: float | None
    gradient: Callable[..., Any] | None
    attributes: Mapping[str, Any] = field(default_factory=dict)

    def append(self, b: Builder, inputs: Sequence[Tensor]) -> Op:
        return b.append("Custom" if self.cycles_per_element is None else "CustomElementwise", inputs, custom=self)


def _several(returned: Any) -> tuple[Any, ...]:
    return returned if isinstance(returned, tuple) else (returned,)


def _infer(op: Op) -> Results:
    custom = op.attrs["custom"]
    if custom.results is None:
        return like_input(op)
    declared = custom.results(*op.inputs, **custom.attributes)
    try:
        return [(tuple(shape), np.dtype(dtype)) for shape, dtype in declared]
    except (TypeError, ValueError):
        raise Error(f"`results` of {op.origin} must give a list of (shape, dtype), not {declared!r}.") from None


def _infer_elementwise(op: Op) -> Results:
    return [(np.broadcast_shapes(*(x.shape for x in op.inputs)), op.inputs[0].dtype)]


def _call(op: Op, expected: Sequence[tuple[int, ...]], arrays: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
    """The kernel gets copies, since other ops may still need what it would overwrite."""
    custom = op.attrs["custom"]
    results = tuple(map(np.asarray, _several(custom.kernel(*map(np.array, arrays), **custom.attributes))))
    if [x.shape for x in results] != expected or any(x.dtype.kind not in "biuf" for x in results):
        gave = ", ".join(f"{x.dtype}{list(x.shape)}" for x in results)
        raise Error(f"the {op.phase} function of {op.origin} gave {gave}, not numbers of the shape(s) {expected}.")
    return results


def _whole(op: Op, *arrays: np.ndarray) -> tuple[np.ndarray, ...]:
    return _call(op, [x.shape for x in op.outputs], arrays)


def _pieces(op: Op, *arrays: np.ndarray) -> np.ndarray:
    arrays = tuple(np.broadcast_arrays(*arrays))
    return _call(op, [arrays[0].shape], arrays)[0]


def _lower(lowering: Lowering, op: Op) -> list[Placed]:
    custom = op.attrs["custom"]
    if custom.cycles is None:
        return lower_estimated(lowering, op)
    cycles = np.asarray(custom.cycles(lowering.device, *op.inputs, **custom.attributes))
    is_sound = cycles.dtype.kind in "iuf" and ((cycles >= 0) & (cycles < 2**53)).all() and cycles.any()
    if not is_sound or cycles.shape not in ((), (lowering.num_tiles,)):
        raise Error(f"`cycles` of {op.origin} must give a positive number, or a number for each tile, not {cycles}.")
    return lowering.compute_whole(op.origin.type, [lowering.place(x) for x in op.inputs], cycles)


def _lower_elementwise(lowering: Lowering, op: Op) -> Placed:
    rate = op.attrs["custom"].cycles_per_element
    return lower_elementwise(lowering, op, Rates(rate, rate, rate), _pieces)


def _backward(op: Op, indices: Sequence[int]) -> CustomOp:
    """The op that takes the outputs' gradients and the inputs, and gives these inputs' gradients. It costs the same."""
    custom, outputs = op.attrs["custom"], len(op.outputs)
    if custom.gradient is None:
        raise Error(f"{op.origin} lies between the weights and the loss. Register it with a `gradient`.")

    def kernel(*arrays: np.ndarray, **attributes: Any) -> tuple[np.ndarray, ...]:
        found, inputs = _several(custom.gradient(*arrays, **attributes)), arrays[outputs:]
        if len(found) != len(inputs):
            raise Error(f"`gradient` of {op.origin} gave {len(found)} result(s) for {len(inputs)} input(s).")
        return tuple(np.zeros_like(inputs[at]) if found[at] is None else found[at] for at in indices)

    def results(*tensors: Tensor, **_: Any) -> Results:
        return [(tensors[outputs + at].shape, tensors[outputs + at].dtype) for at in indices]

    def cycles(device: Device, *tensors: Tensor, **attributes: Any) -> Any:
        return custom.cycles(device, *tensors[outputs:], **attributes)

    return replace(custom, kernel=kernel, results=results, cycles=custom.cycles and cycles, gradient=None)


def _gradients(b: Builder, op: Op, incoming: list[Tensor | None], wanted: list[bool]) -> list[Tensor | None]:
    indices = np.flatnonzero(wanted).tolist()
    given = [gradient or b.full(x.shape, 0, x.dtype) for gradient, x in zip(incoming, op.outputs, strict=True)]
    backward = _backward(op, indices).append(b, [*given, *op.inputs])
    backward.estimated = True
    return list(map(dict(zip(indices, backward.outputs, strict=True)).get, range(len(wanted))))


def _elementwise_gradient(b: Builder, op: Op, incoming: Tensor, index: int) -> Tensor:
    return sum_to_shape(b, _backward(op, [index]).append(b, [incoming, *op.inputs]).output, op.inputs[index].shape)


register("Custom", OpDefinition(_infer, _whole, _lower, gradients=_gradients))
register(
    "CustomElementwise",
    OpDefinition(_infer_elementwise, _pieces, _lower_elementwise, gradient=_elementwise_gradient, is_elementwise=True),
)
