"""Appends ops to a graph. Converters, passes and gradients are all written with it."""

import math
from collections.abc import Callable, Hashable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from ipucompiler import limits
from ipucompiler.arithmetic import NEAREST
from ipucompiler.errors import Error
from ipucompiler.formats import held_as
from ipucompiler.graph import Graph, Kind, Op, Origin, Phase, Shape, Tensor
from ipucompiler.ops.registry import definition

Operand = Tensor | float
"""A Python number stands for a scalar constant, of the same type as the op's last tensor."""


class Builder:
    """New ops take the builder's current origin, IPU, stage and phase."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.origin = Origin("", "")
        self.ipu = 0
        self.stage = 0
        self.phase = Phase.FORWARD
        self.shared: dict[Hashable, Tensor] = {}
        """Large constants that many nodes would otherwise each store for themselves."""

    def follow(self, op: Op) -> "Builder":
        """Make the next ops count as part of `op`."""
        self.origin, self.ipu, self.stage, self.phase = op.origin, op.ipu, op.stage, op.phase
        return self

    def append(self, op_type: str, operands: Sequence[Operand], bodies: Sequence[Graph] = (), **attrs: Any) -> Op:
        if len(self.graph.ops) >= limits.OPS:
            raise Error(f"the model has more than the limit of {limits.OPS:,} ops.")
        if not all(type(x) is Tensor for x in operands if isinstance(x, Tensor)):
            raise Error(f"{self.origin} would keep a sequence on the device, which holds only tensors.")
        tensors = [operand for operand in operands if isinstance(operand, Tensor)]
        inputs = [x if isinstance(x, Tensor) else self.constant(x, tensors[-1].dtype) for x in operands]
        op = Op(op_type, inputs, [], attrs, self.origin, self.ipu, self.stage, self.phase, bodies=list(bodies))
        try:
            results = definition(op).infer(op)
        except ValueError as failure:
            shapes = ", ".join(str(list(tensor.shape)) for tensor in inputs)
            raise Error(f"{self.origin} cannot take inputs of shape {shapes}: {failure}") from None
        for shape, dtype in results:
            op.outputs.append(self.tensor(self._fresh_name(op_type, len(op.outputs)), shape, dtype, producer=op))
        self.graph.ops.append(op)
        return op

    def op(self, op_type: str, *operands: Operand, **attrs: Any) -> Tensor:
        return self.append(op_type, operands, **attrs).output

    def tensor(self, name: str, shape: Sequence[int], dtype: np.dtype, **fields: Any) -> Tensor:
        shape = tuple(map(int, shape))
        if min(shape, default=0) < 0:
            raise Error(f"tensor {name!r} would have the negative shape {list(shape)}.")
        if math.prod(size or 1 for size in shape) > limits.TENSOR_ELEMENTS or len(shape) > limits.TENSOR_RANK:
            raise Error(
                f"tensor {name!r} of shape {list(shape)} is past the limit of {limits.TENSOR_ELEMENTS:,} elements"
                f" in {limits.TENSOR_RANK} dimensions."
            )
        return Tensor(name, shape, dtype, **fields)

    def constant(self, value: Any, dtype: np.dtype | None = None) -> Tensor:
        array = np.asarray(value)
        if array.dtype.kind == "U":
            raise ValueError(f"{value!r} is not a number")
        stored = dtype or array.dtype
        return self.lazy_constant(array.shape, stored, lambda: NEAREST.settle(array, stored))

    def lazy_constant(self, shape: Sequence[int], dtype: np.dtype, load: Callable[[], np.ndarray]) -> Tensor:
        return self.tensor(self._fresh_name("Constant"), shape, dtype, kind=Kind.CONSTANT, load=load)

    def variable(self, name: str, shape: Shape, dtype: np.dtype, fill: float = 0) -> Tensor:
        variable = self.tensor(
            name, shape, dtype, kind=Kind.VARIABLE, load=lambda: np.full(shape, fill, held_as(dtype))
        )
        self.graph.variables[name] = variable
        return variable

    def _fresh_name(self, op_type: str, index: int = 0) -> str:
        return f"{self.origin.name}/{op_type}:{len(self.graph.ops)}" + (f".{index}" if index else "")

    # Shorthands. Those that would change nothing add no op.

    def add(self, x: Operand, y: Operand) -> Tensor:
        return self.op("Add", x, y)

    def sub(self, x: Operand, y: Operand) -> Tensor:
        return self.op("Sub", x, y)

    def mul(self, x: Operand, y: Operand) -> Tensor:
        return self.op("Mul", x, y)

    def div(self, x: Operand, y: Operand) -> Tensor:
        return self.op("Div", x, y)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x if factor == 1 else self.mul(x, factor)

    def cast(self, x: Tensor, dtype: np.dtype) -> Tensor:
        return x if x.dtype == dtype else self.op("Cast", x, to=dtype)

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        return x if x.shape == tuple(shape) else self.op("Reshape", x, shape=tuple(shape))

    def flatten(self, x: Tensor, *cuts: int) -> Tensor:
        """Merge the axes between each two cuts into one. With no cut, the result is a vector."""
        return self.reshape(x, [math.prod(x.shape[lo:hi]) for lo, hi in pairwise((0, *cuts, x.rank))])

    def transpose(self, x: Tensor, perm: Sequence[int]) -> Tensor:
        return x if list(perm) == sorted(perm) else self.op("Transpose", x, perm=tuple(perm))

    def move_axis(self, x: Tensor, source: int, destination: int) -> Tensor:
        perm = [axis for axis in range(x.rank) if axis != source % x.rank]
        perm.insert(destination % x.rank, source % x.rank)
        return self.transpose(x, perm)

    def expand(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        return x if x.shape == tuple(shape) else self.op("Expand", x, shape=tuple(shape))

    def full(self, shape: Sequence[int], value: float, dtype: np.dtype) -> Tensor:
        return self.expand(self.constant(value, dtype), shape)

    def slice(self, x: Tensor, axis: int, start: int | None, stop: int | None, step: int = 1) -> Tensor:
        """Python's `start:stop:step` along one axis."""
        ranges = [range(size) for size in x.shape]
        ranges[axis] = ranges[axis][start:stop:step]
        return x if ranges[axis] == range(x.shape[axis]) else self.op("Slice", x, ranges=tuple(ranges))

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=axis % parts[0].rank)

    def pad(self, x: Tensor, axis: int, before: int, after: int, fill: Operand = 0) -> Tensor:
        fill = fill if isinstance(fill, Tensor) else self.constant(fill, x.dtype)

        def margin(width: int) -> list[Tensor]:
            return [self.expand(fill, resized(x.shape, axis, width))] if width else []

        return self.concat([*margin(before), x, *margin(after)], axis)

    def reduce(self, op_type: str, x: Tensor, axes: Sequence[int], dtype: np.dtype | None = None) -> Tensor:
        """The reduced axes stay, with size 1."""
        return self.op(op_type, x, axes=tuple(sorted({axis % x.rank for axis in axes})), to=dtype or x.dtype)


def resized(shape: Sequence[int], axis: int, size: int) -> Shape:
    sizes = list(shape)
    sizes[axis] = size
    return tuple(sizes)
