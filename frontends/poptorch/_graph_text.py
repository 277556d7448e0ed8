"""The captured graph as text for the TRACE log, in the notation of torch's JIT that PopTorch's log uses."""

from collections.abc import Iterable, Iterator

import onnx_ir as ir

from poptorch._annotations import PROPORTION


def graph_text(graph: ir.Graph) -> str:
    return "\n".join(_lines(graph))


def _lines(graph: ir.Graph) -> Iterator[str]:
    yield f"graph({_declare([*graph.inputs, *graph.initializers.values()])}):"
    for node in graph:
        subgraphs = [attr.as_graph() for attr in node.attributes.values() if attr.type == ir.AttributeType.GRAPH]
        shown = ", ".join(
            f"{name}={attr.value!r}"
            for name, attr in node.attributes.items()
            if attr.type != ir.AttributeType.GRAPH and name != PROPORTION
        )
        call = f"popart::{node.op_type.lower()}{f'[{shown}]' if shown else ''}({_refer(node.inputs)})"
        yield f"  {_declare(node.outputs)} = {call}"
        if PROPORTION in node.attributes:
            setting = f"availableMemoryProportion={node.attributes[PROPORTION].value:g}"
            yield f"   = poptorch::set_available_memory[{setting}]({_refer(node.outputs[:1])})"
        for subgraph in subgraphs:
            yield from (f"    {line}" for line in _lines(subgraph))
    yield f"  return ({_refer(graph.outputs)})"


def _refer(values: Iterable[ir.Value | None]) -> str:
    return ", ".join("None" if value is None else f"%{value.name}" for value in values)


def _declare(values: Iterable[ir.Value]) -> str:
    return ", ".join(f"%{value.name} : {_type(value)}" for value in values)


def _type(value: ir.Value) -> str:
    if value.dtype is None or value.shape is None:
        return "Tensor"
    return f"{value.dtype.name.capitalize()}({', '.join(map(str, value.shape))})"
