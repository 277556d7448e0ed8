"""The running statistics of batch norms in subgraphs. A body cannot write a variable, so it passes the values on."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import onnx

from ipucompiler.builder import Builder
from ipucompiler.graph import Graph, Tensor


class RunningStatistics(dict[Tensor, Tensor]):
    """The latest value of each variable that holds some."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._carried: set[Tensor] = set()
        """The variables whose values the body under construction takes and returns."""

    def variables(self, b: Builder, proto: onnx.NodeProto, slots: Sequence[Tensor | None]) -> dict[int, Tensor]:
        """By input, for a node that is about to be converted."""
        if not (self.graph.training and proto.op_type == "BatchNormalization"):
            return {}
        own = {at: x for at, x in enumerate(slots) if at >= 3 and x and self.graph.variables.get(x.name) is x}
        return {at: x for at, x in own.items() if b.graph is self.graph or x in self._carried}

    def updated_inside(self, b: Builder, proto: onnx.NodeProto, scope: Mapping[str, Tensor]) -> dict[Tensor, Tensor]:
        """The variables that a loop or a branch must carry, with their present values."""
        norms = (inner for inner in _nodes_inside(proto) if len(inner.output) > 2)
        found = (x for norm in norms for x in self.variables(b, norm, [*map(scope.get, norm.input)]).values())
        return {x: self.get(x, x) for x in found}

    def through(self, given: Mapping[Tensor, Tensor], convert: Callable[[], list[Tensor]]) -> list[Tensor]:
        """Converts a body that starts from these values. Gives their new ones, and then the body's results."""
        before, carried = {x: self.get(x, x) for x in given}, self._carried
        self._carried = set(given)
        self.update(given)
        try:
            results = convert()
            return [*(self[x] for x in given), *results]
        finally:
            self._carried = carried
            self.update(before)


def _nodes_inside(proto: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    for inner in (inner for attribute in proto.attribute for inner in attribute.g.node):
        yield inner
        yield from _nodes_inside(inner)
