"""An ONNX node as its converter sees it, and the table of converters."""

from __future__ import annotations

from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import onnx

from ipucompiler.builder import Builder
from ipucompiler.formats import BOOL
from ipucompiler.graph import Tensor
from ipucompiler.ops.registry import import_modules

if TYPE_CHECKING:
    from ipucompiler.importer.graphs import Importer

Scope = MutableMapping[str, Tensor]

_DELEGATE_OPSET = 23


@dataclass(eq=False)
class TensorList(Tensor):
    """A sequence, or an optional with one item or none. It exists only during import: ops see its items."""

    name: str = ""
    shape: tuple[int, ...] = ()
    dtype: np.dtype = BOOL
    items: list[Tensor] = field(default_factory=list)


TAKE_LISTS = {"Identity", "If", "Loop"}
"""The ops whose inputs may be a TensorList."""


@dataclass
class Node:
    proto: onnx.NodeProto
    opset: int
    inputs: list[Tensor]
    """Those that are present. Use `input` where one may be left out."""
    slots: list[Tensor | None]
    importer: Importer
    scope: Scope
    """The tensors that the node and its subgraphs can name."""

    @property
    def type(self) -> str:
        return self.proto.op_type

    @property
    def domain(self) -> str:
        return domain_of(self.proto.domain)

    @cached_property
    def attrs(self) -> dict[str, Any]:
        return {
            attribute.name: _decoded(onnx.helper.get_attribute_value(attribute)) for attribute in self.proto.attribute
        }

    def attr(self, name: str, default: Any = None) -> Any:
        return self.attrs.get(name, default)

    def input(self, index: int) -> Tensor | None:
        return self.slots[index] if index < len(self.slots) else None

    def wants(self, output: int) -> bool:
        return output < len(self.proto.output) and bool(self.proto.output[output])

    def value(self, index: int) -> np.ndarray | None:
        """An input's value, which must be known at compile time."""
        tensor = self.input(index)
        return self.importer.value(tensor) if tensor else None

    def setting(self, name: str, index: int, default: Any = None) -> Any:
        """A list or number that older opsets give as an attribute, and newer ones as an input."""
        value = self.value(index)
        return self.attr(name, default) if value is None else value.tolist()

    def axis(self, default: int, rank: int | None = None) -> int:
        return checked_axis(self.attr("axis", default), self.inputs[0].rank if rank is None else rank)


def as_onnx(b: Builder, node: Node, op_type: str, *slots: Tensor | None, outputs: int = 1, **attrs: Any) -> list[Any]:
    """The results of ONNX's op of this name, as a part of `node`."""
    names = [f"in{index}" if tensor else "" for index, tensor in enumerate(slots)]
    proto = onnx.helper.make_node(op_type, names, [f"out{index}" for index in range(outputs)], **attrs)
    part = replace(node, proto=proto, opset=_DELEGATE_OPSET, inputs=[x for x in slots if x], slots=list(slots))
    return list(node.importer.convert(b, part))


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def checked_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for {rank} dimensions")
    return axis % rank


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return [_decoded(item) for item in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


Converter = Callable[[Builder, Node], Tensor | Sequence[Tensor | None]]
"""Raises ValueError if the node breaks the op's rules."""

_C = TypeVar("_C", bound=Converter)
_CONVERTERS: dict[tuple[str, str], Converter] = {}


def converter(*op_types: str, domain: str = "") -> Callable[[_C], _C]:
    def register(function: _C) -> _C:
        _CONVERTERS.update({(domain, op_type): function for op_type in op_types})
        return function

    return register


@cache
def converters() -> dict[tuple[str, str], Converter]:
    import_modules("ipucompiler.importer")
    return _CONVERTERS
