"""Keeps a compiled training step in line with the script's optimiser."""

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch

from poptorch import _hyperparameters as read
from poptorch import optim
from poptorch._logging import logger
from poptorch._optimizer_record import OptimizerRecord
from poptorch._optimizer_state import OptimizerState
from poptorch._replica_groups import ReplicaGroups
from poptorch.errors import Error, as_poptorch_errors, require
from poptorch.options import Options

if TYPE_CHECKING:
    from ipusim.training import TrainingState

_STRUCTURAL = [name for name in optim.OWN_DEFAULTS if name not in ("loss_scaling", "max_grad_norm")]
_FROM_SCHEDULERS = {"step", "initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "param_names"}


class Trainer:
    """Trains the parameters that the optimiser holds and that require a gradient. `attach` follows the compilation."""

    def __init__(self, optimizer: torch.optim.Optimizer, module: torch.nn.Module, options: Options) -> None:
        self.optimizer = optimizer
        self._module = module
        self._say = functools.cache(logger.debug if options.relax_optimizer_checks else logger.warning)
        self._kind = read.kind_of(optimizer)
        self._structure = {name: read.own_setting(optimizer, name) for name in _STRUCTURAL}
        trainable = {name: tensor for name, tensor in module.named_parameters() if tensor.requires_grad}
        groups = read.trained_groups(optimizer, trainable)
        self.parameters = {name: trainable[name] for names in groups for name in names}
        if not self.parameters:
            raise Error("There is nothing to train: the optimizer holds no parameter of the model that requires_grad.")
        self._constants = {
            weight: {name: value for name, value in settings.items() if read.is_constant(optimizer, name, value)}
            for weight, settings in read.settings_by_weight(optimizer, groups).items()
        }
        self._expected = {*vars(optimizer), *optim.OWN_DEFAULTS, "variable_attrs", *_FROM_SCHEDULERS}
        self._expected_in_groups = {*optimizer.defaults, *_FROM_SCHEDULERS}.union(*optimizer.param_groups)
        self.settings = read.fixed_settings(optimizer) | read.hyperparameters(optimizer, groups)
        self.settings["weights"] = list(self.parameters)

    def attach(self, training: "TrainingState", replica_groups: Mapping[str, ReplicaGroups]) -> None:
        self._training = training
        self.state = OptimizerState(training, self.optimizer, self.parameters, replica_groups)
        self._adopt(self.optimizer)

    def set_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Takes all of its settings, or after an error none."""
        groups = read.trained_groups(optimizer, self.parameters)
        self._check_kind(optimizer)
        self._check_weights(optimizer, groups)
        self._check_constants(optimizer, groups)
        self._report_unknown_attributes(optimizer)
        with as_poptorch_errors():
            self._training.set(**read.hyperparameters(optimizer, groups))
        self.state.follow(optimizer)
        self._adopt(optimizer)

    def _adopt(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer, self._groups = optimizer, optimizer.param_groups
        self._rates = self._learning_rates()
        vars(optimizer)["_opt_called"] = True  # Or schedulers warn that `step` has not been called.
        if isinstance(optimizer, optim.Optimizer):
            names = {id(tensor): name for name, tensor in self.parameters.items()}
            members = (member for group in optimizer.param_groups for member in group["params"])
            optimizer._weight_names = {at: names[id(x)] for at, x in enumerate(members) if id(x) in names}
        for index, group in enumerate(self._training.settings.groups):
            logger.debug("Updated group %d optimizer with %s: %s", index, self._kind, group.given())

    def _learning_rates(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def before_call(self) -> None:
        if self.optimizer.param_groups is not self._groups:  # load_state_dict has replaced them.
            self.set_optimizer(self.optimizer)
        elif self._learning_rates() != self._rates:
            self._say("The learning rate has changed on the host. The device keeps the old one until setOptimizer().")
        self.state.send()

    def record(self) -> OptimizerRecord:
        return OptimizerRecord.of(self.optimizer, self.parameters)

    def _check_kind(self, optimizer: torch.optim.Optimizer) -> None:
        if (kind := read.kind_of(optimizer)) != self._kind:
            raise _needs_compiling(f"The type of the optimizer cannot change from {self._kind} to {kind}")
        for name, before in self._structure.items():
            if (after := read.own_setting(optimizer, name)) != before:
                raise _needs_compiling(f"The optimizer's {name} cannot change from {before} to {after}")

    def _check_weights(self, optimizer: torch.optim.Optimizer, groups: list[list[str]]) -> None:
        held = {name for names in groups for name in names}
        if odd := [name for name in self.parameters if name not in held]:
            raise _needs_compiling(f"The new optimizer lacks '{odd[0]}', and the trained parameters cannot change")
        members = {id(member) for group in optimizer.param_groups for member in group["params"] if member.requires_grad}
        if added := members - set(map(id, self.parameters.values())):
            for name in (name for name, tensor in self._module.named_parameters() if id(tensor) in added):
                raise _needs_compiling(f"The new optimizer adds '{name}', and the trained parameters cannot change")

    def _check_constants(self, optimizer: torch.optim.Optimizer, groups: list[list[str]]) -> None:
        for weight, settings in read.settings_by_weight(optimizer, groups).items():
            for name, value in self._constants[weight].items():
                require(
                    settings.get(name) in (value, None),
                    f"The optimizer's {name} was compiled as the constant {value}, and cannot change to "
                    f"{settings.get(name)}. Use an optimizer of poptorch.optim, and before the first call give it "
                    f"{name}, or call its variable_attrs.markAsVariable('{name}').",
                )

    def _report_unknown_attributes(self, optimizer: torch.optim.Optimizer) -> None:
        public = (name for name in vars(optimizer) if not name.startswith("_"))
        unknown = {"optimizer": [name for name in public if name not in self._expected]}
        for index, group in enumerate(optimizer.param_groups):
            known = self._expected_in_groups | optimizer.defaults.keys()
            unknown[f"group {index}"] = [name for name in group if name not in known]
        for place, names in unknown.items():
            if names:
                self._say(f"Ignoring unexpected {place} attribute in {self._kind.upper()} optimizer: {names}")


def _needs_compiling(what: str) -> Error:
    return Error(f"{what} once the model is compiled. Call destroy() first, or make a new trainingModel.")
