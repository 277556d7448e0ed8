"""Loops and branches. Their bodies are graphs, whose parameters stand for the op's inputs.

Loop(state..., sequences..., captured...) gives (last state..., stacked results...). Each trip takes the state and one
slice of each sequence; with `reverse`, the last slice comes first and the results are stacked to match. A
`conditional` loop goes on while the first of its state is true, for at most `trips` trips if that is not None.

If(condition, captured...) gives the results of its first body if the condition holds, and else of its second.
"""

import itertools
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from ipucompiler.errors import Error
from ipucompiler.formats import held_as
from ipucompiler.graph import Graph, Kind, Op, Tensor
from ipucompiler.lowering import Lowering
from ipucompiler.ops import nested_steps
from ipucompiler.ops.control_flow_gradients import if_gradients, loop_gradients
from ipucompiler.ops.registry import OpDefinition, Results, RunBody, register
from ipucompiler.program import Branch, Placed, Repeat, WholeCompute

ASSUMED_TRIPS = 100
"""What the profile charges for a loop that states no bound."""
MOST_OPEN_TRIPS = 100_000
"""A loop that states no bound is given up after this many trips."""

Item = TypeVar("Item")


def loop_parts(op: Op, items: Sequence[Item]) -> tuple[list[Item], list[Item], list[Item]]:
    """Splits what goes with a loop's inputs into state, sequences and captured."""
    first, second = op.attrs["state"], op.attrs["state"] + op.attrs["slices"]
    return list(items[:first]), list(items[first:second]), list(items[second:])


def _types(tensors: Sequence[Tensor]) -> Results:
    return [(x.shape, x.dtype) for x in tensors]


def _describe(types: Results) -> str:
    return ", ".join(f"{dtype}{list(shape)}" for shape, dtype in types)


def _reseeded(op: Op, arrays: Sequence[np.ndarray], trip: int) -> list[np.ndarray]:
    """The last of the op's inputs, with a seed of its own for this body and trip."""
    tensors = op.inputs[len(op.inputs) - len(arrays) :]
    return [
        np.random.SeedSequence([*array.tolist(), op.attrs["salt"], trip]).generate_state(len(array))
        if tensor.kind is Kind.SEED
        else array
        for tensor, array in zip(tensors, arrays, strict=True)
    ]


def _infer_loop(op: Op) -> Results:
    state, sequences, _ = loop_parts(op, op.inputs)
    results = _types(list(op.bodies[0].outputs.values()))
    if results[: len(state)] != _types(state):
        raise ValueError(f"a trip turns the state {_describe(_types(state))} into {_describe(results[: len(state)])}.")
    if any(x.shape[:1] != (op.attrs["trips"],) for x in sequences):
        raise ValueError("the sequences differ in length.")
    return _types(state) + [((op.attrs["trips"], *shape), dtype) for shape, dtype in results[len(state) :]]


def _loop(op: Op, run_body: RunBody, *arrays: np.ndarray) -> list[np.ndarray]:
    state, sequences, captured = loop_parts(op, arrays)
    stacks = [np.empty(x.shape, held_as(x.dtype)) for x in op.outputs[len(state) :]]
    trips, is_random = op.attrs["trips"], any(x.kind is Kind.SEED for x in op.inputs)
    for trip in itertools.count() if trips is None else range(trips)[:: -1 if op.attrs["reverse"] else 1]:
        if op.attrs["conditional"] and not state[0]:
            break
        slices = [sequence[trip, ...] for sequence in sequences]
        results = run_body(op.bodies[0], state + slices + (_reseeded(op, captured, trip) if is_random else captured))
        for stack, result in zip(stacks, results[len(state) :], strict=True):
            stack[trip] = result
        if trips is None and results[0]:
            _refuse_if_endless(op, trip + 1, not is_random and all(map(np.array_equal, state, results)))
        state = results[: len(state)]
    return state + stacks


def _refuse_if_endless(op: Op, trips: int, is_stuck: bool) -> None:
    if is_stuck:
        raise Error(f"{op.origin} would never end: trip {trips} changed nothing, and its condition still holds.")
    if trips >= MOST_OPEN_TRIPS:
        raise Error(
            f"{op.origin} had not ended after {trips:,} trips, the limit for a loop with no constant trip count."
            " Check its condition, or give it a constant trip count."
        )


def _lower_loop(lowering: Lowering, op: Op) -> list[Placed]:
    [body], trips = op.bodies, op.attrs["trips"]
    initial, sequences, captured = loop_parts(op, op.inputs)
    carried, slices, parameters = loop_parts(op, list(body.inputs.values()))
    lent: dict[Tensor, Placed] = {}
    work = nested_steps.lower_body(lowering, body, dict(zip(parameters, captured, strict=True)), lent)
    state, slots = ([nested_steps.own(lowering, x) for x in group] for group in (carried, slices))
    results = [lowering.place(x) for x in body.outputs.values()]

    started = [nested_steps.copy_into(lowering, x, home) for x, home in zip(initial, state, strict=True)]
    stored = [nested_steps.sliceable(lowering, x, slot) for x, slot in zip(sequences, slots, strict=True)]
    stacks = [nested_steps.stack_for(lowering, result, trips) for result in results[len(state) :]]
    with nested_steps.collected(lowering) as trip:
        if op.attrs["conditional"]:
            nested_steps.tell_every_tile(lowering, state[0])
        nested_steps.read_slices(lowering, stored, slots)
        trip += work
        nested_steps.write_slices(lowering, results[len(state) :], stacks)
        nested_steps.hand_over(lowering, results[: len(state)], state)
    lowering.steps.append(Repeat(op=op, count=ASSUMED_TRIPS if trips is None else trips, body=trip, writes=stacks))
    op.estimated = op.attrs["conditional"]
    last = [Placed(x.dtype, x.layout, x.buffers, x.minor) for x in state]
    return conclude(lowering, [*started, *stored, *(lent.get(x) or lowering.place(x) for x in captured)], last + stacks)


def conclude(lowering: Lowering, operands: list[Placed], results: list[Placed]) -> list[Placed]:
    """The step at which a tile-exact run calls the op's kernel, which runs the bodies as often as the values say."""
    op, cycles = lowering.op, np.zeros(lowering.num_tiles)
    lowering.steps.append(WholeCompute(op=op, reads=operands, writes=results, codelet=op.type, tile_cycles=cycles))
    return results


def _infer_if(op: Op) -> Results:
    first, second = (_types(list(body.outputs.values())) for body in op.bodies)
    if first != second:
        raise ValueError(f"one branch gives {_describe(first)} and the other {_describe(second)}.")
    return first


def _if(op: Op, run_body: RunBody, condition: np.ndarray, *captured: np.ndarray) -> list[np.ndarray]:
    return run_body(op.bodies[0 if condition else 1], _reseeded(op, captured, 0))


def _lower_if(lowering: Lowering, op: Op) -> list[Placed]:
    condition, captured = lowering.place(op.inputs[0]), op.inputs[1:]
    lent: dict[Tensor, Placed] = {}
    sides = [
        nested_steps.lower_body(lowering, body, dict(zip(body.inputs.values(), captured, strict=True)), lent)
        for body in op.bodies
    ]
    dearest_first: list[tuple[list, Graph]] = sorted(
        zip(sides, op.bodies, strict=True), key=lambda side: -nested_steps.cycles(lowering, side[0])
    )
    leading = [lowering.place(x) for x in dearest_first[0][1].outputs.values()]
    results = [lowering.allocate(x.dtype, x.layout, x.minor) for x in leading]
    for work, body in dearest_first:
        with nested_steps.collected(lowering) as ending:
            nested_steps.hand_over(lowering, [lowering.place(x) for x in body.outputs.values()], results)
        work += ending
    nested_steps.tell_every_tile(lowering, condition)
    lowering.steps.append(Branch(op=op, sides=[work for work, _ in dearest_first]))
    op.estimated = True
    return conclude(lowering, [condition, *(lent.get(x) or lowering.place(x) for x in captured)], results)


LOOP = OpDefinition(_infer_loop, _loop, _lower_loop, gradients=loop_gradients)
register("Loop", LOOP)
register("If", OpDefinition(_infer_if, _if, _lower_if, gradients=if_gradients))
