"""Compares a model's outputs with those of a float run, and finds the op where they part."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ipucompiler.arithmetic import HALF_MAX
from ipucompiler.graph import Graph, Op, Tensor
from ipucompiler.ops.registry import definition
from ipusim.executable import DoesNotFitWarning, Executable
from ipusim.values.runner import Machine, Runner
from ipusim.values.whole import WholeMachine

TOLERANCE = 1e-2
_IN_FLOAT = {"precision": "fp32", "partials": {}, "stochastic_rounding": False, "float_checks": False}
_MASKED_BELOW = -1e8
"""Attention masks lie below this. That half saturates them does no harm."""


@dataclass(frozen=True)
class Onset:
    """The first op, on the way to a wrong output, whose result is past the tolerance."""

    name: str
    type: str
    error_before: float
    error: float
    largest: float
    """The largest magnitude of its result in the float run."""

    def __str__(self) -> str:
        cause = f" In float it reaches {self.largest:.3g}, past the range of half." if self.largest > HALF_MAX else ""
        return (
            f"The error starts at node {self.name!r} ({self.type}): {self.error_before:.1e} in its inputs,"
            f" {self.error:.1e} in its result.{cause}"
        )


@dataclass(frozen=True)
class FloatCheck:
    errors: dict[str, float]
    """Each output's largest difference from the float run, as a share of its largest value there."""
    onset: Onset | None = None

    @property
    def matches(self) -> bool:
        return all(error <= TOLERANCE for error in self.errors.values())

    def __str__(self) -> str:
        verdict = "match" if self.matches else "do not match"
        lines = [f"The outputs {verdict} a float run, to {TOLERANCE:.0%} of their largest values."]
        lines += [f"  {name!r}: {error:.1e}" for name, error in self.errors.items()]
        return "\n".join([*lines, str(self.onset)] if self.onset else lines)


def check_against_float(executable: Executable, inputs: Mapping[str, Any]) -> FloatCheck:
    """Both runs are made on copies, so the executable's variables and random state stay as they are."""
    own, in_float = (_copy(executable, changes) for changes in ({}, _IN_FLOAT))
    with warnings.catch_warnings(action="ignore", category=DoesNotFitWarning):
        outputs, expected = own.run(inputs), in_float.run(inputs)
    check = FloatCheck({name: _error(outputs[name], expected[name]) for name in outputs})
    if check.matches:
        return check
    values, wanted = (_Recorder(copy, executable).record(inputs) for copy in (own, in_float))
    worst = max(check.errors, key=check.errors.__getitem__)
    return FloatCheck(check.errors, _onset(own.graph, worst, values, wanted))


def _copy(executable: Executable, changes: dict[str, Any]) -> Executable:
    options = executable.options.model_copy(update=changes | {"on_pass": None})
    copy = Executable(executable.model, executable.device, options)
    copy.variables.held, copy.random_state = dict(executable.variables.held), executable.random_state
    return copy


class _Recorder(Runner):
    """Keeps the value of each tensor that the model names, in every micro-batch."""

    def __init__(self, compiled: Executable, state_of: Executable) -> None:
        super().__init__(compiled.program)
        self.variables.held = dict(state_of.variables.held)
        self.seed, self.micro_batches_run = state_of.random_state
        self.names = {name for node in compiled.model.proto.graph.node for name in node.output}
        self.recorded: dict[str, list[np.ndarray]] = {}

    def record(self, inputs: Mapping[str, Any]) -> dict[str, list[np.ndarray]]:
        self.run(inputs, tile_exact=False)
        return self.recorded

    def _machine(self, *arguments: Any, **keywords: Any) -> Machine:
        machine = super()._machine(*arguments, **keywords)
        assert isinstance(machine, WholeMachine)
        machine.observe = self._keep
        return machine

    def _keep(self, tensor: Tensor, value: np.ndarray) -> None:
        if tensor.name in self.names:
            self.recorded.setdefault(tensor.name, []).append(value.copy())


def _onset(
    graph: Graph, output: str, values: dict[str, list[np.ndarray]], wanted: dict[str, list[np.ndarray]]
) -> Onset | None:
    """Walks back from an output for as long as an input is wrong too, so an error that died out is not blamed."""
    errors = {name: _error(np.array(values[name]), np.array(wanted[name])) for name in values.keys() & wanted.keys()}
    position = {op: at for at, op in enumerate(graph.ops)}
    tensor = graph.outputs[output]
    while (op := tensor.producer) in position and op and tensor.name in errors:
        sources = _compared_inputs(op, position, errors)
        wrong = [x for x in sources if errors[x.name] > TOLERANCE]
        if not wrong:
            # A view makes no error. It is met first when merging it with another lost the name between them.
            while definition(op).is_view and op.inputs[0].name not in errors and op.inputs[0].producer:
                op = op.inputs[0].producer
            before = max((errors[x.name] for x in sources), default=0)
            return Onset(op.name, op.origin.type, before, errors[tensor.name], _largest(np.array(wanted[tensor.name])))
        tensor = min(wrong, key=lambda x: position[x.producer or op])
    return None


def _compared_inputs(op: Op, ops: Mapping[Op, int], errors: Mapping[str, float]) -> list[Tensor]:
    """The nearest tensors before an op that both runs have."""
    found, seen, pending = [], {op}, list(op.inputs)
    while pending:
        tensor = pending.pop()
        if tensor.name in errors and tensor.producer in ops:
            found.append(tensor)
        elif (producer := tensor.producer) and producer in ops and producer not in seen:
            seen.add(producer)
            pending += producer.inputs
    return found


def _error(actual: np.ndarray, expected: np.ndarray) -> float:
    if actual.shape != expected.shape:
        return np.inf
    actual, expected = actual.astype(float), expected.astype(float)
    compared = ~((expected < _MASKED_BELOW) & (actual < -HALF_MAX / 2))
    actual, expected = actual[compared], expected[compared]
    differs = (actual != expected) & ~(np.isnan(actual) & np.isnan(expected))
    difference = np.nan_to_num(np.abs(actual[differs] - expected[differs]), nan=np.inf, posinf=np.inf).max(initial=0)
    return float(difference) / (_largest(expected) or 1)


def _largest(values: np.ndarray) -> float:
    return float(np.abs(values, dtype=float).max(initial=0, where=np.isfinite(values)))
