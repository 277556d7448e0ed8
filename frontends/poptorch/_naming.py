"""Names ops and tensors as PopART would: `encoder/0/MatMul` gives `encoder/0/MatMul:0`."""

from collections import Counter
from collections.abc import Sequence

import onnx_ir as ir

from poptorch._tracing import Context, context_of


def give_names(graph: ir.Graph, input_names: Sequence[str], contexts: Sequence[Context]) -> None:
    taken: set[str] = set()
    repeats: Counter[str] = Counter()

    def unique(stem: str) -> str:
        name = stem
        while name in taken:
            repeats[stem] += 1
            name = f"{stem}/{repeats[stem]}"
        taken.add(name)
        return name

    for value, name in zip(graph.inputs, input_names, strict=True):
        value.name = unique(name)
    for part in (graph, *graph.subgraphs()):
        constants = list(part.initializers.values())
        part.initializers.clear()
        for value in constants:
            value.name = unique("Constant:0")
            part.register_initializer(value)
        if part is not graph:
            for value in part.inputs:
                value.name = unique("carried")
    for node in graph.all_nodes():
        stem = "/".join((*context_of(node, contexts).scopes, node.op_type))
        node.name = unique(stem)
        for index, value in enumerate(node.outputs):
            value.name = unique(f"{stem}:{index}")
