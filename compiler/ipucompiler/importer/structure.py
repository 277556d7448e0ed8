"""Walks and orders the nodes of ONNX graphs, their subgraphs and their functions."""

import heapq
from collections.abc import Iterable, Iterator, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import chain

import onnx

from ipucompiler.errors import Error


def node_name(node: onnx.NodeProto) -> str:
    return node.name or next(filter(None, node.output), node.op_type)


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.type == attribute.GRAPH]


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def all_names(model: onnx.ModelProto) -> Iterator[str]:
    """Every string that the importer reads, other than the values of attributes."""
    nodes = list(all_nodes(chain(model.graph.node, *(function.node for function in model.functions))))
    for node in nodes:
        yield from (node.name, node.op_type, node.domain, *node.input, *node.output)
        for attribute in node.attribute:
            yield from (attribute.name, attribute.t.name)
    for graph in (model.graph, *(graph for node in nodes for graph in subgraphs(node))):
        stored = [*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)]
        yield from (graph.name, *(value.name for value in (*graph.input, *graph.output)), *(x.name for x in stored))
        yield from (dim.dim_param for value in graph.input for dim in value.type.tensor_type.shape.dim)
        yield from (text for x in stored for entry in x.external_data for text in (entry.key, entry.value))


def node_reads(node: onnx.NodeProto) -> list[str]:
    return [*filter(None, node.input), *(name for graph in subgraphs(node) for name in subgraph_reads(graph))]


def subgraph_reads(graph: onnx.GraphProto) -> list[str]:
    """The names that a subgraph takes from the graphs around it."""
    own = {name for node in graph.node for name in node.output}
    own |= {value.name for value in graph.input} | {stored.name for stored in graph.initializer}
    names = [*(name for node in graph.node for name in node_reads(node)), *(value.name for value in graph.output)]
    return [name for name in dict.fromkeys(names) if name not in own]


def in_order(nodes: Sequence[onnx.NodeProto]) -> Sequence[onnx.NodeProto]:
    """ONNX asks for sorted nodes, but graph editors often append theirs. The stored order is kept where it can be."""
    producer: dict[str, int] = {}
    for at, node in enumerate(nodes):
        for name in filter(None, node.output):
            if producer.setdefault(name, at) != at:
                raise Error(f"two nodes give the tensor {name!r}, where ONNX allows one. Rename one of them.")
    needs = {at: [producer[x] for x in node_reads(node) if x in producer] for at, node in enumerate(nodes)}
    if all(earlier < at for at in needs for earlier in needs[at]):
        return nodes
    sorter, ordered = TopologicalSorter(needs), []
    try:
        sorter.prepare()
    except CycleError as cycle:
        raise Error(f"node {node_name(nodes[cycle.args[1][0]])!r} depends on its own result.") from None
    ready: list[int] = []
    while sorter.is_active():
        for at in sorter.get_ready():
            heapq.heappush(ready, at)
        ordered.append(nodes[at := heapq.heappop(ready)])
        sorter.done(at)
    return ordered


def bound_body(function: onnx.FunctionProto, given: Mapping[str, onnx.AttributeProto]) -> Sequence[onnx.NodeProto]:
    """A copy of a function's nodes, in which references to its attributes have their values."""
    values = {default.name: default for default in function.attribute_proto} | dict(given)
    body = onnx.GraphProto(node=function.node).node
    for node in list(all_nodes(body)):
        for attribute in [attribute for attribute in node.attribute if attribute.ref_attr_name]:
            if attribute.ref_attr_name in values:
                name = attribute.name
                attribute.CopyFrom(values[attribute.ref_attr_name])
                attribute.name = name
            else:
                node.attribute.remove(attribute)
    return body
