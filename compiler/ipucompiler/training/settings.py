"""What to train, and how. docs/training.md describes each setting."""

import math
import re
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from ipucompiler.errors import suggest
from ipucompiler.validation import Settings

Amount = Annotated[float, Field(ge=0)]
Factor = Annotated[float, Field(gt=0)]
Bound = Annotated[float, Field(ge=0, allow_inf_nan=True)]
Decay = Annotated[float, Field(ge=0, lt=1)]
StateType = Literal["float", "half", "weight"]


class Values(NamedTuple):
    """Every hyperparameter of one weight, with nothing left open."""

    learning_rate: float
    loss_scaling: float = 1
    state_scaling: float = 1
    weight_decay: float = 0
    decoupled_decay: bool = False
    maximise: bool = False
    momentum: float = 0
    dampening: float = 0
    always_dampen: bool = False
    nesterov: bool = False
    beta1: float = 0
    beta2: float = 0
    alpha: float = 0
    epsilon: float = 0
    bias_correction: bool = False
    amsgrad: bool = False
    centred: bool = False
    tensorflow_variant: bool = False
    max_weight_norm: float = math.inf
    max_gradient_norm: float = math.inf


_OF_EVERY_OPTIMISER = ("state_scaling", "weight_decay", "decoupled_decay", "maximise")
_ADAM = {"learning_rate": 1e-3, "beta1": 0.9, "beta2": 0.999, "epsilon": 1e-8, "bias_correction": True}
DEFAULTS: dict[str, dict[str, Any]] = {
    "sgd": {"learning_rate": 1e-3, "momentum": 0, "dampening": 0, "always_dampen": False, "nesterov": False},
    "adam": _ADAM | {"amsgrad": False},
    "adamw": _ADAM | {"amsgrad": False, "weight_decay": 1e-2, "decoupled_decay": True},
    "adamax": _ADAM | {"learning_rate": 2e-3, "tensorflow_variant": False},
    "lamb": _ADAM | {"epsilon": 1e-6, "weight_decay": 1e-2, "decoupled_decay": True, "max_weight_norm": math.inf},
    "rmsprop": {
        "learning_rate": 1e-2,
        "alpha": 0.99,
        "epsilon": 1e-8,
        "momentum": 0,
        "centred": False,
        "tensorflow_variant": False,
    },
    "adagrad": {"learning_rate": 1e-2, "epsilon": 1e-10, "momentum": 0},
    "adadelta": {"learning_rate": 1.0, "alpha": 0.9, "epsilon": 1e-6, "momentum": 0},
}
"""Each optimiser's own hyperparameters. The defaults are torch's, and for LAMB those of You et al. (2020)."""


class Hyperparameters(Settings):
    learning_rate: Amount | None = None
    weight_decay: Amount | None = None
    decoupled_decay: bool | None = None
    maximise: bool | None = None
    state_scaling: Factor | None = None
    momentum: Amount | None = None
    dampening: Amount | None = None
    always_dampen: bool | None = None
    nesterov: bool | None = None
    beta1: Decay | None = None
    beta2: Decay | None = None
    alpha: Annotated[float, Field(ge=0, le=1)] | None = None
    epsilon: Amount | None = None
    bias_correction: bool | None = None
    amsgrad: bool | None = None
    centred: bool | None = None
    tensorflow_variant: bool | None = None
    max_weight_norm: Bound | None = None

    def given(self) -> dict[str, Any]:
        return {name: value for name in Hyperparameters.model_fields if (value := getattr(self, name)) is not None}


class Group(Hyperparameters):
    weights: tuple[str, ...]


class Clip(Settings):
    """The gradients of these weights, or of all, are scaled down together to a norm of at most `max_norm`."""

    weights: tuple[str, ...] | None = None
    max_norm: Bound


class AutomaticScaling(Settings):
    """The loss scale halves if more than `threshold` of the tracked gradients pass `edge` of their type's range."""

    edge: Annotated[float, Field(ge=0, le=1)] = 0.125
    threshold: Annotated[float, Field(ge=0, le=1)] = 1e-7
    period: Annotated[int, Field(ge=1)] = 1
    tracked: Literal["all", "products"] | tuple[str, ...] = "all"


class ReplicaGroup(Settings):
    """Only `size` replicas, each `stride` from the next, share a weight."""

    size: Annotated[int, Field(ge=1)]
    stride: Annotated[int, Field(ge=1)] = 1


class Training(Hyperparameters):
    optimiser: str = "sgd"
    groups: tuple[Group, ...] = ()
    adjustable: tuple[Literal["weight_decay", "momentum", "dampening", "loss_scaling"], ...] = ()

    loss: str | None = None
    weights: tuple[str, ...] | None = None
    frozen: tuple[str, ...] = ()
    training_mode: tuple[Literal["BatchNormalization", "Dropout"], ...] | None = None
    input_gradients: bool | None = None

    loss_scaling: Factor = 1
    automatic_scaling: AutomaticScaling | None = None
    max_gradient_norm: Bound | None = None
    clips: tuple[Clip, ...] = ()
    reduction: Literal["mean", "sum"] = "mean"
    replica_groups: dict[str, ReplicaGroup] = Field(default={})

    accumulator_type: StateType = "float"
    first_moment_type: StateType = "float"
    second_moment_type: StateType = "float"
    combine_accumulator: bool = False
    offload_state: bool = False
    offload_accumulators: bool = False
    offload_activations: bool = False
    shard_state: bool = False
    min_offloaded_elements: Annotated[int, Field(ge=0)] = 0
    min_sharded_elements: Annotated[int, Field(ge=0)] = 0
    checkpoints: tuple[str, ...] = ()

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, given: Any) -> Any:
        """`adam`, or `adam:learning_rate=0.01:offload_state`."""
        if not isinstance(given, str):
            return given
        name, *settings = re.split(r":(?=[a-z]\w*(?:[=:]|$))", given)
        pairs = (setting.partition("=") for setting in settings)
        return {"optimiser": name.lower(), **{key: value if equals else True for key, equals, value in pairs}}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.optimiser not in DEFAULTS:
            raise ValueError(f"has no optimiser {self.optimiser!r}. {suggest(self.optimiser, DEFAULTS)}")
        known = (*DEFAULTS[self.optimiser], *_OF_EVERY_OPTIMISER)
        given = [*self.given(), *(name for group in self.groups for name in group.given())]
        for name in (name for name in given if name not in known):
            raise ValueError(
                f"gives {name}, which {self.optimiser} does not have. It has {', '.join(sorted({*known}))}."
            )
        clipped = [clip.weights for clip in self.all_clips]
        if None in clipped and len(clipped) > 1:
            raise ValueError("cannot clip all weights together, and some of them again.")
        for what, parts in ("group", [group.weights for group in self.groups]), ("clip", clipped):
            seen: set[str] = set()
            for name in (name for part in parts for name in dict.fromkeys(part or ())):
                if name in seen:
                    raise ValueError(f"has {name!r} in more than one {what}.")
                seen.add(name)
        return self

    @property
    def all_clips(self) -> tuple[Clip, ...]:
        return self.clips if self.max_gradient_norm is None else (*self.clips, Clip(max_norm=self.max_gradient_norm))

    @property
    def ops_in_training_mode(self) -> tuple[str, ...]:
        """A model that has no loss was exported for inference."""
        if self.training_mode is None:
            return () if self.loss else ("BatchNormalization", "Dropout")
        return self.training_mode

    def values_by_weight(self, weights: list[str]) -> dict[str | None, Values]:
        """Under None stand the values of a weight that is in no group."""
        shared = Values(**DEFAULTS[self.optimiser] | self.given(), loss_scaling=self.loss_scaling)
        values = dict.fromkeys([None, *weights], shared)
        parts: list[tuple[tuple[str, ...] | None, dict[str, Any]]] = [(x.weights, x.given()) for x in self.groups]
        parts += [(clip.weights, {"max_gradient_norm": clip.max_norm}) for clip in self.all_clips]
        for members, changes in parts:
            for name in weights if members is None else members:
                if name not in values:
                    raise ValueError(f"{name!r} is not among the trained weights. {suggest(name, weights)}")
                values[name] = values[name]._replace(**changes)
        return values
