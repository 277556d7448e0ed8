"""The compiler's graph: ops in schedule order, on tensors of fixed shape."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from ipucompiler.training.step import TrainingStep

Shape = tuple[int, ...]


def readable(name: str) -> str:
    """The compiler calls a tensor inside a node "node/Add:12". A reader is told "node (Add result)"."""
    return re.sub(r"/(\w+):[\d.]+$", r" (\1 result)", name)


class Kind(StrEnum):
    CONSTANT = "constant"
    VARIABLE = "variable"
    STREAM = "stream"
    INTERMEDIATE = "intermediate"
    SEED = "seed"


class Phase(StrEnum):
    FORWARD = "forward"
    BACKWARD = "backward"
    UPDATE = "update"
    """The optimiser. `Graph.sections` says when it runs."""


@dataclass(eq=False)
class Tensor:
    name: str
    shape: Shape
    dtype: np.dtype
    kind: Kind = Kind.INTERMEDIATE
    load: Callable[[], np.ndarray] | None = field(default=None, repr=False)
    """Gives a constant's value, or a variable's first one, in `formats.held_as(dtype)`. Profiling never calls it."""
    producer: Op | None = field(default=None, repr=False)
    off_chip: bool = False
    """A weight or variable that lives in streaming memory, and is on the tiles only while it is in use."""
    like: Tensor | None = field(default=None, repr=False)
    """A tensor of the same shape whose layout this one should take, as optimiser state takes its weight's."""
    declared: np.dtype | None = field(default=None, repr=False)
    """The model's own type, where `precision=` may have changed `dtype`."""

    @property
    def host_dtype(self) -> np.dtype:
        """The type of the arrays that users pass and get."""
        return self.dtype if self.declared is None else self.declared

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)


@dataclass(frozen=True, eq=False)
class Origin:
    """The model's node that an op came from, with its annotations. Reports have one row for each."""

    name: str
    type: str
    memory_proportion: float | None = None
    partials: str | None = None
    annotations: Mapping[str, Any] = field(default_factory=dict)
    """The node's other attributes whose names begin with two underscores."""

    def __str__(self) -> str:
        return f"node {self.name!r} ({self.type})"


@dataclass(eq=False)
class Op:
    type: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    attrs: dict[str, Any]
    origin: Origin
    ipu: int = 0
    stage: int = 0
    phase: Phase = Phase.FORWARD
    in_place: int | None = None
    """The input whose memory the result takes over."""
    estimated: bool = False
    """The cost is a generic guess or an upper bound."""
    bodies: list[Graph] = field(default_factory=list, repr=False)
    plan: Any = field(default=None, repr=False)
    """The planner's `Choice`, once the op is lowered."""

    @property
    def name(self) -> str:
        return self.origin.name

    @property
    def output(self) -> Tensor:
        return self.outputs[0]


@dataclass(eq=False)
class Graph:
    name: str
    inputs: dict[str, Tensor] = field(default_factory=dict)
    outputs: dict[str, Tensor] = field(default_factory=dict)
    variables: dict[str, Tensor] = field(default_factory=dict)
    ops: list[Op] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What the report should tell the user about how the model was treated."""
    training: TrainingStep | None = field(default=None, repr=False)
    defers_update: bool = True

    def sections(self) -> tuple[list[Op], list[Op]]:
        """The ops of each micro-batch, and those that run once after every `accumulate` micro-batches.

        The second section sees only variables and constants. It is empty if the update is not deferred: each weight
        then changes within the micro-batch, as soon as its gradient is known.
        """
        if not self.defers_update:
            return list(self.ops), []
        update = [op for op in self.ops if op.phase is Phase.UPDATE]
        return [op for op in self.ops if op.phase is not Phase.UPDATE], update

    def all_ops(self) -> Iterator[Op]:
        for op in self.ops:
            yield op
            for body in op.bodies:
                yield from body.all_ops()

    def consumers(self) -> dict[Tensor, list[Op | None]]:
        """Who reads each tensor. None stands for the host, which reads the outputs."""
        readers: dict[Tensor, list[Op | None]] = defaultdict(list)
        for op in self.ops:
            for tensor in op.inputs:
                readers[tensor].append(op)
        for tensor in self.outputs.values():
            readers[tensor].append(None)
        return readers

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


SEED = Tensor("seed", (4,), np.dtype(np.uint32), Kind.SEED)
"""Differs for each micro-batch and replica. Random ops read it, which keeps their kernels pure."""
