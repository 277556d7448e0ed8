"""Which tensors share memory."""

from ipucompiler.graph import Graph, Tensor
from ipucompiler.ops.registry import definition


class Storage(dict[Tensor, frozenset[Tensor]]):
    """For each tensor, those whose memory it may look at. One that is no view looks at its own."""

    def __init__(self, graph: Graph) -> None:
        for op in graph.ops:
            if definition(op).is_view or op.bodies:
                self.update(dict.fromkeys(op.outputs, frozenset().union(*(self[x] for x in op.inputs))))

    def __missing__(self, tensor: Tensor) -> frozenset[Tensor]:
        return frozenset([tensor])
