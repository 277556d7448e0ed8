"""Turns what the trace recorded into the ONNX node attributes that the compiler reads."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from poptorch._tracing import MARKER_DOMAIN, Context, Trace, context_of
from poptorch.errors import Error

PROPORTION = "__available_memory"
_CONVOLUTIONS = {"Conv", "ConvTranspose"}
_PLANNED = {"MatMul", "Gemm", "Einsum", "LSTM", "GRU", "RNN"} | {
    f"{verb}{form}" for verb in ("Gather", "Scatter") for form in ("", "Elements", "ND")
}
VIEWS = {"Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Cast"}
_WITH_OPTIONAL_OUTPUTS = {"MaxPool", "LayerNormalization", "Dropout"}
_SEARCH_DEPTH = 2


def annotate(graph: ir.Graph, trace: Trace) -> None:
    for copy in [node for node in graph if node.op_type == "Identity"]:  # From clones, aliases and idle dropouts.
        _bypass(graph, copy)
    _remove_unused(graph)
    _apply_multi_convs(graph, trace.contexts)
    for marker in [node for node in graph if (node.domain, node.op_type) == (MARKER_DOMAIN, "AvailableMemory")]:
        _apply_proportion(graph, marker)
    for node in graph:
        context = context_of(node, trace.contexts)
        for name, _ in context.attributes:
            node.attributes.add(ir.AttrStrings(name, [entry for key, entry in context.attributes if key == name]))
        if node.op_type == "MatMul" and context.matmul_attributes:
            node.attributes.update({a.name: a for a in ir.convenience.convert_attributes(context.matmul_attributes)})


def separate_outputs(graph: ir.Graph) -> None:
    """Each output becomes a computed tensor of its own, even if the model returns an input, or one tensor twice."""
    seen = set()
    for index, value in enumerate(list(graph.outputs)):
        if (producer := value.producer()) is None or value in seen:
            graph.append(copy := ir.node("Identity", [value], outputs=[ir.Value(type=value.type, shape=value.shape)]))
            copy.metadata_props.update(producer.metadata_props if producer else {})
            graph.outputs[index] = copy.outputs[0]
        seen.add(value)


def _is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def _remove_unused(graph: ir.Graph) -> None:
    for node in reversed(graph):
        is_needed = node.op_type in ("PrintTensor", "EndLoop", "EndIf")
        if not is_needed and not any(map(_is_used, node.outputs)):
            graph.remove(node, safe=True)
        elif node.op_type in _WITH_OPTIONAL_OUTPUTS and not any(map(_is_used, node.outputs[1:])):
            node.resize_outputs(1)
    for name in [name for name, value in graph.initializers.items() if not _is_used(value)]:
        del graph.initializers[name]


def _apply_multi_convs(graph: ir.Graph, contexts: Sequence[Context]) -> None:
    members = defaultdict(list)
    for node in graph:
        if node.op_type in _CONVOLUTIONS:
            members[context_of(node, contexts).multi_conv].append(node)
    for scope in {context.multi_conv for context in contexts} - {None}:
        if not (nodes := members[scope]):
            raise Error("Unexpected end_multi_conv, is the poptorch.MultiConv scope empty?")
        for name, setting in ((PROPORTION, scope.proportions), ("__partials_type", scope.partials)):
            values = setting if isinstance(setting, list) else [setting] * len(nodes)
            if len(values) != len(nodes):
                raise Error(f"A MultiConv has {len(nodes)} convolutions, but a list of {len(values)} settings.")
            for node, value in zip(nodes, values, strict=True):
                if value is not None:
                    node.attributes.add(ir.convenience.convert_attribute(name, value))


def _apply_proportion(graph: ir.Graph, marker: ir.Node) -> None:
    if producer := _bypass(graph, marker).producer():
        _planned_op(producer).attributes.add(ir.AttrFloat32(PROPORTION, marker.attributes["proportion"].as_float()))


def _bypass(graph: ir.Graph, node: ir.Node) -> ir.Value:
    """Removes a node that passes its input on, and returns that input."""
    source = node.inputs[0]
    assert source is not None
    node.outputs[0].replace_all_uses_with(source, replace_graph_outputs=True)
    graph.remove(node, safe=True)
    return source


def _planned_op(producer: ir.Node) -> ir.Node:
    """The nearest planned op that no earlier call has claimed, which is how a bias add is passed over."""
    nearest = next(_through_views(producer), producer)
    if nearest.op_type in _CONVOLUTIONS:
        return nearest
    level = [nearest]
    for _ in range(_SEARCH_DEPTH + 1):
        for node in level:
            if node.op_type in _PLANNED and PROPORTION not in node.attributes:
                return node
        level = [found for node in level for before in node.predecessors() for found in _through_views(before)]
    return nearest


def _through_views(node: ir.Node | None) -> Iterator[ir.Node]:
    """Yields the op that computed the values which `node` passes on, if there is one."""
    while node is not None and node.op_type in VIEWS and node.inputs[0] is not None:
        node = node.inputs[0].producer()
    if node is not None:
        yield node
