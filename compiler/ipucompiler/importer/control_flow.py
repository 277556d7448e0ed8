"""Converters for If, Loop and Scan.

They stay loops and branches on the device where they can. Where a shape follows the path taken, the path is settled
at compile time: a branch is chosen, and a loop is unrolled.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import onnx

from ipucompiler import bodies, folding, limits
from ipucompiler.builder import Builder
from ipucompiler.errors import Error
from ipucompiler.formats import BOOL, INDEX
from ipucompiler.graph import Tensor
from ipucompiler.importer.nodes import Converter, Node, TensorList, checked_axis, converter
from ipucompiler.importer.specialisation import NeedsValues
from ipucompiler.ops.control_flow import ASSUMED_TRIPS

MOST_UNROLLED_TRIPS = 4096

_REFUSALS = (Error, ValueError, LookupError)
"""How a converter says that it cannot take a node."""


def _scalar(b: Builder, x: Tensor | None, what: str) -> Tensor | None:
    if x and x.size != 1:
        raise ValueError(f"its {what} has the shape {list(x.shape)}, and must have one element")
    return x and b.reshape(x, ())


def _known(x: Tensor | None) -> int | None:
    return int(folding.evaluate(x).item()) if x and folding.is_constant(x) else None


Statistics = dict[Tensor, Tensor]
"""The variables that batch norms in a node's bodies update, with their values. These come first among the results."""


def _keeping_statistics(convert: Callable[[Builder, Node, Statistics], list[Tensor]]) -> Converter:
    def converted(b: Builder, node: Node) -> list[Tensor]:
        kept = node.importer.statistics.updated_inside(b, node.proto, node.scope)
        results = convert(b, node, kept)
        node.importer.statistics.update(zip(kept, results, strict=False))
        return results[len(kept) :]

    return converted


def _subgraph(
    b: Builder, node: Node, graph: onnx.GraphProto, kept: Statistics, arguments: Sequence[Tensor]
) -> list[Tensor]:
    """A body's results. A variable is assigned once in a micro-batch, however often a body runs."""
    first_new, inline = len(b.graph.ops), partial(node.importer.inline, graph, arguments[len(kept) :], node.scope)
    results = node.importer.statistics.through(dict(zip(kept, arguments, strict=False)), inline)
    if any(op.type == "Assign" for op in b.graph.ops[first_new:]):
        raise Error(f"{b.origin} updates a variable inside its body. Return the new value, and update it outside.")
    return [*(b.op("Detach", x) for x in results[: len(kept)]), *results[len(kept) :]]


def _tensors(results: list[Tensor]) -> list[Tensor]:
    if any(isinstance(x, TensorList) for x in results):
        raise ValueError("a sequence cannot be built on the device")
    return results


@converter("If")
@_keeping_statistics
def if_else(b: Builder, node: Node, kept: Statistics) -> list[Tensor]:
    condition = _scalar(b, node.inputs[0], "condition")
    assert condition
    graphs = node.attrs["then_branch"], node.attrs["else_branch"]
    sides = [partial(_subgraph, b, node, graph, kept, [*kept.values()]) for graph in graphs]
    if not folding.is_constant(condition):
        try:
            results = bodies.branch(b, condition, [lambda: _tensors(sides[0]()), lambda: _tensors(sides[1]())])
        except _REFUSALS as failure:
            # The sides differ in shape, or one suits only the inputs that would choose it.
            return sides[not _settled(node, condition, failure)]()
        b.graph.note("Which side of an If runs depends on values. The profile charges the dearer one.")
        return results
    return sides[not _known(condition)]()


def _settled(node: Node, x: Tensor, reason: Exception) -> int:
    """A value that decides the path, since `reason` rules out deciding on the device."""
    try:
        return int(node.importer.value(x).item())
    except Error as failure:
        failure.args = (f"{failure} The path cannot be left to the device: {reason}",)
        raise


@dataclass
class _Loop:
    b: Builder
    node: Node
    limit: Tensor | None
    condition: Tensor
    kept: Statistics
    state: list[Tensor]
    salt: int
    """A loop that counts the trips must draw the same random numbers as the one that then makes them."""

    def trip(self, counter: Tensor, state: Sequence[Tensor]) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """The condition for going on, the next state, and the results to stack."""
        b, body = self.b, self.node.attrs["body"]
        shapes = [[1] * len(declared.type.tensor_type.shape.dim) for declared in body.input[:2]]
        # A trip runs only if its condition held.
        controls, first = [b.reshape(counter, shapes[0]), b.reshape(b.constant(True, BOOL), shapes[1])], len(self.kept)
        results = _subgraph(b, self.node, body, self.kept, [*state[:first], *controls, *state[first:]])
        going_on = results.pop(first)
        return b.reshape(going_on, ()), results[: len(state)], results[len(state) :]

    def rolled(self) -> list[Tensor]:
        b = self.b
        with bodies.Draft(b) as trial:
            counter, *carried = bodies.parameters([b.constant(0, INDEX), *_tensors(self.state)])
            going_on, next_state, stacked = self.trip(counter, carried)
            trial.results = _tensors([going_on, *next_state, *stacked])
        counts, bound = counter in trial.reads(), _known(self.limit)
        is_open = self.limit is not None and bound is None
        bound = None if bound is None or bound > limits.ITERATIONS else max(bound, 0)
        if bound == 0 or _known(self.condition) == 0:
            bound = 0
        elif is_open or not (_known(going_on) and _known(self.condition)):
            last = self._conditional(bound, counts or is_open or bool(stacked))
            if not stacked:
                charged = f"its bound of {bound:,}" if bound else f"{ASSUMED_TRIPS}, as it states no bound"
                b.graph.note(f"The trips of {b.origin} depend on values. The profile charges {charged}.")
                return last[: len(self.state)]
            # The results have a row for each trip, so the trips are counted before the shapes are fixed.
            importer, count = self.node.importer, last[-1]
            bound = importer.count(count, bound) if bound else int(importer.value(count))
        elif bound is None:
            raise _Endless(
                f"{b.origin} would never end: its condition always holds."
                f" Give it a trip count of at most {limits.ITERATIONS:,}."
            )
        return self._counted(bound, counts)

    def _start(self, counts: bool) -> list[Tensor]:
        """Counting costs a vertex, and hides a loop that is stuck, so it is left out where nothing needs it."""
        return [*self.state, *[self.b.constant(0, INDEX)] * counts]

    def _counted_trip(self, carried: list[Tensor]) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """A trip whose state may end with the trip number."""
        state, counter = carried[: len(self.state)], carried[len(self.state) :]
        going_on, next_state, stacked = self.trip(counter[0] if counter else self.b.constant(0, INDEX), state)
        return going_on, [*next_state, *(self.b.add(count, 1) for count in counter)], stacked

    def _counted(self, trips: int, counts: bool) -> list[Tensor]:
        start = self._start(counts)
        last, stacks = bodies.scan(self.b, trips, start, [], lambda x, _: self._counted_trip(x)[1:], salt=self.salt)
        return [*last[: len(self.state)], *stacks]

    def _conditional(self, bound: int | None, counts: bool) -> list[Tensor]:
        b = self.b

        def within_limit(going_on: Tensor, state: list[Tensor]) -> list[Tensor]:
            if self.limit and counts:
                going_on = b.op("And", going_on, b.op("Less", state[-1], self.limit))
            return [going_on, *state]

        def trip(carried: list[Tensor], _: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            return within_limit(*self._counted_trip(carried[1:])[:2]), []

        start = within_limit(self.condition, self._start(counts))
        return bodies.scan(b, bound, start, [], trip, conditional=True, salt=self.salt)[0][1:]

    def unrolled(self, reason: Exception) -> list[Tensor]:
        b, state, going_on, rows = self.b, self.state, self.condition, list[list[Tensor]]()
        limit = _settled(self.node, self.limit, reason) if self.limit else math.inf
        while len(rows) < limit and _settled(self.node, going_on, reason):
            if len(rows) == MOST_UNROLLED_TRIPS:
                raise Error(
                    f"{b.origin} must be unrolled, and has more than the limit of {MOST_UNROLLED_TRIPS:,} trips"
                    f" for that. It cannot stay a loop: {reason}"
                )
            going_on, state, stacked = self.trip(b.constant(len(rows), INDEX), state)
            rows.append([b.reshape(x, (1, *x.shape)) for x in stacked])
        if not rows and len(self.node.proto.output) > len(state) - len(self.kept):
            raise reason
        return [*state, *(b.concat(column, 0) for column in zip(*rows, strict=True))]


class _Endless(Error):
    """Unrolling would not help."""


@converter("Loop")
@_keeping_statistics
def loop(b: Builder, node: Node, kept: Statistics) -> list[Tensor]:
    condition = _scalar(b, node.input(1), "condition") or b.constant(True, BOOL)
    limit, state = _scalar(b, node.input(0), "trip count"), [x for x in node.slots[2:] if x]
    converting = _Loop(b, node, limit, condition, kept, [*kept.values(), *state], salt=len(b.graph.ops))
    try:
        return converting.rolled()
    except (_Endless, NeedsValues):
        raise
    except _REFUSALS as failure:
        # The state grows or is a sequence, or a shape in the body follows the trip number.
        return converting.unrolled(failure)


@converter("Scan")
@_keeping_statistics
def scan(b: Builder, node: Node, kept: Statistics) -> list[Tensor]:
    if node.opset < 9:
        return _batched_scan(b, node, kept)
    count = node.attrs["num_scan_inputs"]
    state, sequences = node.inputs[:-count], node.inputs[-count:]
    axes, directions = (node.attr(f"scan_input_{name}", [0] * count) for name in ("axes", "directions"))
    sequences = [
        _directed(b, b.move_axis(x, checked_axis(axis, x.rank), 0), backwards)
        for x, axis, backwards in zip(sequences, axes, directions, strict=True)
    ]
    last, stacks = _scan(b, node, kept, [*kept.values(), *state], sequences)
    axes, directions = (node.attr(f"scan_output_{name}", [0] * len(stacks)) for name in ("axes", "directions"))
    return last + [
        b.move_axis(_directed(b, x, backwards), 0, checked_axis(axis, x.rank))
        for x, axis, backwards in zip(stacks, axes, directions, strict=True)
    ]


def _directed(b: Builder, sequence: Tensor, backwards: int) -> Tensor:
    return b.slice(sequence, 0, None, None, -1) if backwards and sequence.size else sequence


def _scan(
    b: Builder, node: Node, kept: Statistics, state: list[Tensor], sequences: list[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    def trip(carried: list[Tensor], slices: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        results = _subgraph(b, node, node.attrs["body"], kept, carried + slices)
        return results[: len(state)], results[len(state) :]

    return bodies.scan(b, sequences[0].shape[0], state, sequences, trip)


def _batched_scan(b: Builder, node: Node, kept: Statistics) -> list[Tensor]:
    """In opset 8 everything has a batch axis first, and each sample has a length of its own."""
    count, tensors = node.attrs["num_scan_inputs"], [x for x in node.slots[1:] if x]
    batch, longest = tensors[-1].shape[:2]
    lengths, directions = node.setting("sequence_lens", 0, [longest] * batch), node.attr("directions", [0] * count)
    rows, statistics = [], [*kept.values()]
    for sample, length in zip(range(batch), lengths, strict=True):
        own = [b.reshape(b.slice(x, 0, sample, sample + 1), x.shape[1:]) for x in tensors]
        sequences = [
            _directed(b, b.slice(x, 0, 0, length), way) for x, way in zip(own[-count:], directions, strict=True)
        ]
        last, stacks = _scan(b, node, kept, statistics + own[:-count], sequences)
        statistics, last = last[: len(kept)], last[len(kept) :]
        padded = [b.pad(x, 0, 0, longest - x.shape[0]) for x in stacks]
        rows.append([b.reshape(x, (1, *x.shape)) for x in last + padded])
    return statistics + [b.concat(column, 0) for column in zip(*rows, strict=True)]
