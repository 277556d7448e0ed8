"""While a module is captured, traced tensors stand in for its parameters and buffers."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from poptorch import _trees
from poptorch._captured import module_state
from poptorch.errors import Error

_REQUIRES_GRAD = torch.Tensor.requires_grad.__get__  # type: ignore[attr-defined]


class StandIns(TorchFunctionMode):
    """As a mode, it catches the weights that `forward` reaches by another way, such as a list or a closure."""

    def __init__(self, module: torch.nn.Module, traced: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self._module = module
        self._by_id = {id(tensor): traced[name] for name, tensor in module_state(module).items()}
        self._requires_grad = {id(traced[name]): x.requires_grad for name, x in module.named_parameters()}
        for name, _ in module.named_parameters():
            vars(traced[name])["_is_param"] = True  # How torch makes other tensors instances of Parameter.

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func == _REQUIRES_GRAD and self._requires_grad.get(id(self.traced(args[0]))):
            return True
        return func(*map(self.traced, args), **{key: self.traced(value) for key, value in (kwargs or {}).items()})

    def traced(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self.traced, value))
        return self._by_id.get(id(value), value)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        places = [
            (f"{path}.{key}".removeprefix("."), store, key, self.traced(tensor))
            for path, part in self._module.named_modules()
            for store in (part._parameters, part._buffers)
            for key, tensor in store.items()
            if tensor is not None
        ]
        with _tensors_restored(self._module), self:
            for _, store, key, traced in places:
                store[key] = traced
            yield
            for name, store, key, traced in places:
                if store.get(key) is not traced:
                    raise Error(_replaced_message(name, store.get(key)))


def _replaced_message(name: str, replacement: Any) -> str:
    if replacement is None:
        return f"Buffer {name} is removed from the model when calling the forward method."
    return (
        f"Buffer {name} is reassigned within the forward method. This is not supported in PopTorch. "
        f"Consider using self.{name}.copy_(src) to copy data from a source tensor."
    )


@contextlib.contextmanager
def _tensors_restored(model: torch.nn.Module) -> Iterator[None]:
    """Tensors that `forward` stores on a module hold no values, and would break its next run in plain torch."""
    weights: list[dict[str, Any]] = [store for part in model.modules() for store in (part._parameters, part._buffers)]
    attributes = [vars(part) for part in model.modules()]
    old_weights, old_attributes = list(map(dict, weights)), list(map(dict, attributes))
    try:
        yield
    finally:
        for store, old in zip(weights, old_weights, strict=True):
            store.clear()
            store.update(old)
        for store, old in zip(attributes, old_attributes, strict=True):
            for key, value in list(store.items()):
                if value is not old.get(key) and _trees.flatten(value)[1]:
                    if key in old:
                        store[key] = old[key]
                    else:
                        del store[key]
