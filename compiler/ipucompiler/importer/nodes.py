"""An ONNX node as its converter sees it, and the table of converters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx

from ipucompiler.builder import Builder
from ipucompiler.graph import Tensor
from ipucompiler.ops.registry import import_modules

if TYPE_CHECKING:
    from ipucompiler.importer.graphs import Importer


@dataclass
class Node:
    proto: onnx.NodeProto
    opset: int
    inputs: list[Tensor]
    """Those that are present. Use `input` where one may be left out."""
    slots: list[Tensor | None]
    importer: Importer

    @property
    def type(self) -> str:
        return self.proto.op_type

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

_CONVERTERS: dict[tuple[str, str], Converter] = {}


def converter(*op_types: str, domain: str = "") -> Callable[[Converter], Converter]:
    def register(function: Converter) -> Converter:
        _CONVERTERS.update({(domain, op_type): function for op_type in op_types})
        return function

    return register


@cache
def converters() -> dict[tuple[str, str], Converter]:
    import_modules("ipucompiler.importer")
    return _CONVERTERS
