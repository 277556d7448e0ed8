"""Turns a hand-written program into the compiler's graph, in which each write to a variable gives a new tensor."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from ipucompiler import bodies
from ipucompiler import graph as ir
from ipucompiler.builder import Builder
from ipucompiler.costs.vertices import copy_cycles
from ipucompiler.errors import Error
from ipucompiler.formats import tile_bytes
from ipucompiler.ops import hand_written
from ipusim.tiles.programs import ComputeSet, Copy, Program, Repeat, Vertex, flattened
from ipusim.tiles.rules import Exchange, check_compute_set
from ipusim.tiles.tensors import Tensor, Variable


@dataclass
class Translation:
    builder: Builder
    current: dict[Variable, ir.Tensor]
    """The latest value of each variable."""
    num_tiles: int

    def add(self, program: Program) -> None:
        exchange = Exchange()
        for step in flattened(program):
            if not (isinstance(step, Copy) and exchange.admits(step)):
                self._copy(exchange.copies)
                exchange = Exchange()
            if isinstance(step, Copy):
                exchange.add(step)
            elif isinstance(step, ComputeSet):
                self._execute(step)
            else:
                self._repeat(step)
        self._copy(exchange.copies)

    def positions(self, tensors: Iterable[Tensor]) -> dict[Variable, int]:
        """Numbers the variables of these tensors, as the inputs of an op."""
        variables = dict.fromkeys(tensor.variable for tensor in tensors)
        for stranger in variables.keys() - self.current.keys():
            raise Error(f"the tensor {stranger.name!r} belongs to another graph.")
        return {variable: at for at, variable in enumerate(variables)}

    def _keep(self, op: ir.Op, variables: Iterable[Variable]) -> None:
        for variable, result in zip(variables, op.outputs, strict=False):
            self.current[variable], result.name = result, variable.name

    def _execute(self, compute_set: ComputeSet) -> None:
        vertices = compute_set.vertices
        outputs = [x for vertex in vertices for x in vertex.outputs]
        at = self.positions([*outputs, *(x for vertex in vertices for x in vertex.inputs)])
        check_compute_set(compute_set, self.num_tiles)
        self.builder.origin = ir.Origin(str(compute_set.name), "ComputeSet")
        wired, written = [_wired(vertex, at) for vertex in vertices], len(self.positions(outputs))
        op = self.builder.append("Execute", [self.current[x] for x in at], vertices=wired, written=written)
        op.estimated = any(vertex.cycles is None for vertex in vertices)
        self._keep(op, at)

    def _copy(self, copies: list[Copy]) -> None:
        if not copies:
            return
        at, read = self.positions(x.destination for x in copies), self.positions(x.source for x in copies)
        name = " to ".join(", ".join(variable.name for variable in side) for side in (read, at))
        self.builder.origin = ir.Origin(name, "Copy")
        sources = [self.builder.op("Part", self.current[x.source.variable], part=x.source.part(0)) for x in copies]
        for source, copy in zip(sources, copies, strict=True):
            source.name = str(copy.source)
        parts = [x.destination.part(at[x.destination.variable]) for x in copies]
        operands = [*(self.current[x] for x in at), *sources]
        self._keep(self.builder.append("Copy", operands, destinations=parts, written=len(at)), at)

    def _repeat(self, repeat: Repeat) -> None:
        at = self.positions(_touched(repeat))

        def trip(state: list[ir.Tensor], _: list[ir.Tensor]) -> tuple[list[ir.Tensor], list[ir.Tensor]]:
            inner = Translation(self.builder, dict(zip(at, state, strict=True)), self.num_tiles)
            inner.add(repeat.body)
            return list(inner.current.values()), []

        self.builder.origin = ir.Origin(f"repeat {repeat.count} times", "Repeat")
        bodies.scan(self.builder, int(repeat.count), [self.current[x] for x in at], [], trip)
        loop = self.builder.graph.ops[-1]
        loop.type = "Repeat"
        self._keep(loop, at)


def _wired(vertex: Vertex, at: Mapping[Variable, int]) -> hand_written.Vertex:
    reads, writes = ([x.part(at[x.variable]) for x in side] for side in (vertex.inputs, vertex.outputs))
    streamed_bytes = sum(x.size * tile_bytes(x.dtype) for x in (*vertex.inputs, *vertex.outputs))
    cycles = vertex.cycles or float(copy_cycles(np.array(streamed_bytes), 1))
    return hand_written.Vertex(vertex.name, vertex.tile, vertex.function, reads, writes, cycles)


def _touched(program: Program) -> Iterable[Tensor]:
    for step in flattened(program):
        if isinstance(step, ComputeSet):
            yield from (x for vertex in step.vertices for x in (*vertex.inputs, *vertex.outputs))
        elif isinstance(step, Copy):
            yield from (step.source, step.destination)
        else:
            yield from _touched(step.body)
