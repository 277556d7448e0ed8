"""Reads a torch optimiser as the simulator's `train` settings."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from poptorch import optim
from poptorch.errors import ArgumentTypeError, UsageError

# AdamW is a kind of Adam, so it comes first.
_KINDS = {
    "SGD": torch.optim.SGD,
    "AdamW": torch.optim.AdamW,
    "Adam": torch.optim.Adam,
    "RMSprop": torch.optim.RMSprop,
    "LAMB": optim.LAMB,
}
_NUMBERS = {
    "lr": "learning_rate",
    "eps": "epsilon",
    **{name: name for name in ("weight_decay", "momentum", "dampening", "alpha", "max_weight_norm")},
}
_SWITCHES = {
    "maximize": "maximise",
    "centered": "centred",
    "decoupled_weight_decay": "decoupled_decay",
    **{name: name for name in ("nesterov", "amsgrad")},
}
_NEUTRAL = {"weight_decay": 0, "momentum": 0, "dampening": 0, "loss_scaling": 1}
"""At these values a setting compiles to no op, unless it is said to be variable."""


def kind_of(optimizer: Any) -> str:
    for name, kind in _KINDS.items():
        if isinstance(optimizer, kind):
            return name
    raise ArgumentTypeError(
        f"Unsupported optimizer type {type(optimizer).__name__}. Types supported: {', '.join(_KINDS)}, from "
        "poptorch.optim or torch.optim."
    )


def own_setting(optimizer: torch.optim.Optimizer, name: str) -> Any:
    return getattr(optimizer, name, optim.OWN_DEFAULTS[name])


def trained_groups(optimizer: torch.optim.Optimizer, parameters: Mapping[str, torch.Tensor]) -> list[list[str]]:
    """For each parameter group, the names of its members among `parameters`."""
    names = {id(tensor): name for name, tensor in parameters.items()}
    return [
        list(dict.fromkeys(names[id(member)] for member in group["params"] if id(member) in names))
        for group in optimizer.param_groups
    ]


def fixed_settings(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """What decides the ops and the state of the update."""
    kind = kind_of(optimizer)

    def state_type(name: str) -> str:
        return "half" if own_setting(optimizer, name) == torch.half else "float"

    variable_attrs = getattr(optimizer, "variable_attrs", None)
    return {
        "optimiser": kind.lower(),
        "combine_accumulator": kind == "SGD" and bool(own_setting(optimizer, "use_combined_accum")),
        "accumulator_type": state_type("accum_type"),
        "first_moment_type": state_type("velocity_accum_type" if kind == "SGD" else "first_order_momentum_accum_type"),
        "second_moment_type": state_type("second_order_momentum_accum_type"),
        "adjustable": [name for name in _NEUTRAL if variable_attrs and not variable_attrs.isConstant(name)],
    }


def hyperparameters(optimizer: torch.optim.Optimizer, groups: list[list[str]]) -> dict[str, Any]:
    """What `setOptimizer` can change."""
    max_norm = own_setting(optimizer, "max_grad_norm")
    return {
        "loss_scaling": float(own_setting(optimizer, "loss_scaling")),
        "max_gradient_norm": None if max_norm in (None, math.inf) else float(max_norm),
        "groups": [
            {"weights": names, **_of_group(optimizer, group)}
            for group, names in zip(optimizer.param_groups, groups, strict=True)
        ],
    }


def _of_group(optimizer: torch.optim.Optimizer, given: Mapping[str, Any]) -> dict[str, Any]:
    known = {name: default if given.get(name) is None else given[name] for name, default in optimizer.defaults.items()}
    try:
        values: dict[str, Any] = {key: float(known[name]) for name, key in _NUMBERS.items() if name in known}
        if "betas" in known:
            values["beta1"], values["beta2"] = map(float, known["betas"])
    except (TypeError, ValueError) as error:
        raise UsageError(f"The optimizer has a setting that is not a number: {error}.") from None
    values |= {key: bool(known[name]) for name, key in _SWITCHES.items() if name in known}
    match kind_of(optimizer):
        case "SGD" if own_setting(optimizer, "use_combined_accum"):
            return values | {"always_dampen": True, "state_scaling": float(known.get("velocity_scaling", 1))}
        case "SGD":
            return values | {"state_scaling": float(own_setting(optimizer, "loss_scaling"))}
        case "RMSprop":
            return values | {"tensorflow_variant": bool(own_setting(optimizer, "use_tf_variant"))}
    return values | {"bias_correction": bool(own_setting(optimizer, "bias_correction"))}


def settings_by_weight(optimizer: torch.optim.Optimizer, groups: list[list[str]]) -> dict[str, dict[str, Any]]:
    """Each weight's settings, under torch's names. The weights of a group share one dict."""
    by_weight: dict[str, dict[str, Any]] = {}
    for group, names in zip(optimizer.param_groups, groups, strict=True):
        settings = {name: plain(group.get(name)) for name in optimizer.defaults}
        by_weight |= dict.fromkeys(names, settings | {"loss_scaling": own_setting(optimizer, "loss_scaling")})
    return by_weight


def plain(value: Any) -> Any:
    """A setting as JSON data."""
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    if isinstance(value, torch.Tensor | np.generic):
        return value.item()
    return str(value) if isinstance(value, torch.dtype) else value


def is_constant(optimizer: torch.optim.Optimizer, name: str, value: Any) -> bool:
    """torch's own optimisers cannot say which settings vary, so there only those that are off are constants."""
    if name not in (*_NEUTRAL, *_NUMBERS, "betas", "velocity_scaling") or name == "lr":
        return False
    if variable_attrs := getattr(optimizer, "variable_attrs", None):
        return variable_attrs.isConstant(name)
    return name in _NEUTRAL and value == _NEUTRAL[name]
