"""Moves the bodies of loops, branches and custom gradients, which were captured in line, into ONNX subgraphs."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from poptorch._exporter import context_index
from poptorch._tracing import MARKER_DOMAIN, Context, context_of
from poptorch.errors import Error


class Escape(Error):
    """A body has an effect other than its results. A loop can then be unrolled; a branch cannot."""

    def __init__(self) -> None:
        super().__init__(
            "A branch of poptorch.cond, or the backward of an autograd.Function, changes a tensor from outside it or "
            "leaves one behind. Return the new value instead, and copy it afterwards."
        )


def check_writes(graph: torch.fx.Graph, contexts: Sequence[Context]) -> None:
    """Raises if a body writes in place to a tensor from outside it."""
    made_in: dict[StorageWeakRef, int] = {}
    for node in graph.nodes:
        if isinstance(value := node.meta.get("val"), torch.Tensor) and value.layout == torch.strided:
            region = 0 if node.op == "placeholder" else contexts[context_index(node) or 0].region
            owner = made_in.setdefault(StorageWeakRef(value.untyped_storage()), region)
            if region not in (0, owner) and hasattr(node.target, "_schema") and node.target._schema.is_mutable:
                raise Escape


def cut_out(graph: ir.Graph, contexts: Sequence[Context]) -> None:
    """Inner bodies end first, so each body is complete when its end marker is reached."""
    members: dict[int, list[ir.Node]] = defaultdict(list)
    for node in list(graph):
        if node.domain == MARKER_DOMAIN and node.op_type in _BUILDERS:
            built = _BUILDERS[node.op_type](graph, node, members)
            built.metadata_props.update(node.metadata_props)
            built.attributes.update({name: attr for name, attr in node.attributes.items() if name.startswith("__")})
            ir.convenience.replace_nodes_and_values(graph, node, [node], [built], node.outputs, built.outputs)
            node = built
        members[context_of(node, contexts).region].append(node)


def _loop(graph: ir.Graph, marker: ir.Node, members: dict[int, list[ir.Node]]) -> ir.Node:
    count = len(marker.outputs)
    nodes = members[marker.attributes["body"].as_int()]
    carried = _parameters(graph, marker, nodes)
    initial, results = marker.inputs[:count], marker.inputs[count:]
    trip, keep_going = (ir.val("", dtype, []) for dtype in (ir.DataType.INT64, ir.DataType.BOOL))
    body = _subgraph(graph, marker, "body", nodes, [trip, keep_going, *carried], [keep_going, *results])
    trips = ir.tensor(np.array(marker.attributes["count"].as_int(), np.int64))
    bound = ir.val(f"trips_{marker.attributes['body'].as_int()}", const_value=trips)
    graph.register_initializer(bound)
    return ir.node("Loop", [bound, None, *initial], {"body": body}, num_outputs=count)


def _if(graph: ir.Graph, marker: ir.Node, members: dict[int, list[ir.Node]]) -> ir.Node:
    count = len(marker.outputs)
    condition, *results = marker.inputs
    branches = {
        name: _subgraph(graph, marker, name, members[marker.attributes[name].as_int()], [], own)
        for name, own in (("then_branch", results[:count]), ("else_branch", results[count:]))
    }
    return ir.node("If", [condition], branches, num_outputs=count)


def _gradient(graph: ir.Graph, marker: ir.Node, members: dict[int, list[ir.Node]]) -> ir.Node:
    """The marker's inputs are the results, the sources, and a gradient for each source."""
    count, nodes = len(marker.outputs), members[marker.attributes["backward"].as_int()]
    first_gradient = (count + len(marker.inputs)) // 2
    given = _parameters(graph, marker, nodes)
    backward = _subgraph(graph, marker, "backward", nodes, given, marker.inputs[first_gradient:])
    graph.opset_imports.setdefault("ipusim", 1)
    operands = marker.inputs[:first_gradient]
    return ir.node("CustomGradient", operands, {"backward": backward}, domain="ipusim", num_outputs=count)


_BUILDERS = {"EndLoop": _loop, "EndIf": _if, "EndGradient": _gradient}


def _parameters(graph: ir.Graph, marker: ir.Node, nodes: list[ir.Node]) -> list[ir.Value]:
    """New values in place of those that the body began with."""
    parameters = [_value_like(value) for value in marker.outputs]
    for begin in [node for node in nodes if node.op_type == "BeginBody"]:
        for old, new in zip(begin.outputs, parameters, strict=True):
            if old.is_graph_output() or any(user not in nodes and user is not marker for user in old.consumers()):
                raise Escape
            old.replace_all_uses_with(new)
        nodes.remove(begin)
        graph.remove(begin, safe=True)
    return parameters


def _subgraph(
    graph: ir.Graph,
    marker: ir.Node,
    name: str,
    nodes: list[ir.Node],
    inputs: list[ir.Value],
    results: Sequence[ir.Value | None],
) -> ir.Graph:
    inside = {marker, *nodes}
    for value in (value for node in nodes for value in node.outputs):
        if value.is_graph_output() or any(user.graph is graph and user not in inside for user in value.consumers()):
            raise Escape
    graph.remove(nodes)
    # A subgraph must compute each of its outputs itself.
    copies = [ir.node("Identity", [value], outputs=[_value_like(value)]) for value in results if value is not None]
    for copy in copies:
        copy.metadata_props.update(marker.metadata_props)
    return ir.Graph(inputs, [copy.outputs[0] for copy in copies], nodes=[*nodes, *copies], name=name)


def _value_like(value: ir.Value) -> ir.Value:
    return ir.Value(type=value.type, shape=value.shape)
