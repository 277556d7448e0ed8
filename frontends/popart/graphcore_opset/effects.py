"""The ops of `builder.aiGraphcore` that have subgraphs or side effects."""

from typing import Any

from popart.debug_context import Name
from popart.exceptions import popart_exception
from popart.graphcore_opset.base import Family, Ids, Ints, ints
from popart.onnx_opset import subgraph_of

_MANY = 1 << 31


class Effects(Family):
    def call(
        self, args: Ids, num_outputs: int, callee: Any, debugName: Name = "", debugContext: Name = ""
    ) -> list[str]:
        graph = subgraph_of(callee, len(args))
        for role, given, taken in (
            ("inputs", len(args), len(graph.input)),
            ("outputs", num_outputs, len(graph.output)),
        ):
            if given != taken:
                raise popart_exception(
                    f"For CallOp '{debugName or debugContext}', number of {role} ({given}) "
                    f"does not match that of the callee ({taken})"
                )
        return self._add("Call", args, (0, _MANY), debugName or debugContext, num_outputs, callee=graph)

    def packedDataBlock(
        self,
        args: Ids,
        maxSequenceLengths: Ints,
        resultSize: int,
        callbackBatchSize: int,
        callback: Any,
        debugName: Name = "",
    ) -> str:
        sizes = {"resultSize": resultSize, "callbackBatchSize": callbackBatchSize}
        graph = subgraph_of(callback, len(maxSequenceLengths))
        inputs, lengths = 3 * len(maxSequenceLengths) + 2, ints(maxSequenceLengths)
        return self._one(
            "PackedDataBlock", args, inputs, debugName, maxSequenceLengths=lengths, callback=graph, **sizes
        )

    def abort(self, args: Ids = (), debugContext: Name = "") -> None:
        self._add("Abort", args, (0, 1), debugContext, 0)

    def printtensor(
        self,
        args: Ids,
        print_gradient: int = 1,
        debugContext: Name = "",
        title: str = "",
        summariseThreshold: int = 1000,
        edgeItems: int = 3,
        maxLineWidth: int = 75,
        digits: int = 8,
        floatFormat: int = 0,
        separator: str = " ",
        openBracket: str = "[",
        closeBracket: str = "]",
    ) -> str:
        layout = {"summariseThreshold": summariseThreshold, "edgeItems": edgeItems, "maxLineWidth": maxLineWidth}
        numbers = {"digits": digits, "floatFormat": int(floatFormat), "print_gradient": int(print_gradient)}
        marks = {"title": title, "separator": separator, "openBracket": openBracket, "closeBracket": closeBracket}
        return self._one("PrintTensor", args, 1, debugContext, **layout, **numbers, **marks)
