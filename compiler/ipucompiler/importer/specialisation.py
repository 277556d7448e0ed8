"""Values that set a shape, but are known only at run time.

The chip fixes shapes at compile time. So the importer takes such a value from a sample of the inputs, and leaves a
Guard op that stops any run in which the value is different; the executable then compiles the model again.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from ipucompiler import folding
from ipucompiler.builder import Builder
from ipucompiler.errors import Error
from ipucompiler.formats import held_as
from ipucompiler.graph import SEED, Graph, Kind, Tensor


class NeedsValues(Error):
    """The model cannot be compiled until it is given inputs."""


@dataclass(frozen=True)
class Sample:
    """What one run gives the importer."""

    read: Callable[[Tensor], np.ndarray]
    """The value of a stream or a variable."""
    observed: Mapping[int, np.ndarray] = field(default_factory=dict)
    """What guards saw on the device, by their numbers. Rounding or a random draw can set it apart from the host's."""


@dataclass
class Specialiser:
    graph: Graph
    sample: Sample | None
    bounded: list[str] = field(default_factory=list)
    """The nodes whose results, for want of a sample, were given their largest possible size."""
    _guarded: dict[tuple[Graph, Tensor], np.ndarray] = field(default_factory=dict)
    _known: dict[Tensor, np.ndarray] = field(default_factory=dict)

    def value(self, b: Builder, tensor: Tensor, bound: int | None = None) -> np.ndarray:
        if folding.is_constant(tensor):
            return folding.evaluate(tensor)
        # A guard in a branch that is not taken protects nothing outside it.
        key = (b.graph, tensor)
        if key not in self._guarded:
            number = len(self._guarded)
            self._guarded[key] = self._assume(b, tensor, number, bound)
            b.op("Guard", tensor, number=number, expected=self._guarded[key])
        return self._guarded[key]

    def _assume(self, b: Builder, tensor: Tensor, number: int, bound: int | None) -> np.ndarray:
        sources = [source for source in folding.sources(tensor) if source.kind is not Kind.CONSTANT]
        if not {SEED, *self.graph.inputs.values(), *self.graph.variables.values()}.issuperset(sources):
            raise Error(
                f"{b.origin} has a shape that depends on the value of {tensor.name!r} inside a loop or a branch, but"
                " the chip fixes shapes at compile time. Move the node out, or make that value a constant."
            )
        if self.sample:
            self.graph.note("Some shapes depend on values. They are those of the last run's inputs.")
            if number in self.sample.observed:
                self._known[tensor] = self.sample.observed[number]
            return np.array(folding.evaluate(tensor, self._read, self._known))
        if bound is None:
            names = ", ".join("a random draw" if source is SEED else repr(source.name) for source in sources)
            raise NeedsValues(
                f"{b.origin} has a shape that depends on the values of {names}, and no upper bound. Run the model"
                " once before you profile it (--inputs FILE), or make those values constants."
            )
        self.bounded.append(str(b.origin))
        self.graph.note(
            f"The size of the result of {b.origin} depends on values: it is charged at its bound, {bound:,}."
        )
        return np.full(tensor.shape, bound, tensor.dtype)

    def _read(self, source: Tensor) -> np.ndarray:
        assert self.sample
        # Any seed will do: if the draw matters, the guard reports the real outcome.
        value = np.zeros(SEED.shape) if source is SEED else self.sample.read(source)
        return np.asarray(value).astype(held_as(source.dtype), copy=False)
