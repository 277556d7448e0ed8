"""What a compiled training step leaves open for the host to change, and what it has taken for granted."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ipucompiler.errors import Error
from ipucompiler.formats import FLOAT
from ipucompiler.graph import Kind, Tensor
from ipucompiler.training.settings import Hyperparameters, Training, Values

Formula = Callable[[Values], float]

_LARGEST_HALF_SCALE = 2**16
"""The customary largest scale. Half holds it to within 0.05%."""
STEP_COUNTER = "Step___"
CHANGEABLE = {*Hyperparameters.model_fields, "groups", "loss_scaling", "max_gradient_norm", "clips", "adjustable"}


@dataclass(frozen=True)
class State:
    """One variable that the optimiser keeps for a weight."""

    weight: str
    kind: str
    scaling_power: int
    """It is stored multiplied by this power of `state_scaling`."""
    sharded: bool


class TrainingStep:
    """The host works out the update's scalar coefficients, and writes them into the vertices between runs.

    Methods that take a weight's name take None for what belongs to no weight.
    """

    def __init__(self, settings: Training, weights: list[str]) -> None:
        self.settings = settings
        self.weights = weights
        self.states: dict[str, State] = {}
        """By the names of their variables."""
        self.checkpoints: set[Tensor] = set()
        self.gradient_types: dict[str, np.dtype] = {}
        """Of the gradients that are outputs, as the host gets them."""
        self.has_half_loss = False
        self.values = self._values(settings)
        self._coefficients: list[tuple[np.ndarray, str | None, Formula]] = []
        self._assumed: dict[tuple[str | None, str], Any] = {}

    def coefficient(self, weight: str | None, formula: Formula) -> Tensor:
        value = np.array(formula(self.values[weight]), FLOAT)
        self._coefficients.append((value, weight, formula))
        return Tensor(f"coefficient{len(self._coefficients)}", (), FLOAT, Kind.CONSTANT, load=lambda: value)

    def fixed(self, weight: str | None, name: str) -> Any:
        """A hyperparameter that decides which ops there are, and so can no longer change."""
        return self._assumed.setdefault((weight, name), getattr(self.values[weight], name))

    def uses(self, weight: str | None, name: str) -> bool:
        """Whether a hyperparameter needs its ops. If it does not, it has to stay as it is."""
        if name in self.settings.adjustable or getattr(self.values[weight], name) != Values._field_defaults[name]:
            return True
        self.fixed(weight, name)
        return False

    def change(self, settings: Training) -> None:
        """Take new hyperparameters: all of them, or after an Error none."""
        values = self.check(settings)
        for value, weight, formula in self._coefficients:
            value[...] = formula(values[weight])
        self.settings, self.values = settings, values

    def check(self, settings: Training) -> dict[str | None, Values]:
        old = self.settings
        for name in (name for name in Training.model_fields if name not in CHANGEABLE):
            if getattr(old, name) != getattr(settings, name):
                raise _needs_compiling(name, getattr(old, name), getattr(settings, name))
        before, after = ([clip.weights for clip in each.all_clips] for each in (old, settings))
        if before != after:
            raise Error("which gradients are clipped together cannot change without a new compilation.")
        values = self._values(settings)
        self.check_loss_scaling(settings)
        for (weight, name), assumed in self._assumed.items():
            if (value := getattr(values[weight], name)) != assumed:
                hint = "" if isinstance(value, bool) else " Name it in `adjustable` to compile the ops for it."
                raise _needs_compiling(f"{name} of {weight!r}" if weight else name, assumed, value, hint)
        return values

    def check_loss_scaling(self, settings: Training) -> None:
        """The scale is the loss's first gradient. If it saturated, the update would divide by another number."""
        if self.has_half_loss and settings.loss_scaling > _LARGEST_HALF_SCALE:
            raise Error(
                f"the loss is in half, which cannot hold a loss_scaling of {settings.loss_scaling:g}."
                f" Use at most {_LARGEST_HALF_SCALE}, or compute the loss in float."
            )

    def _values(self, settings: Training) -> dict[str | None, Values]:
        try:
            return settings.values_by_weight(self.weights)
        except ValueError as failure:
            raise Error(str(failure)) from None


def _needs_compiling(what: str, old: Any, new: Any, hint: str = "") -> Error:
    return Error(f"the {what} cannot change from {old!r} to {new!r} without a new compilation.{hint}")
