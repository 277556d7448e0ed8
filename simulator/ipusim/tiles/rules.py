"""The chip's rules for a hand-written program. Each error says which rule was broken, and how to keep it."""

from collections.abc import Iterable

import numpy as np

from ipucompiler.errors import Error
from ipusim.tiles.programs import ComputeSet, Copy, Vertex
from ipusim.tiles.tensors import Tensor, Variable

_NOBODY = -1


class Writers(dict[Variable, np.ndarray]):
    """Who writes each element in one step."""

    def __missing__(self, variable: Variable) -> np.ndarray:
        self[variable] = np.full(variable.shape, _NOBODY, np.int32)
        return self[variable]

    def of(self, tensor: Tensor) -> np.ndarray:
        return tensor.of(self[tensor.variable])

    def any(self, tensor: Tensor) -> bool:
        return tensor.variable in self and bool((self.of(tensor) != _NOBODY).any())


def check_compute_set(compute_set: ComputeSet, num_tiles: int) -> None:
    writers, vertices = Writers(), compute_set.vertices
    for number, vertex in enumerate(vertices):
        if vertex.tile >= num_tiles:
            raise Error(f"{vertex.name} is on tile {vertex.tile}, but the device has tiles 0 to {num_tiles - 1}.")
        _check_local(vertex, vertex.inputs, "reads", "Copy the data to a tensor on tile {} first")
        _check_local(vertex, vertex.outputs, "writes", "Write to a tensor on tile {} and then Copy it")
        for output in vertex.outputs:
            if (taken := writers.of(output) != _NOBODY).any():
                raise Error(
                    f"{vertices[writers.of(output)[taken][0]].name} and vertex {number} both write"
                    f" {output.element(taken)}. The vertices of a compute set run at once, in no fixed order, so an"
                    " element may have only one writer. Give each its own output, and combine them in a later set."
                )
            writers.of(output)[...] = number
    for number, vertex in enumerate(vertices):
        for tensor in (x for x in vertex.inputs if x.variable in writers):
            if (raced := (writers.of(tensor) != _NOBODY) & (writers.of(tensor) != number)).any():
                raise Error(
                    f"{vertex.name} reads {tensor.element(raced)} while vertex {writers.of(tensor)[raced][0]} writes"
                    " it. The vertices of a compute set run at once, in no fixed order, so it could see the old value"
                    " or the new one. Put the two in different compute sets."
                )


def _check_local(vertex: Vertex, tensors: Iterable[Tensor], verb: str, remedy: str) -> None:
    for tensor in tensors:
        if (elsewhere := tensor.tiles != vertex.tile).any():
            element = tensor.element(elsewhere)
            raise Error(
                f"{vertex.name} runs on tile {vertex.tile}, but {verb} {element}, which is on tile {element.tiles}."
                f" A tile can address only its own memory. {remedy.format(vertex.tile)}, or move the vertex."
            )


class Exchange:
    """Neighbouring copies share one exchange, and so one sync, as long as their order cannot matter."""

    def __init__(self) -> None:
        self.copies: list[Copy] = []
        self._written, self._read = Writers(), Writers()

    def admits(self, copy: Copy) -> bool:
        return not (
            self._written.any(copy.source) or self._written.any(copy.destination) or self._read.any(copy.destination)
        )

    def add(self, copy: Copy) -> None:
        self._written.of(copy.destination)[...] = self._read.of(copy.source)[...] = len(self.copies)
        if self._written.any(copy.source):
            raise Error(
                f"{copy} overwrites its own source. All of a copy moves at once, so an element could be replaced"
                " before it is sent. Copy to another tensor first."
            )
        self.copies.append(copy)
