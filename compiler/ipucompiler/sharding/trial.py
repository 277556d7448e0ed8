"""Compiles a copy of a graph under a trial split, to learn what it would cost."""

from copy import copy as copy_of
from dataclasses import replace

from ipucompiler.graph import SEED, Graph, Tensor
from ipucompiler.options import Options
from ipucompiler.passes.order import PASSES
from ipucompiler.passes.partition import apply_split
from ipucompiler.pipeline import build_program
from ipucompiler.program import Program
from ipucompiler.sharding.placement import Split
from ipucompiler.target import Device


def try_split(graph: Graph, split: Split, device: Device, options: Options) -> Program:
    """Origins are shared with the copy, so its steps can be traced to the model's nodes."""
    twins = _Twins({SEED: SEED})
    copy = _clone(graph, twins)
    if copy.training:
        copy.training = copy_of(copy.training)
        copy.training.checkpoints = {twins[x] for x in copy.training.checkpoints}
    apply_split(copy, split, options)
    for name in list(PASSES)[list(PASSES).index("partition") + 1 :]:
        if name not in options.disable_passes:
            PASSES[name](copy, device, options)
    return build_program(copy, device, options)


class _Twins(dict[Tensor, Tensor]):
    def __missing__(self, tensor: Tensor) -> Tensor:
        self[tensor] = replace(tensor, like=tensor.like and self[tensor.like])
        return self[tensor]


def _clone(graph: Graph, twins: _Twins) -> Graph:
    ops = []
    for op in graph.ops:
        inputs, outputs = [twins[x] for x in op.inputs], [twins[x] for x in op.outputs]
        bodies = [_clone(body, twins) for body in op.bodies]
        ops.append(replace(op, inputs=inputs, outputs=outputs, attrs=dict(op.attrs), bodies=bodies))
        for tensor in outputs:
            tensor.producer = ops[-1]

    def renamed(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: twins[x] for name, x in tensors.items()}

    return replace(
        graph,
        ops=ops,
        inputs=renamed(graph.inputs),
        outputs=renamed(graph.outputs),
        variables=renamed(graph.variables),
        notes=[],
    )
