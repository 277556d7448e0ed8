"""Gradients through loops and branches. Each recomputes its body, so a loop keeps only the state of each trip."""

from collections.abc import Sequence
from functools import partial

from ipucompiler import bodies
from ipucompiler.builder import Builder
from ipucompiler.errors import Error
from ipucompiler.formats import is_float, widened
from ipucompiler.graph import Graph, Op, Tensor

Gradients = list[Tensor | None]


def splice(b: Builder, graph: Graph, arguments: Sequence[Tensor | None]) -> list[Tensor]:
    """Move a graph's ops to the builder's graph. An argument that nothing reads may be None."""
    given = {inner: outer for inner, outer in zip(graph.inputs.values(), arguments, strict=True) if outer}
    for op in graph.ops:
        op.inputs = [given.get(x, x) for x in op.inputs]
    b.graph.ops += graph.ops
    return [given.get(x, x) for x in graph.outputs.values()]


def _stash(b: Builder, loop: Op, index: int) -> Tensor:
    """Make the loop also stack one part of its state, as each trip finds it."""
    [body] = loop.bodies
    state = list(body.inputs.values())[index]
    body.outputs[str(len(body.outputs))] = state
    shape = (loop.attrs["trips"], *state.shape)
    loop.outputs.append(b.tensor(f"{loop.name}/stash:{index}", shape, state.dtype, producer=loop))
    return loop.outputs[-1]


def loop_gradients(b: Builder, op: Op, incoming: Gradients, wanted: list[bool]) -> Gradients:
    """A second loop goes through the trips backwards. It carries the state's gradient, and sums those of the rest."""
    # Autodiff imports the passes, and they the ops.
    from ipucompiler.training.autodiff import gradient_graph, zeros_like

    if op.attrs["conditional"]:
        raise Error(f"{op.origin} cannot be trained, since its trips depend on values. Give it a constant trip count.")
    states, sliced = op.attrs["state"], op.attrs["state"] + op.attrs["slices"]
    carried = [at for at in range(states) if is_float(op.inputs[at].dtype)]
    stacks = [at for at in range(states, len(incoming)) if incoming[at]]
    sequences, captured = (
        [at for at in part if wanted[at]] for part in (range(states, sliced), range(sliced, len(wanted)))
    )
    backward = gradient_graph(op.bodies[0], carried + stacks, carried + sequences + captured)

    read = {*(x for inner in backward.ops for x in inner.inputs), *backward.outputs.values()}
    replayed = [at for at, x in zip(range(sliced), backward.inputs.values(), strict=False) if x in read]
    history = [_stash(b, op, at) if at < states else op.inputs[at] for at in replayed]
    start = [incoming[at] or zeros_like(b, op.inputs[at]) for at in carried]
    start += [b.full(op.inputs[at].shape, 0, widened(op.inputs[at].dtype)) for at in captured]

    def trip(state: list[Tensor], slices: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        found = dict(zip(replayed, slices, strict=False))
        arguments = [*map(found.get, range(sliced)), *op.inputs[sliced:], *state[: len(carried)], *slices[len(found) :]]
        results = splice(b, backward, arguments)
        first, second = len(carried), len(carried) + len(sequences)
        sums = [b.add(total, b.cast(x, total.dtype)) for total, x in zip(state[first:], results[second:], strict=True)]
        return results[:first] + sums, results[first:second]

    history += [gradient for at in stacks if (gradient := incoming[at])]
    settings = {"reverse": not op.attrs["reverse"], "salt": op.attrs["salt"]}
    last, stacked = bodies.scan(b, op.attrs["trips"], start, history, trip, **settings)
    found = dict(zip(carried + captured + sequences, last + stacked, strict=True))
    return [b.cast(found[at], x.dtype) if wanted[at] and at in found else None for at, x in enumerate(op.inputs)]


def if_gradients(b: Builder, op: Op, incoming: Gradients, wanted: list[bool]) -> Gradients:
    """The gradient takes the same side."""
    from ipucompiler.training.autodiff import gradient_graph

    condition, *captured = op.inputs
    results = {at: gradient for at, gradient in enumerate(incoming) if gradient}
    sources = [at for at in range(len(captured)) if wanted[at + 1]]
    backward = [gradient_graph(body, list(results), sources) for body in op.bodies]
    sides = [partial(splice, b, graph, [*captured, *results.values()]) for graph in backward]
    found = dict(zip(sources, bodies.branch(b, condition, sides, salt=op.attrs["salt"]), strict=True))
    return [None, *map(found.get, range(len(captured)))]
