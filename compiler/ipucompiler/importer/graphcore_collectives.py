"""Converters for PopART's ops that join replicas. The attributes hold PopART's numbers for its enumerations."""

from ipucompiler.builder import Builder
from ipucompiler.graph import Tensor
from ipucompiler.importer.graphcore import graphcore
from ipucompiler.importer.nodes import Node

_OPERATORS = dict(enumerate(("sum", "mean", "prod", "min", "max", "and", "or", "square_sum", "local")))
_ALL, _CONSECUTIVE, _ORTHOGONAL, _UNGROUPED = range(4)


def replica_group(kind: int, size: int, replicas: int) -> tuple[int, int]:
    """A CommGroup as the number of replicas in each group, and the distance from one member to the next."""
    if kind in (_ALL, _UNGROUPED):
        return replicas if kind == _ALL else 1, 1
    if kind not in (_CONSECUTIVE, _ORTHOGONAL) or size < 1 or replicas % size:
        raise ValueError(f"a CommGroup of type {kind} and size {size} does not divide {replicas} replica(s)")
    return size, 1 if kind == _CONSECUTIVE else replicas // size


@graphcore("ReplicatedAllReduce", "ReplicatedReduceScatter", "ReplicatedAllGather")
def collective(b: Builder, node: Node) -> Tensor:
    kind, given_size = node.attr("__collectiveCommGroup", (_ALL, 0))
    size, stride = replica_group(kind, given_size, node.importer.options.replicas)
    op_type = node.type.removeprefix("Replicated")
    operator = {} if op_type == "AllGather" else {"operator": _OPERATORS[node.attr("__collectiveOperator", 0)]}
    return b.op(op_type, node.inputs[0], replicas=size, stride=stride, **operator)
