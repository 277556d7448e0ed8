"""Converters for RNN, GRU and LSTM: a loop over a cell, with the inputs of all steps projected beforehand."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from ipucompiler import bodies, folding
from ipucompiler.builder import Builder
from ipucompiler.graph import Tensor
from ipucompiler.importer.nodes import Node, as_onnx, converter
from ipucompiler.importer.products import matmul

Activation = Callable[[Tensor], Tensor]

_ACTIVATIONS: dict[str, dict[str, float]] = {
    "Relu": {},
    "Tanh": {},
    "Sigmoid": {},
    "Softsign": {},
    "Softplus": {},
    "Affine": {"alpha": 1.0, "beta": 0.0},
    "ScaledTanh": {"alpha": 1.0, "beta": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "LeakyRelu": {"alpha": 0.01},
    "ThresholdedRelu": {"alpha": 1.0},
    "Elu": {"alpha": 1.0},
}
"""With the parameters that each takes, and their defaults."""


def _activate(b: Builder, node: Node, name: str, settings: dict[str, float], x: Tensor) -> Tensor:
    if name == "Affine":
        return b.add(b.mul(x, settings["alpha"]), settings["beta"])
    if name == "ScaledTanh":
        return b.mul(b.op("Tanh", b.mul(x, settings["beta"])), settings["alpha"])
    return as_onnx(b, node, name, x, outputs=1, **settings)[0]


def _activations(b: Builder, node: Node, names: list[str]) -> Iterator[Activation]:
    """The alphas and betas go, in order, to those activations that take one."""
    given = {key: iter(node.attr(f"activation_{key}", ())) for key in ("alpha", "beta")}
    spelling = {name.lower(): name for name in _ACTIVATIONS}
    for written in names:
        if not (name := spelling.get(written.lower())):
            raise ValueError(f"its activation {written!r} is none of {', '.join(_ACTIVATIONS)}")
        settings = {key: next(given[key], default) for key, default in _ACTIVATIONS[name].items()}
        yield partial(_activate, b, node, name, settings)


@dataclass
class _Cell:
    """One direction of a layer. Each step takes the projected input [batch, gates x hidden] and the state."""

    b: Builder
    node: Node
    recurrence: Tensor
    """[hidden, gates x hidden]"""
    activations: list[Activation]
    extra: Tensor | None
    """An LSTM's peepholes, or the bias that a GRU adds before it resets."""

    def gates(self, x: Tensor, first: int, count: int = 1) -> Tensor:
        hidden = self.recurrence.shape[0]
        return self.b.slice(x, x.rank - 1, first * hidden, (first + count) * hidden)

    def activate(self, index: int, x: Tensor) -> Tensor:
        clip = self.node.attr("clip")
        return self.activations[index](x if clip is None else self.b.op("Clip", x, -clip, clip))

    def rnn(self, x: Tensor, h: Tensor) -> list[Tensor]:
        return [self.activate(0, self.b.add(x, matmul(self.b, h, self.recurrence)))]

    def gru(self, x: Tensor, h: Tensor) -> list[Tensor]:
        """The gates are in the order update, reset, candidate."""
        b, gates, resets_last = self.b, self.gates, self.node.attr("linear_before_reset")
        recurred = matmul(b, h, self.recurrence if resets_last else gates(self.recurrence, 0, 2))
        both = self.activate(0, b.add(gates(x, 0, 2), gates(recurred, 0, 2)))
        update, reset = gates(both, 0), gates(both, 1)
        if resets_last:
            remembered = b.mul(reset, b.add(gates(recurred, 2), self.extra) if self.extra else gates(recurred, 2))
        else:
            remembered = matmul(b, b.mul(reset, h), gates(self.recurrence, 2))
        candidate = self.activate(1, b.add(gates(x, 2), remembered))
        return [b.add(candidate, b.mul(update, b.sub(h, candidate)))]

    def lstm(self, x: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        """The gates are in the order input, output, forget, candidate."""
        b, gates, peepholes = self.b, self.gates, self.extra
        sums = b.add(x, matmul(b, h, self.recurrence))
        together = self.activate(0, gates(sums, 0, 3))

        def gate(index: int, seen: Tensor) -> Tensor:
            if peepholes is None:
                return gates(together, index)
            return self.activate(0, b.add(gates(sums, index), b.mul(seen, gates(peepholes, index))))

        admit = gate(0, c)
        keep = b.sub(1, admit) if self.node.attr("input_forget") else gate(2, c)
        c = b.add(b.mul(keep, c), b.mul(admit, self.activate(1, gates(sums, 3))))
        return [b.mul(gate(1, c), self.activations[2](c)), c]


_LAYERS: dict[str, tuple[Callable[..., list[Tensor]], int, list[str]]] = {
    "RNN": (_Cell.rnn, 1, ["Tanh"]),
    "GRU": (_Cell.gru, 3, ["Sigmoid", "Tanh"]),
    "LSTM": (_Cell.lstm, 4, ["Sigmoid", "Tanh", "Tanh"]),
}
"""The step, the number of gates and the default activations."""
_REVERSED = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


@converter(*_LAYERS)
def recurrent(b: Builder, node: Node) -> list[Tensor]:
    step, gates, defaults = _LAYERS[node.type]
    if (ways := _REVERSED.get(node.attr("direction", "forward").lower())) is None:
        raise ValueError(f"its direction must be one of {', '.join(_REVERSED)}")
    _check_shapes(node, gates, len(ways))
    batch_first = node.attr("layout", 0)

    def batch_second(x: Tensor) -> Tensor:
        return b.move_axis(x, 0, 1) if batch_first else x

    x, hidden = batch_second(node.inputs[0]), node.inputs[2].shape[2]
    zeros = b.full((len(ways), x.shape[1], hidden), 0, x.dtype)
    initial = [batch_second(given) if (given := node.input(at)) else zeros for at in (5, 6)[: 1 + (gates == 4)]]
    activations = list(_activations(b, node, node.attr("activations", defaults * len(ways))))
    if len(activations) < len(defaults) * len(ways):
        raise ValueError(f"it needs {len(defaults) * len(ways)} activations, and names {len(activations)}")
    running, results = _running(b, node, x), []
    for way, reverse in enumerate(ways):
        projected, cell = _prepare(b, node, x, way, activations[way * len(defaults) :])
        state = [_row(b, tensor, way) for tensor in initial]
        results.append(_run(b, partial(step, cell), projected, state, running, reverse, node.wants(0)))
    outputs, *last = (b.concat([b.reshape(y, (1, *y.shape)) for y in own], 0) for own in zip(*results, strict=True))
    if outputs.rank == 4:
        outputs = b.transpose(outputs, (2, 1, 0, 3) if batch_first else (1, 0, 2, 3))
    return [outputs, *map(batch_second, last)]


def _check_shapes(node: Node, gates: int, ways: int) -> None:
    x, _, recurrence = node.inputs[:3]
    if (x.rank, recurrence.rank) != (3, 3):
        raise ValueError("X and R must have three dimensions")
    hidden, batch_first = node.attr("hidden_size") or recurrence.shape[2], node.attr("layout", 0)
    batch, rows = x.shape[0 if batch_first else 1], gates * hidden
    state = (batch, ways, hidden) if batch_first else (ways, batch, hidden)
    expected = {
        "W": (ways, rows, x.shape[2]),
        "R": (ways, rows, hidden),
        "B": (ways, 2 * rows),
        "sequence_lens": (batch,),
        "initial_h": state,
        "initial_c": state,
        "P": (ways, 3 * hidden),
    }
    for (name, shape), given in zip(expected.items(), node.slots[1:], strict=False):
        if given and given.shape != shape:
            raise ValueError(f"{name} has the shape {list(given.shape)}, where {list(shape)} is expected")


def _row(b: Builder, x: Tensor, index: int) -> Tensor:
    return b.reshape(b.slice(x, 0, index, index + 1), x.shape[1:])


def _running(b: Builder, node: Node, x: Tensor) -> Tensor | None:
    """[steps, batch, 1]: whether each sample's sequence still runs. None if all of them do to the end."""
    lengths, steps = node.input(4), x.shape[0]
    if not (lengths and steps) or (folding.is_constant(lengths) and (folding.evaluate(lengths) == steps).all()):
        return None
    times = b.constant(np.arange(steps).reshape(-1, 1, 1), lengths.dtype)
    return b.op("Less", times, b.reshape(lengths, (lengths.size, 1)))


def _prepare(b: Builder, node: Node, x: Tensor, way: int, activations: list[Activation]) -> tuple[Tensor, _Cell]:
    """One large matmul for the inputs of all steps uses the tiles far better than one for each step."""
    weights, recurrence = (b.move_axis(_row(b, tensor, way), 0, 1) for tensor in node.inputs[1:3])
    projected, (hidden, rows) = matmul(b, x, weights), recurrence.shape
    extra = _row(b, peepholes, way) if (peepholes := node.input(7)) else None
    if biases := node.input(3):
        biases = _row(b, biases, way)
        first, second = b.slice(biases, 0, 0, rows), b.slice(biases, 0, rows, None)
        if node.attr("linear_before_reset"):
            extra, second = b.slice(second, 0, -hidden, None), b.pad(b.slice(second, 0, 0, -hidden), 0, 0, hidden)
        projected = b.add(projected, b.add(first, second))
    return projected, _Cell(b, node, recurrence, activations, extra)


def _run(
    b: Builder,
    step: Callable[..., list[Tensor]],
    projected: Tensor,
    initial: list[Tensor],
    running: Tensor | None,
    reverse: bool,
    keeps_outputs: bool,
) -> list[Tensor]:
    """Every step's output, if it is kept, and the last state. Past a sample's end, outputs are zero and state rests."""

    def trip(state: list[Tensor], slices: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        stepped = step(slices[0], *state)
        if running:
            stepped = [b.op("Where", slices[1], new, old) for new, old in zip(stepped, state, strict=True)]
        return stepped, stepped[:keeps_outputs]

    sequences = [projected, running] if running else [projected]
    last, stacks = bodies.scan(b, projected.shape[0], initial, sequences, trip, reverse=reverse)
    outputs = stacks[0] if stacks else last[0]
    if running:
        # An empty sequence leaves zeros in place of the initial state, as in onnxruntime.
        last = [b.op("Where", _row(b, running, 0), x, 0) for x in last]
        outputs = b.op("Where", running, outputs, 0)
    return [outputs, *last]
