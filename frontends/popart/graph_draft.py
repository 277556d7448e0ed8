"""The ONNX graph behind a Builder: its nodes, its tensor ids and what is known of their shapes."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

from popart.debug_context import Name, record_context
from popart.exceptions import popart_exception
from popart.model_files import opset_of
from popart.shapes import UNKNOWN, Scope, Type

DEFAULT_OPSET = 10


class GraphDraft:
    def __init__(self, model: onnx.ModelProto, parent: "GraphDraft | None" = None) -> None:
        self.model = model
        self.graph = model.graph
        self.parent = parent
        self.scope: Scope = Scope(parent.scope if parent else None)
        self.name_scopes: list[str] = []
        self.scoped_attributes: dict[str, Any] = {}
        self.borrowed_inputs: set[str] = set()
        self.opset = opset_of(model)
        self.scope.add_graph(self.graph, self.effective_opset)
        self._producers = {name: node for node in self.graph.node for name in node.output}
        self._ids_of_children: set[str] = set()
        self._clashes: Counter[str] = Counter()

    @property
    def effective_opset(self) -> int:
        return next((draft.opset for draft in self.lineage() if draft.opset), DEFAULT_OPSET)

    def lineage(self) -> Iterator["GraphDraft"]:
        yield self
        if self.parent:
            yield from self.parent.lineage()

    def scoped(self, name: Name) -> str:
        return "/".join([*self.name_scopes, str(name)])

    def new_id(self, name: Name, kind: Type = UNKNOWN) -> str:
        """The name inside the open name scopes; if this graph, a parent or a child has it already, with /1, /2, ..."""
        base = self.scoped(name)
        while True:
            tensor_id = f"{base}/{self._clashes[base]}" if self._clashes[base] else base
            self._clashes[base] += 1
            if tensor_id not in self.scope.types and tensor_id not in self._ids_of_children:
                break
        self.scope.types[tensor_id] = kind
        for draft in self.lineage():
            draft._ids_of_children.add(tensor_id)
        return tensor_id

    def add_input(self, name: Name, kind: Type) -> str:
        tensor_id = self.new_id(name, kind)
        self.graph.input.append(kind.value_info(tensor_id))
        record_context("popartbuilder", str(name), category="variable", outputs=[tensor_id])
        return tensor_id

    def add_node(
        self,
        op_type: str,
        inputs: Sequence[str],
        attributes: Mapping[str, Any],
        output_count: int = 1,
        name: Name = "",
        domain: str = "",
    ) -> list[str]:
        """None and empty lists leave an attribute unset."""
        node = onnx.NodeProto(op_type=op_type, domain=domain, input=inputs)
        inherited = {key: value for d in reversed([*self.lineage()]) for key, value in d.scoped_attributes.items()}
        for key, value in (inherited | {key: x for key, x in attributes.items() if x is not None}).items():
            if not (isinstance(value, list | tuple) and not value):
                node.attribute.append(value if isinstance(value, AttributeProto) else make_attribute(key, value))
        if str(name) or self.name_scopes:
            node.name = self.scoped(name)
        node.output.extend(self.new_id(f"{op_type}:{index}") for index in range(output_count))
        self.graph.node.append(node)
        self.scope.add_node(node, self.effective_opset)
        for output in node.output:
            self._producers[output] = self.graph.node[-1]
            if self.scope.types[output].element:
                self.graph.value_info.append(self.scope.types[output].value_info(output))
        outputs = list(node.output)
        record_context("popartbuilder", str(name), category="api", api=op_type.lower(), inputs=inputs, outputs=outputs)
        return outputs

    def add_constant(self, value: Any, name: Name = "") -> str:
        return self.add_node("Constant", [], {"value": np.asarray(value)}, name=name)[0]

    def producer(self, outputs: str | Iterable[str]) -> onnx.NodeProto:
        names = sorted({outputs} if isinstance(outputs, str) else set(outputs))
        node = self._producers.get(names[0]) if names else None
        if node is None or not set(names) <= set(node.output):
            raise popart_exception(f"Could not find a node with outputs {', '.join(names)}.")
        return node

    def as_subgraph(self, argument_count: int) -> onnx.GraphProto:
        """Inputs borrowed from the parent are arguments as far as the node passes any; the rest are captured."""
        graph = onnx.GraphProto()
        graph.CopyFrom(self.graph)
        graph.name = graph.name or "subgraph"
        for index in reversed(range(len(graph.input))):
            if len(graph.input) > argument_count and graph.input[index].name in self.borrowed_inputs:
                del graph.input[index]
        if self.parent and not self.parent.opset:
            self.parent.opset = self.opset
        return graph


def make_attribute(name: str, value: Any) -> AttributeProto:
    if isinstance(value, np.ndarray):
        value = numpy_helper.from_array(value)
    try:
        return helper.make_attribute(name, value)
    except (TypeError, ValueError) as error:
        raise popart_exception(f"Attribute '{name}' cannot hold {value!r}.") from error


def check_inputs(op_id: str, args: Any, fewest: int, most: int) -> None:
    if isinstance(args, str) or not isinstance(args, Sequence) or not all(isinstance(name, str) for name in args):
        method = op_id.rpartition(".")[2].partition(":")[0].lower()
        raise TypeError(f"{method}(): incompatible function arguments. args is a list of tensor ids, not {args!r}.")
    if not fewest <= len(args) <= most:
        raise popart_exception(f"{op_id} has invalid number of inputs {len(args)}. Must be between {fewest} and {most}")
