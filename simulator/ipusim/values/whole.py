"""The fast path: each op's kernel is applied once, to whole tensors."""

from collections.abc import Callable, Sequence

import numpy as np

from ipucompiler.arithmetic import Arithmetic
from ipucompiler.graph import Graph, Kind, Op, Tensor
from ipucompiler.ops.registry import apply

ReadSource = Callable[[Tensor], np.ndarray]
"""Gives the value of a constant, a variable, a stream or the seed."""


def last_reads(graph: Graph) -> dict[Op, list[Tensor]]:
    """The intermediate results that can be dropped after each op."""
    last = {tensor: op for op in graph.ops for tensor in (*op.outputs, *op.inputs) if tensor.kind is Kind.INTERMEDIATE}
    kept = {*graph.outputs.values(), *(op.output for op in graph.ops if op.type == "Assign")}
    dropped: dict[Op, list[Tensor]] = {op: [] for op in graph.ops}
    for tensor, op in last.items():
        if tensor not in kept:
            dropped[op].append(tensor)
    return dropped


class WholeMachine:
    """One replica, for one micro-batch or update."""

    def __init__(self, read_source: ReadSource, arithmetic: Arithmetic, dropped: dict[Op, list[Tensor]]) -> None:
        self.read_source = read_source
        self.arithmetic = arithmetic
        self.dropped = dropped
        self.values: dict[Tensor, np.ndarray] = {}

    def read(self, tensor: Tensor) -> np.ndarray:
        return self.values[tensor] if tensor in self.values else self.read_source(tensor)

    def execute(self, op: Op, given: list[np.ndarray] | None = None) -> None:
        """`given` holds the results of a collective, which only the runner can work out."""
        results = given or apply(op, [self.read(tensor) for tensor in op.inputs], self.arithmetic, self._run_body)
        self.values.update(zip(op.outputs, results, strict=True))
        for tensor in self.dropped.get(op, ()):
            del self.values[tensor]

    def _run_body(self, body: Graph, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        inner = WholeMachine(self.read_source, self.arithmetic, {})
        inner.values = dict(zip(body.inputs.values(), arrays, strict=True))
        for op in body.ops:
            inner.execute(op)
        return [inner.read(tensor) for tensor in body.outputs.values()]
