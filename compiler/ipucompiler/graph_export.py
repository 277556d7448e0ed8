"""Writes a graph as DOT or JSON."""

import json
from typing import Any

from ipucompiler.errors import printable
from ipucompiler.graph import Graph, Kind, Op, Tensor

_TENSOR_COLOURS = {Kind.STREAM: "red", Kind.CONSTANT: "gold", Kind.VARIABLE: "blue"}


def to_dot(graph: Graph, ops: range | None = None, names: bool = True) -> str:
    """`ops` picks positions in the schedule; `names` adds the names of the model's nodes."""
    import graphviz

    dot = graphviz.Digraph()
    drawn: dict[Tensor, str] = {}

    def label(*lines: str) -> str:
        return graphviz.nohtml("\\n".join(graphviz.escape(printable(line)) for line in lines))

    def node_of(tensor: Tensor) -> str:
        if tensor not in drawn:
            drawn[tensor] = f"t{len(drawn)}"
            lines = [tensor.name] if names or tensor.kind is not Kind.INTERMEDIATE else []
            colour = _TENSOR_COLOURS.get(tensor.kind, "black")
            dot.node(drawn[tensor], label(*lines, f"{tensor.dtype} {list(tensor.shape)}"), shape="egg", color=colour)
        return drawn[tensor]

    for position, op in enumerate(graph.ops):
        if ops is None or position in ops:
            whole = [f"part of {op.origin.type}"] if op.origin.type not in ("", op.type) else []
            text = label(f"{position}. {op.type}", *whole, *([op.name] if names else []))
            dot.node(f"op{position}", text, shape="box", color="black" if op.in_place is None else "olive")
            dot.edges([(node_of(tensor), f"op{position}") for tensor in op.inputs])
            dot.edges([(f"op{position}", node_of(tensor)) for tensor in op.outputs])
    return dot.source


def to_json(graph: Graph) -> str:
    return json.dumps(_graph(graph), indent=1, default=str)


def _graph(graph: Graph) -> dict[str, Any]:
    return {
        "name": graph.name,
        "inputs": {name: _tensor(tensor) for name, tensor in graph.inputs.items()},
        "outputs": {name: _tensor(tensor) for name, tensor in graph.outputs.items()},
        "ops": [_op(op) for op in graph.ops],
    }


def _op(op: Op) -> dict[str, Any]:
    return {
        **{field: getattr(op, field) for field in ("name", "type", "ipu", "stage", "phase", "in_place")},
        "attributes": op.attrs,
        "inputs": [_tensor(tensor) for tensor in op.inputs],
        "outputs": [_tensor(tensor) for tensor in op.outputs],
        "bodies": [_graph(body) for body in op.bodies],
    }


def _tensor(tensor: Tensor) -> dict[str, Any]:
    return {"name": tensor.name, "shape": tensor.shape, "type": tensor.dtype.name, "kind": tensor.kind}
