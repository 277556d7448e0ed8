"""torch's optimisers with PopTorch's further settings. They step on the CPU; the device does not train."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import torch

from poptorch.errors import not_supported, require

Params = Iterable[torch.Tensor] | Iterable[dict[str, Any]]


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


class Optimizer(torch.optim.Optimizer):
    """Splits a constructor's arguments into torch's, further ones for each group, and those of the whole optimiser."""

    _GROUP_SETTINGS: ClassVar[dict[str, Any]] = {}
    _OWN_SETTINGS: ClassVar[dict[str, Any]] = {}

    def _configure(self, torch_init: Callable[..., None], arguments: Mapping[str, Any]) -> None:
        given = {name: value for name, value in arguments.items() if value is not None and name != "self"}
        own = {name: given.get(name, default) for name, default in self._OWN_SETTINGS.items()}
        for name, value in own.items():
            if name.endswith("accum_type"):
                require(value in (torch.half, torch.float), f"{name} must be set to torch.float16 or torch.float32")
        further = {name: given.get(name, default) for name, default in self._GROUP_SETTINGS.items()}
        torch_init(self, **{name: value for name, value in given.items() if name not in own | further})
        self.defaults |= further
        for group in self.param_groups:
            group |= further | group
        vars(self).update(own)
        self.variable_attrs = VariableAttributes(given, [*self.defaults, "loss_scaling"])

    def __getstate__(self) -> dict[str, Any]:
        names = (*self._OWN_SETTINGS, "variable_attrs")
        return super().__getstate__() | {name: getattr(self, name) for name in names}


_MOMENTS = {
    "loss_scaling": 1.0,
    "accum_type": torch.float32,
    "first_order_momentum_accum_type": torch.float32,
    "second_order_momentum_accum_type": torch.float32,
}


class SGD(Optimizer, torch.optim.SGD):
    _GROUP_SETTINGS: ClassVar[dict[str, Any]] = {"velocity_scaling": 1.0}
    _OWN_SETTINGS: ClassVar[dict[str, Any]] = {
        "loss_scaling": 1.0,
        "use_combined_accum": False,
        "accum_type": torch.float32,
        "velocity_accum_type": torch.float32,
        "max_grad_norm": float("inf"),
    }

    def __init__(
        self,
        params: Params,
        lr: float,
        momentum: float | None = None,
        dampening: float | None = None,
        weight_decay: float | None = None,
        nesterov: bool | None = None,
        maximize: bool | None = None,
        foreach: bool | None = None,
        differentiable: bool | None = None,
        loss_scaling: float | None = None,
        velocity_scaling: float | None = None,
        use_combined_accum: bool | None = None,
        accum_type: torch.dtype | None = None,
        velocity_accum_type: torch.dtype | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        self._configure(torch.optim.SGD.__init__, locals())


class Adam(Optimizer, torch.optim.Adam):
    _OWN_SETTINGS: ClassVar[dict[str, Any]] = _MOMENTS | {"max_grad_norm": float("inf")}

    def __init__(
        self,
        params: Params,
        lr: float | None = None,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        amsgrad: bool | None = None,
        foreach: bool | None = None,
        maximize: bool | None = None,
        capturable: bool | None = None,
        differentiable: bool | None = None,
        fused: bool | None = None,
        loss_scaling: float | None = None,
        accum_type: torch.dtype | None = None,
        first_order_momentum_accum_type: torch.dtype | None = None,
        second_order_momentum_accum_type: torch.dtype | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        self._configure(torch.optim.Adam.__init__, locals())


class AdamW(Optimizer, torch.optim.AdamW):
    _GROUP_SETTINGS: ClassVar[dict[str, Any]] = {"bias_correction": True}
    _OWN_SETTINGS: ClassVar[dict[str, Any]] = Adam._OWN_SETTINGS

    def __init__(
        self,
        params: Params,
        lr: float | None = None,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        amsgrad: bool | None = None,
        maximize: bool | None = None,
        foreach: bool | None = None,
        capturable: bool | None = None,
        differentiable: bool | None = None,
        fused: bool | None = None,
        loss_scaling: float | None = None,
        bias_correction: bool | None = None,
        accum_type: torch.dtype | None = None,
        first_order_momentum_accum_type: torch.dtype | None = None,
        second_order_momentum_accum_type: torch.dtype | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        self._configure(torch.optim.AdamW.__init__, locals())


class RMSprop(Optimizer, torch.optim.RMSprop):
    _OWN_SETTINGS: ClassVar[dict[str, Any]] = _MOMENTS | {"use_tf_variant": False}

    def __init__(
        self,
        params: Params,
        lr: float | None = None,
        alpha: float | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        momentum: float | None = None,
        centered: bool | None = None,
        foreach: bool | None = None,
        maximize: bool | None = None,
        differentiable: bool | None = None,
        loss_scaling: float | None = None,
        accum_type: torch.dtype | None = None,
        first_order_momentum_accum_type: torch.dtype | None = None,
        second_order_momentum_accum_type: torch.dtype | None = None,
        use_tf_variant: bool | None = None,
    ) -> None:
        self._configure(torch.optim.RMSprop.__init__, locals())


class LAMB(Optimizer):
    """torch has no LAMB, so this one holds settings and cannot step."""

    _GROUP_SETTINGS: ClassVar[dict[str, Any]] = {
        "lr": 1e-3,
        "betas": (0.9, 0.999),
        "eps": 1e-8,
        "weight_decay": 1e-2,
        "bias_correction": True,
        "max_weight_norm": 65500.0,
    }
    _OWN_SETTINGS: ClassVar[dict[str, Any]] = _MOMENTS

    def __init__(
        self,
        params: Params,
        lr: float | None = None,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        bias_correction: bool | None = None,
        loss_scaling: float | None = None,
        max_weight_norm: float | None = None,
        accum_type: torch.dtype | None = None,
        first_order_momentum_accum_type: torch.dtype | None = None,
        second_order_momentum_accum_type: torch.dtype | None = None,
    ) -> None:
        self._configure(lambda self, params: torch.optim.Optimizer.__init__(self, params, {}), locals())

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        raise not_supported("poptorch.optim.LAMB.step", "training")
