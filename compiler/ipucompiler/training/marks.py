"""Marks carry what training must know of a tensor from the importer, through the passes, to differentiation."""

from collections import defaultdict
from collections.abc import Iterable
from enum import StrEnum

from ipucompiler.builder import Builder
from ipucompiler.graph import Graph, Op, Origin, Tensor

GRADIENT_PREFIX = "Gradient___"
UPDATED_PREFIX = "UpdatedVar___"
TRAINING_OUTPUTS = (GRADIENT_PREFIX, UPDATED_PREFIX)
"""Outputs with these prefixes are made by differentiation."""

_RECOMPUTE_ANNOTATION = "__recompute_output_in_backward_pass"
"""PopART's node attribute: 1 keeps the node's results for the backward pass, and 2 computes them again."""


class Role(StrEnum):
    LOSS = "loss"
    GRADIENT = "gradient"
    CHECKPOINT = "checkpoint"
    TRACKED = "tracked"


def is_checkpoint(op: Op) -> bool:
    return op.origin.annotations.get(_RECOMPUTE_ANNOTATION) == 1


def asks_for_recomputation(op: Op) -> bool:
    return op.origin.annotations.get(_RECOMPUTE_ANNOTATION) == 2


def mark(graph: Graph, marks: Iterable[tuple[Tensor, Role, str]]) -> None:
    """Whatever read a marked tensor now reads it through its marks, so that no rewrite can reach around them."""
    roles = defaultdict(list)
    for tensor, role, name in marks:
        roles[tensor].append((role, name))
    builder, marked = Builder(graph), {}

    def put_marks(tensor: Tensor) -> None:
        result = tensor
        for role, name in roles.pop(tensor, ()):
            result = builder.op("Mark", result, role=role, name=name)
            result.name = tensor.name
        marked[tensor] = result

    ops, graph.ops = graph.ops, []
    for source in [tensor for tensor in roles if not tensor.producer]:
        # An origin of its own lets the mark lie on whichever IPU reads the tensor.
        builder.origin = Origin(source.name, "Training")
        put_marks(source)
    for op in ops:
        first_read = 1 if op.type == "Assign" else 0
        op.inputs[first_read:] = [marked.get(tensor, tensor) for tensor in op.inputs[first_read:]]
        graph.ops.append(op)
        builder.follow(op)
        for tensor in op.outputs:
            put_marks(tensor)


def take_marks(graph: Graph) -> dict[Role, dict[str, Tensor]]:
    """Make plain identities of the marks, and give their results."""
    found: dict[Role, dict[str, Tensor]] = {role: {} for role in Role}
    for op in graph.ops:
        if op.type == "Mark":
            found[op.attrs["role"]][op.attrs["name"]] = op.output
            op.type, op.attrs = "Identity", {}
    return found
