"""Ops that join the replicas, in groups of `replicas` that lie `stride` apart. The reducing ones take an `operator`."""

from collections.abc import Callable, Sequence
from itertools import product

import numpy as np

from ipucompiler.arithmetic import NEAREST
from ipucompiler.builder import Builder
from ipucompiler.costs.vertices import accumulate_cycles
from ipucompiler.errors import Error
from ipucompiler.graph import Graph, Op, Tensor
from ipucompiler.lowering import Lowering
from ipucompiler.ops.registry import OpDefinition, Results, register
from ipucompiler.program import Placed, Ring, WholeCompute
from ipucompiler.tiles.layout import ceil_div

COLLECTIVES = ("AllReduce", "ReduceScatter", "AllGather")

_LOCAL = "local"
"""The operator with which each replica keeps its own value, so that nothing crosses a link."""

_OPERATORS: dict[str, Callable[..., np.ndarray]] = {
    "sum": np.sum,
    "mean": np.mean,
    "prod": np.prod,
    "min": np.min,
    "max": np.max,
    "and": np.all,
    "or": np.any,
    "square_sum": lambda values, axis: np.square(values).sum(axis),
}


def check_collectives(graph: Graph, replicas: int) -> None:
    for inner in (inner for op in graph.ops for body in op.bodies for inner in body.all_ops()):
        if inner.type in COLLECTIVES and replicas > 1:
            raise Error(f"{inner.origin} joins replicas inside a loop or branch, where they may part. Move it outside.")


def across_replicas(op: Op, values: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Each replica's result, from each replica's input."""
    stride, results = op.attrs.get("stride", 1), list(values)
    span = op.attrs["replicas"] * stride
    for block, offset in product(range(0, len(values), span), range(stride)):
        members = slice(block + offset, block + span, stride)
        results[members] = _within_group(op, values[members])
    return results


def _within_group(op: Op, values: Sequence[np.ndarray]) -> list[np.ndarray]:
    if op.type == "AllGather":
        return [np.ravel(values)] * len(values)
    if (operator := op.attrs["operator"]) != _LOCAL:
        values = [NEAREST.settle(_OPERATORS[operator](values, axis=0), op.output.dtype)] * len(values)
    if op.type == "AllReduce":
        return list(values)
    length = op.output.size
    shards = [np.ravel(value)[replica * length :][:length] for replica, value in enumerate(values)]
    return [np.pad(shard, (0, length - shard.size)) for shard in shards]


def _on_equal_inputs(op: Op, x: np.ndarray) -> np.ndarray:
    return _within_group(op, [x] * op.attrs["replicas"])[0]


def _infer(op: Op) -> Results:
    """Shards are flat, and the last ones are padded with zeros."""
    x, replicas = op.inputs[0], op.attrs["replicas"]
    if op.type == "AllGather":
        return [((x.size * replicas,), x.dtype)]
    if op.attrs["operator"] not in (*_OPERATORS, _LOCAL):
        raise ValueError(f"the operator {op.attrs['operator']!r} is none of {[*_OPERATORS, _LOCAL]}.")
    return [(x.shape if op.type == "AllReduce" else (ceil_div(x.size, replicas),), x.dtype)]


def _lower(lowering: Lowering, op: Op) -> Placed:
    """A ring passes one shard to the next replica at each step: n - 1 steps to reduce, and n - 1 to gather."""
    source, replicas = lowering.place(op.inputs[0]), op.attrs["replicas"]
    if lowering.options.replicas % (replicas * op.attrs.get("stride", 1)):
        raise Error(f"{op.origin} joins {replicas} replicas, but there are {lowering.options.replicas}.")
    if op.type == "AllReduce":
        result = lowering.allocate(source.dtype, source.layout, source.minor)
    else:
        result = lowering.allocate(source.dtype, lowering.linear(op.output))
    whole = result if op.type == "AllGather" else source
    # Each tile cuts its own share into shards, so nothing has to be rearranged first.
    shard_elements = ceil_div(whole.layout.elements, replicas)
    if replicas > 1 and op.attrs.get("operator") != _LOCAL:
        lowering.steps.append(
            Ring(
                op=op,
                reads=[source],
                writes=[result],
                count=(replicas - 1) * (2 if op.type == "AllReduce" else 1),
                bytes=ceil_div(int(whole.layout.elements.sum()), replicas) * whole.element_bytes,
                busiest_tile_bytes=int(shard_elements.max()) * whole.element_bytes,
            )
        )
    shards_added = 1 if op.type == "AllGather" or op.attrs["operator"] == _LOCAL else replicas - 1
    cycles = accumulate_cycles(shard_elements * shards_added, whole.element_bytes) * (shard_elements > 0)
    lowering.steps.append(WholeCompute(op=op, reads=[source], writes=[result], codelet=op.type, tile_cycles=cycles))
    return result


def _gradient(builder: Builder, op: Op, gradient: Tensor, _: int) -> Tensor:
    """The loss is the sum of the replicas' losses, so a gather and a scatter are each other's gradients."""
    x, operator = op.inputs[0], op.attrs.get("operator", "sum")
    group = {key: value for key, value in op.attrs.items() if key != "operator"}
    if operator not in ("sum", "mean", *[_LOCAL] * (op.type == "AllReduce")):
        raise Error(f"{op.origin} has no gradient with the operator {operator!r}.")
    if op.type == "AllReduce":
        return builder.op("AllReduce", gradient, **op.attrs)
    if op.type == "AllGather":
        return builder.reshape(builder.op("ReduceScatter", gradient, operator="sum", **group), x.shape)
    whole = builder.reshape(builder.slice(builder.op("AllGather", gradient, **group), 0, 0, x.size), x.shape)
    return builder.scale(whole, 1 / group["replicas"] if operator == "mean" else 1)


for _name in COLLECTIVES:
    # Even a constant has another shard on each replica, so a ReduceScatter is never folded.
    register(
        _name, OpDefinition(_infer, _on_equal_inputs, _lower, gradient=_gradient, has_effect=_name == "ReduceScatter")
    )
