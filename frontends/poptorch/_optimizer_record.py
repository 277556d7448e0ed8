"""An optimiser as plain data for a saved model, and back."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from poptorch import _hyperparameters as read
from poptorch import optim

_TYPES = {str(dtype): dtype for dtype in (torch.float32, torch.float16)}
_CLASSES = {kind.__name__: kind for kind in (optim.SGD, optim.Adam, optim.AdamW, optim.RMSprop, optim.LAMB)}


@dataclass(frozen=True)
class OptimizerRecord:
    settings: dict[str, Any]
    """JSON data."""
    state: dict[str, np.ndarray]
    """Under `KEY/WEIGHT`, with torch's keys."""

    @classmethod
    def of(cls, optimizer: torch.optim.Optimizer, parameters: Mapping[str, torch.Tensor]) -> "OptimizerRecord":
        kind = read.kind_of(optimizer)
        groups = [
            {name: read.plain(group[name]) for name in optimizer.defaults if name in group} | {"params": names}
            for group, names in zip(optimizer.param_groups, read.trained_groups(optimizer, parameters), strict=True)
        ]
        variable = {name for group in groups for name in group if not read.is_constant(optimizer, name, group[name])}
        if not read.is_constant(optimizer, "loss_scaling", read.own_setting(optimizer, "loss_scaling")):
            variable.add("loss_scaling")
        own = {name: read.plain(read.own_setting(optimizer, name)) for name in _CLASSES[kind]._own_settings()}
        state = {
            f"{key}/{name}": value.detach().numpy()
            for name, weight in parameters.items()
            for key, value in optimizer.state.get(weight, {}).items()
            if isinstance(value, torch.Tensor)
        }
        return cls({"kind": kind, "groups": groups, "own": own, "variable": sorted(variable)}, state)

    def build(self, parameters: Mapping[str, torch.Tensor]) -> optim.Optimizer:
        """It is of poptorch's class, even if the saved one was of torch's."""
        groups = [
            {name: tuple(value) if name == "betas" else value for name, value in group.items()}
            | {"params": [parameters[name] for name in group["params"]]}
            for group in self.settings["groups"]
        ]
        own = {name: _TYPES.get(value, value) for name, value in self.settings["own"].items()}
        optimizer = _CLASSES[self.settings["kind"]](groups, **own)
        optimizer.variable_attrs = optim.VariableAttributes(
            self.settings["variable"], [*optimizer.defaults, "loss_scaling"]
        )
        for path, array in self.state.items():
            key, _, name = path.partition("/")
            optimizer.state[parameters[name]][key] = torch.tensor(array)
        return optimizer
