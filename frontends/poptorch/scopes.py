"""Annotations that cover a stretch of a model: blocks, name scopes and the like. In plain torch they do nothing."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch

from poptorch._tracing import Context, current_trace
from poptorch.enums import MultiConvPlanType
from poptorch.errors import ArgumentTypeError, Error, require
from poptorch.ops import checked_proportion


class Block(contextlib.ContextDecorator):
    """The ops inside belong to one block. Blocks with the same `user_id` are the same block."""

    def __init__(self, user_id: str | None = None, ipu_id: int | None = None) -> None:
        self._user_id, self._ipu_id = user_id, ipu_id

    @staticmethod
    def useAutoId() -> None:
        """Blocks without an id are numbered from "0" on, starting here."""
        if trace := current_trace():
            trace.unnamed_blocks = 0

    @staticmethod
    def start(user_id: str | None = None, ipu_id: int | None = None) -> None:
        """Starts a block that lasts until the next one."""
        if trace := current_trace():
            trace.begin_block(user_id, ipu_id)

    def __enter__(self) -> None:
        self.start(self._user_id, self._ipu_id)

    def __exit__(self, *exception: object) -> None:
        if trace := current_trace():
            trace.change(location=None)


def BlockFunction(user_id: str | None = None, ipu_id: int | None = None) -> Callable[..., Any]:
    """A decorator: the function's ops belong to one block."""
    return Block(user_id, ipu_id)


class _BlockHook:
    def __init__(self, user_id: str | None, ipu_id: int | None) -> None:
        self.user_id, self.ipu_id = user_id, ipu_id

    def __call__(self, module: torch.nn.Module, args: Any) -> None:
        Block.start(self.user_id, self.ipu_id)

    def __repr__(self) -> str:
        return f"BeginBlock(user_id={self.user_id}, ipu_id={self.ipu_id})"


def _block_hooks(module: torch.nn.Module) -> list[int]:
    return [key for key, hook in module._forward_pre_hooks.items() if isinstance(hook, _BlockHook)]


def BeginBlock(
    layer_to_call: torch.nn.Module, user_id: str | None = None, ipu_id: int | None = None
) -> torch.nn.Module:
    """Starts a block at this module, and returns the module. The block lasts until the next one starts."""
    if not isinstance(layer_to_call, torch.nn.Module):
        raise Error("module is not an instance of torch.nn.Module. For a function, use poptorch.BlockFunction.")
    if _block_hooks(layer_to_call):
        raise Error("module has already been assigned to a block. Call poptorch.removeBlocks on it first.")
    layer_to_call.register_forward_pre_hook(_BlockHook(user_id, ipu_id))
    return layer_to_call


def removeBlocks(module: torch.nn.Module) -> None:
    """Undoes `BeginBlock` on a module and on all its submodules."""
    for submodule in module.modules():
        for key in _block_hooks(submodule):
            del submodule._forward_pre_hooks[key]


def module_repr(module: torch.nn.Module) -> str:
    """The module's `repr`, with the blocks that `BeginBlock` has added."""

    def labelled(original: torch.nn.Module) -> torch.nn.Module:
        blocks = "".join(f"{original._forward_pre_hooks[key]} " for key in _block_hooks(original))
        stand_in = torch.nn.Module()
        vars(stand_in).update(_get_name=lambda: blocks + original._get_name(), extra_repr=original.extra_repr)
        stand_in._modules.update({name: labelled(child) for name, child in original.named_children()})
        return stand_in

    return repr(labelled(module))


class _Scope:
    """Changes some fields of the context for the ops inside."""

    def __init__(self) -> None:
        self._entered: list[contextlib.AbstractContextManager[None]] = []

    def _fields(self, outer: Context) -> dict[str, Any]:
        raise NotImplementedError

    def __enter__(self) -> Self:
        if trace := current_trace():
            self._entered.append(trace.changed(**self._fields(trace.context)))
            self._entered[-1].__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._entered:
            self._entered.pop().__exit__(None, None, None)


class NameScope(_Scope):
    """Puts `name/` in front of the names of the ops inside."""

    def __init__(self, name: str) -> None:
        super().__init__()
        if not isinstance(name, str):
            raise ArgumentTypeError(f"NameScope takes a string, not {name!r}.")
        self.name = name

    def _fields(self, outer: Context) -> dict[str, Any]:
        return {"scopes": (*outer.scopes, self.name)}


class Attribute(_Scope):
    """Gives the ONNX nodes inside attributes: each keyword maps to a dict, which is stored as `key:value` strings."""

    def __init__(self, **kwargs: Mapping[str, Any]) -> None:
        super().__init__()
        self._attributes = tuple(
            (name, f"{key}:{value}") for name, entries in kwargs.items() for key, value in entries.items()
        )

    def _fields(self, outer: Context) -> dict[str, Any]:
        return {"attributes": outer.attributes + self._attributes}


class MultiConv(_Scope):
    """Gives the convolutions inside their own proportions and partials. They are simulated one after another."""

    def __init__(self) -> None:
        super().__init__()
        self.proportions: float | list[float] | None = None
        self.partials: str | list[str] | None = None
        self.without_effect: list[str] = []

    def availableMemoryProportions(self, value: float | Sequence[float]) -> Self:
        self.proportions = _one_or_each(checked_proportion, value)
        return self

    def partialsTypes(self, value: torch.dtype | Sequence[torch.dtype]) -> Self:
        def name(dtype: torch.dtype) -> str:
            require(dtype in (torch.float, torch.half), "Invalid partials types. Expecting torch.float or torch.half")
            return "half" if dtype == torch.half else "float"

        self.partials = _one_or_each(name, value)
        return self

    def planType(self, value: MultiConvPlanType) -> Self:
        require(isinstance(value, MultiConvPlanType), f"Invalid planType {value!r}: use a poptorch.MultiConvPlanType.")
        return self._in_vain("planType")

    def perConvReservedTiles(self, value: int) -> Self:
        require(isinstance(value, int), f"Invalid perConvReservedTiles {value!r}: use a whole number.")
        return self._in_vain("perConvReservedTiles")

    def cycleBackOff(self, value: float) -> Self:
        require(isinstance(value, int | float), f"Invalid cycleBackOff {value!r}: use a number.")
        return self._in_vain("cycleBackOff")

    def enableConvDithering(self, value: bool | Sequence[bool]) -> Self:
        return self._in_vain("enableConvDithering")

    def _in_vain(self, setter: str) -> Self:
        self.without_effect.append(f"MultiConv.{setter}")
        return self

    def _fields(self, outer: Context) -> dict[str, Any]:
        if outer.multi_conv is not None:
            raise Error("Nested poptorch.MultiConv is not supported.")
        return {"multi_conv": self}


def _one_or_each(convert: Callable[[Any], Any], value: Any) -> Any:
    return [convert(item) for item in value] if isinstance(value, list | tuple) else convert(value)
