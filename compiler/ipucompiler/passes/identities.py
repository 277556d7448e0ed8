"""Removes ops that change nothing: Identity, a Reshape of a Reshape, and an Expand that broadcasting would do anyway.

An Identity whose result is an output stays.
"""

import numpy as np

from ipucompiler.builder import Builder
from ipucompiler.graph import Graph, Op, Tensor
from ipucompiler.ops.registry import definition
from ipucompiler.passes.rewriting import produced_by, rewrite


def remove_identities(graph: Graph) -> None:
    rewrite(graph, _simplify)


def _simplify(builder: Builder, op: Op) -> Tensor | None:
    if op.type == "Identity":
        return op.inputs[0]
    if op.type == "Reshape" and (earlier := produced_by(op.inputs[0], "Reshape")):
        return builder.reshape(earlier.inputs[0], op.output.shape)
    if definition(op).is_elementwise:
        for index, tensor in enumerate(op.inputs):
            if expand := produced_by(tensor, "Expand"):
                inputs = [*op.inputs[:index], expand.inputs[0], *op.inputs[index + 1 :]]
                if np.broadcast_shapes(*(x.shape for x in inputs)) == op.output.shape:
                    op.inputs = inputs
    return None
