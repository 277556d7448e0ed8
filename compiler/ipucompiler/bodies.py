"""Builds loops and branches from Python functions. Converters and gradients both use it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from ipucompiler import folding
from ipucompiler.builder import Builder
from ipucompiler.graph import Graph, Kind, Shape, Tensor

Trip = Callable[[list[Tensor], list[Tensor]], tuple[Sequence[Tensor], Sequence[Tensor]]]
"""Takes the state and one slice of each sequence. Gives the next state, and the results to be stacked."""


def _parameter(like: Tensor, shape: Shape | None = None) -> Tensor:
    """An input of a body. It is a variable there, so no pass folds it and no op overwrites it."""
    kind = Kind.SEED if like.kind is Kind.SEED else Kind.VARIABLE
    return Tensor(like.name, like.shape if shape is None else shape, like.dtype, kind)


def parameters(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [_parameter(x) for x in tensors]


@dataclass
class Draft:
    """A body under construction, whose ops still read the tensors around it directly."""

    builder: Builder
    parameters: list[Tensor] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.graph = Graph(self.builder.origin.name, notes=self.builder.graph.notes)
        self.results: list[Tensor] = []

    def __enter__(self) -> "Draft":
        """Until the block ends, the builder adds its ops to this body."""
        self._outside = self.builder.graph, self.builder.origin
        self.builder.graph = self.graph
        return self

    def __exit__(self, *failure: object) -> None:
        self.builder.graph, self.builder.origin = self._outside

    def reads(self) -> dict[Tensor, None]:
        """What the results and effects need, of the parameters and of the tensors outside."""
        # Some passes use this module, so it cannot import them at the top.
        from ipucompiler.passes.dead_code import remove_dead_code

        self.graph.outputs = _numbered(self.results)
        remove_dead_code(self.graph)
        made = {tensor for op in self.graph.ops for tensor in op.outputs}
        read = (*(tensor for op in self.graph.ops for tensor in op.inputs), *self.results)
        return dict.fromkeys(tensor for tensor in read if tensor not in made)


def close(drafts: Sequence[Draft]) -> list[Tensor]:
    """Give the bodies a further parameter for each outside tensor that any of them reads. Returns those tensors."""
    outside = dict.fromkeys(x for draft in drafts for x in draft.reads() if x not in draft.parameters)
    captured = [x for x in outside if not folding.is_constant(x)]
    # Constants are used directly, so that the body folds them and lays them out as it likes.
    constants = {
        x: Tensor(x.name, x.shape, x.dtype, Kind.CONSTANT, partial(folding.evaluate, x))
        for x in outside.keys() - captured
        if x.kind is not Kind.CONSTANT
    }
    for draft in drafts:
        inside = {x: _parameter(x) for x in captured}
        renamed = inside | constants
        for op in draft.graph.ops:
            op.inputs = [renamed.get(x, x) for x in op.inputs]
        draft.graph.inputs = _numbered([*draft.parameters, *inside.values()])
        draft.graph.outputs = _numbered([renamed.get(x, x) for x in draft.results])
    return captured


def _numbered(tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    return {str(at): tensor for at, tensor in enumerate(tensors)}


def scan(
    b: Builder, trips: int | None, state: Sequence[Tensor], sequences: Sequence[Tensor], trip: Trip, **attrs: object
) -> tuple[list[Tensor], list[Tensor]]:
    """A loop along the first axis of the sequences. Gives the last state and the stacked results."""
    carried, slices = parameters(state), [_parameter(x, x.shape[1:]) for x in sequences]
    with Draft(b, carried + slices) as draft:
        next_state, results = trip(carried, slices)
        draft.results = [*next_state, *results]
    if trips == 0:
        return list(state), [b.full((0, *x.shape), 0, x.dtype) for x in results]
    settings = {"reverse": False, "conditional": False, "salt": len(b.graph.ops), **attrs}
    operands = [*state, *sequences, *close([draft])]
    op = b.append("Loop", operands, [draft.graph], trips=trips, state=len(state), slices=len(sequences), **settings)
    return op.outputs[: len(state)], op.outputs[len(state) :]


def branch(
    b: Builder, condition: Tensor, sides: Sequence[Callable[[], Sequence[Tensor]]], **attrs: object
) -> list[Tensor]:
    """The results of the first side if the condition holds, and else those of the second."""
    drafts = []
    for side in sides:
        with Draft(b) as draft:
            draft.results = list(side())
        drafts.append(draft)
    operands = [b.reshape(condition, ()), *close(drafts)]
    op = b.append("If", operands, [draft.graph for draft in drafts], **{"salt": len(b.graph.ops), **attrs})
    return op.outputs
