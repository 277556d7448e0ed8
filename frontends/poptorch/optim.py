"""torch's optimisers with PopTorch's further settings."""

import copy
import inspect
import math
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch

from poptorch._logging import logger
from poptorch.errors import ArgumentTypeError, OptimizerStateError, require


class VariableAttributes:
    """Which settings may change after compilation. Those that the script did not give start as constants."""

    def __init__(self, variable: Iterable[str], allowed: Iterable[str]) -> None:
        self._allowed = set(allowed)
        self._variable = set(variable) & self._allowed

    def isConstant(self, attr: str) -> bool:
        return attr not in self._variable

    def markAsConstant(self, attr: str) -> None:
        self._variable.discard(self._known(attr))

    def markAsVariable(self, attr: str) -> None:
        self._variable.add(self._known(attr))

    def _known(self, attr: str) -> str:
        require(attr in self._allowed, f"Unknown attribute {attr}, allowed values: {sorted(self._allowed)}")
        return attr


OWN_DEFAULTS: dict[str, Any] = {
    "loss_scaling": 1.0,
    "max_grad_norm": math.inf,
    "bias_correction": True,
    "use_combined_accum": False,
    "use_tf_variant": False,
    "accum_type": torch.float32,
    "velocity_accum_type": torch.float32,
    "first_order_momentum_accum_type": torch.float32,
    "second_order_momentum_accum_type": torch.float32,
}
"""PopTorch's settings for a whole optimiser. They are its attributes."""

_TYPES = "accum_type first_order_momentum_accum_type second_order_momentum_accum_type"


class Optimizer(torch.optim.Optimizer):
    """A subclass names its parameters in order. Each defaults to None, which stands for its usual value."""

    loss_scaling: float
    bias_correction: bool
    use_combined_accum: bool
    _PARAMETERS: ClassVar[inspect.Signature]
    _GROUP_DEFAULTS: ClassVar[dict[str, Any]] = {}
    """The settings of each parameter group that torch's class lacks."""

    def __init_subclass__(cls, parameters: str = "") -> None:
        if parameters:
            kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
            optional = (inspect.Parameter(name, kind, default=None) for name in parameters.split())
            cls._PARAMETERS = inspect.Signature([inspect.Parameter("params", kind), *optional])

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        try:
            arguments = self._PARAMETERS.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise ArgumentTypeError(f"{type(self).__name__}{self._PARAMETERS} {error}.") from None
        given = {name: value for name, value in arguments.items() if value is not None}
        own = {name: given.get(name, OWN_DEFAULTS[name]) for name in self._own_settings()}
        for name in (name for name in own if name.endswith("accum_type")):
            require(
                own[name] in (torch.half, torch.float),
                f"Accumulation types must be either torch.float32 or torch.float16, but {name} is {own[name]}.",
            )
        further = {name: given.get(name, default) for name, default in self._GROUP_DEFAULTS.items()}
        self._init_torch({name: value for name, value in given.items() if name not in own | further})
        self.defaults |= further
        for group in self.param_groups:
            group |= further | group
        vars(self).update(own)
        self.variable_attrs = VariableAttributes(given, [*self.defaults, "loss_scaling"])
        self._weight_names: dict[int, str] = {}  # By position among the groups' parameters, once compiled.

    def _init_torch(self, arguments: dict[str, Any]) -> None:
        super().__init__(**arguments)

    @classmethod
    def _own_settings(cls) -> list[str]:
        return [name for name in cls._PARAMETERS.parameters if name in OWN_DEFAULTS]

    def __getstate__(self) -> dict[str, Any]:
        names = (*self._own_settings(), "variable_attrs", "_weight_names")
        return super().__getstate__() | {name: getattr(self, name) for name in names}

    def __repr__(self) -> str:
        own = "".join(f"{name}: {getattr(self, name)}\n" for name in self._own_settings())
        return f"{super().__repr__()[:-1]}{own})"

    def state_dict(self) -> dict[str, Any]:
        """A snapshot in torch's form. `ipu_state` holds the same tensors by name, and `ipu_param` the loss scaling."""
        saved = super().state_dict()
        if not self._weight_names:
            return saved | {"ipu_state": None, "ipu_param": None}
        state, names = copy.deepcopy(saved["state"]), dict(self._weight_names)
        return saved | {
            "state": state,
            "ipu_names": names,
            "ipu_state": {name: state[index][key] for name, index, key in _named_state(state, names)},
            "ipu_param": {"lossScaling_FLOAT": torch.tensor(float(self.loss_scaling), dtype=torch.float64)},
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not state_dict:
            raise OptimizerStateError("Cannot load optimizer state dictionary because it is empty.")
        if not {"ipu_state", "ipu_param"} <= state_dict.keys():
            raise OptimizerStateError(
                "Only IPU optimizer states can be loaded onto the IPU. Load this one into a torch.optim optimizer."
            )
        super().load_state_dict(state_dict)
        if state_dict["ipu_param"]:
            self.loss_scaling = float(state_dict["ipu_param"]["lossScaling_FLOAT"])
        # torch has cast the state to the type of the weights, and half would lose it.
        weights = [weight for group in self.param_groups for weight in group["params"]]
        self._weight_names = dict(state_dict.get("ipu_names", self._weight_names))
        for name, index, key in _named_state(state_dict["state"], state_dict.get("ipu_names", {})):
            self.state[weights[index]][key] = state_dict["ipu_state"][name].clone()


def _named_state(state: dict[int, dict[str, Any]], names: dict[int, str]) -> list[tuple[str, int, str]]:
    return [(f"{key}___{name}", index, key) for index, name in names.items() for key in state.get(index, ())]


class SGD(
    Optimizer,
    torch.optim.SGD,
    parameters="lr momentum dampening weight_decay nesterov maximize foreach differentiable loss_scaling "
    "velocity_scaling use_combined_accum accum_type velocity_accum_type max_grad_norm",
):
    _GROUP_DEFAULTS: ClassVar[dict[str, Any]] = {"velocity_scaling": 1.0}

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not (self.use_combined_accum or self.variable_attrs.isConstant("velocity_scaling")):
            logger.warning("velocity_scaling value ignored when use_combined_accum is False: loss_scaling is used.")


class Adam(
    Optimizer,
    torch.optim.Adam,
    parameters="lr betas eps weight_decay amsgrad foreach maximize capturable differentiable fused loss_scaling "
    f"{_TYPES} max_grad_norm",
):
    pass


class AdamW(
    Optimizer,
    torch.optim.AdamW,
    parameters="lr betas eps weight_decay amsgrad maximize foreach capturable differentiable fused loss_scaling "
    f"bias_correction {_TYPES} max_grad_norm",
):
    pass


class RMSprop(
    Optimizer,
    torch.optim.RMSprop,
    parameters="lr alpha eps weight_decay momentum centered foreach maximize differentiable loss_scaling "
    f"{_TYPES} use_tf_variant",
):
    pass


class LAMB(Optimizer, parameters=f"lr betas eps weight_decay bias_correction loss_scaling max_weight_norm {_TYPES}"):
    """You et al. (2020). torch has no LAMB, so its step on the CPU is here too."""

    _GROUP_DEFAULTS: ClassVar[dict[str, Any]] = {
        "lr": 1e-3,
        "betas": (0.9, 0.999),
        "eps": 1e-8,
        "weight_decay": 1e-2,
        "max_weight_norm": 65500.0,
    }

    def _init_torch(self, arguments: dict[str, Any]) -> None:
        super()._init_torch(arguments | {"defaults": {}})

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        loss = closure() if closure else None
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                self._update(weight.data, weight.grad, self.state[weight], group)
        return loss

    def _update(self, weight: torch.Tensor, gradient: torch.Tensor, state: Any, group: dict[str, Any]) -> None:
        step = state["step"] = state.get("step", torch.tensor(0.0)) + 1
        moments = []
        for key, beta, value in zip(("exp_avg", "exp_avg_sq"), group["betas"], (gradient, gradient**2), strict=True):
            state[key] = beta * state.get(key, 0) + (1 - beta) * value
            moments.append(state[key] / (1 - beta**step) if self.bias_correction else state[key])
        direction = moments[0] / (moments[1].sqrt() + group["eps"]) + group["weight_decay"] * weight
        weight_norm, direction_norm = weight.norm().clamp(max=group["max_weight_norm"]), direction.norm()
        trust = weight_norm / direction_norm if weight_norm and direction_norm else 1
        weight -= group["lr"] * trust * direction
