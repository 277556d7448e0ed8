"""The optimiser's state. It lies in `optimizer.state` under torch's keys, and moves to the device for each step."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ipucompiler.training.loss_scale import SCALE_FACTOR, UPDATES_AT_SCALE
from poptorch._logging import logger
from poptorch._mirror import Mirror
from poptorch._replica_groups import ReplicaGroups
from poptorch.errors import Error, as_poptorch_errors

if TYPE_CHECKING:
    from ipusim.training import TrainingState

_MOMENTUM = {"Momentum": "momentum_buffer", "CombinedMomentum": "combined_momentum_buffer"}
_ADAM_KEYS = {"FirstMoment": "exp_avg", "SecondMoment": "exp_avg_sq", "LargestMoment": "max_exp_avg_sq"} | _MOMENTUM
_RMSPROP_KEYS = {"FirstMoment": "grad_avg", "SecondMoment": "square_avg"} | _MOMENTUM
_LOSS_SCALE_KEYS = {"loss_scale_factor": SCALE_FACTOR, "updates_at_loss_scale": UPDATES_AT_SCALE}


class OptimizerState:
    """Either the host has the state, or the device has it and the host's tensors are stale."""

    def __init__(
        self,
        training: "TrainingState",
        optimizer: torch.optim.Optimizer,
        parameters: Mapping[str, torch.Tensor],
        replica_groups: Mapping[str, ReplicaGroups],
    ) -> None:
        self._training = training
        self._parameters = parameters
        self._replica_groups = replica_groups
        keys = _RMSPROP_KEYS if training.settings.optimiser == "rmsprop" else _ADAM_KEYS
        self._variables = {
            weight: variables
            for weight, by_kind in training.state.items()
            if (variables := {keys[kind]: name for kind, name in by_kind.items() if kind in keys})
        }
        self._scale: dict[str, dict[str, str]] = {}
        """The variables of an automatic loss scale. torch keeps state only by weight, so the first weight has them."""
        if training.settings.automatic_scaling:
            self._scale[first := next(iter(parameters))] = _LOSS_SCALE_KEYS
            self._variables.setdefault(first, {})
        self._steps = 0
        self.mirror = Mirror(self._download)
        self._optimizer = optimizer
        self._entries: dict[str, dict[str, Any]] = {}
        self.send()

    def follow(self, optimizer: torch.optim.Optimizer) -> None:
        """An optimiser with no state of its own carries on from the one before."""
        if optimizer.state is not self._optimizer.state and not any(optimizer.state.values()):
            optimizer.state.update(self._optimizer.state)
        self._optimizer = optimizer

    def count_steps(self, count: int) -> None:
        self._steps += count

    def send(self) -> None:
        """Hands the state to the device, unless it is there. A weight that has none starts afresh."""
        state = self._optimizer.state
        is_replaced = any(state.get(self._parameters[weight]) is not entry for weight, entry in self._entries.items())
        if not self._variables or (self.mirror.is_stale and not is_replaced):
            return
        self.mirror.catch_up()  # What was replaced may still be in use, as in an earlier state_dict.
        entries = {weight: state[self._parameters[weight]] for weight in self._variables}
        given = {weight: entry for weight, entry in entries.items() if any(x is not None for x in entry.values())}
        arrays = {
            name: self._array(weight, entry, key)
            for weight, entry in given.items()
            for key, name in self._variables[weight].items()
        }
        for weight, keys in self._scale.items():
            # torch's load_state_dict casts state to the weight's type, in which a large factor is infinite.
            known = {name: entries[weight][key] for key, name in keys.items() if key in entries[weight]}
            arrays |= {name: value.nan_to_num().float().numpy() for name, value in known.items()}
        # torch's SGD counts no steps, and has a velocity only after its first.
        steps = max((int(entry.get("step", 1)) for entry in given.values()), default=0)
        if given:
            logger.debug("Writing optimiser state tensors from host to IPU.")
        with as_poptorch_errors():
            self._training.restart(arrays, steps)
        self._entries, self._steps = entries, steps
        self.mirror.mark_stale(tensor for weight in entries for tensor in self._add_placeholders(weight))

    @torch.inference_mode(False)
    def _add_placeholders(self, weight: str) -> list[torch.Tensor]:
        """NumPy's zeros take no memory until they are used."""
        shapes = dict.fromkeys(self._variables[weight], tuple(self._parameters[weight].shape))
        shapes |= dict.fromkeys(["step", *self._scale.get(weight, ())], ())
        placeholders = {key: torch.from_numpy(np.zeros(shape, np.float32)) for key, shape in shapes.items()}
        self._entries[weight] |= placeholders
        return list(placeholders.values())

    def _array(self, weight: str, entry: Mapping[str, Any], key: str) -> np.ndarray:
        shape = self._parameters[weight].shape
        if not isinstance(entry.get(key), torch.Tensor) or entry[key].shape != shape:
            raise Error(
                f"The optimizer's state for '{weight}' lacks '{key}' of shape {list(shape)}. It comes from another "
                "model, or from an optimizer with other settings."
            )
        array, groups = entry[key].detach().float().numpy(), self._replica_groups.get(weight)
        return groups.by_replica(array) if groups else array

    def _download(self) -> None:
        logger.debug("Writing optimiser state tensors from IPU to host.")
        for weight, variables in self._variables.items():
            entry, groups = self._entries[weight], self._replica_groups.get(weight)
            entry["step"].fill_(self._steps)
            for key, name in variables.items():
                array = self._training.read_unscaled(name, by_replica=bool(groups))
                entry[key].data = torch.from_numpy(groups.by_group(array) if groups else array)
            for key, name in self._scale.get(weight, {}).items():
                entry[key].data = torch.from_numpy(self._training.read_unscaled(name))
