"""Nested arguments and results: their tensors in a flat list, and the structure that puts them back."""

import abc
import collections
import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch

from poptorch.errors import Error, require

_MAX_DEPTH = 64


class ICustomArgParser(abc.ABC):
    """Tells PopTorch where the tensors are in an argument of a user's own type."""

    @abc.abstractmethod
    def yieldTensors(self, struct: Any) -> Iterable[torch.Tensor]:
        """Yields each tensor in `struct`."""

    @abc.abstractmethod
    def reconstruct(self, original_structure: Any, tensor_iterator: Iterator[torch.Tensor]) -> Any:
        """A structure like the original, with its tensors taken from the iterator, in the same order."""


_parsers: dict[type, ICustomArgParser] = {}


def registerCustomArgParser(arg_data_type: type, arg_parser: ICustomArgParser) -> None:
    require(isinstance(arg_parser, ICustomArgParser), "arg_parser must inherit from poptorch.ICustomArgParser.")
    _parsers[arg_data_type] = arg_parser


@dataclass(frozen=True)
class TensorLeaf:
    shape: torch.Size
    dtype: torch.dtype


@dataclass(frozen=True)
class Constant:
    """Anything without tensors. It is compiled into the graph."""

    value: Any
    type_name: str


@dataclass(frozen=True)
class Branch:
    type_name: str
    children: dict[Any, "Tree"]
    build: Callable[[dict[Any, Any]], Any]
    """Makes the container from its children's values."""
    fields: tuple[str, ...] | None = None
    """A named tuple's fields, and none for other sequences. None for containers with keys."""


Tree = TensorLeaf | Constant | Branch


def flatten(value: Any) -> tuple[Tree, list[torch.Tensor]]:
    tensors: list[torch.Tensor] = []
    return _flatten(value, tensors, ()), tensors


def _flatten(value: Any, tensors: list[torch.Tensor], parents: tuple[int, ...]) -> Tree:
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return TensorLeaf(value.shape, value.dtype)
    if len(parents) > _MAX_DEPTH:
        raise Error(f"Arguments and results may be nested at most {_MAX_DEPTH} deep.")
    if id(value) in parents or not (opened := _open(value)):
        return Constant(value, str(type(value)))
    items, build = opened
    count_before = len(tensors)
    children = {key: _flatten(item, tensors, (*parents, id(value))) for key, item in items.items()}
    if len(tensors) == count_before and not isinstance(value, tuple | list | dict):
        return Constant(value, str(type(value)))
    fields = getattr(value, "_fields", ()) if isinstance(value, tuple | list) else None
    return Branch(str(type(value)), children, build, fields)


def _open(value: Any) -> tuple[Mapping[Any, Any], Callable[[dict[Any, Any]], Any]] | None:
    """A container's items, and a function that builds one like it."""
    kind = type(value)
    if parser := _parsers.get(kind):
        return dict(enumerate(parser.yieldTensors(value))), lambda new: parser.reconstruct(value, iter(new.values()))
    if isinstance(value, tuple | list):
        make = getattr(kind, "_make", kind)
        return dict(enumerate(value)), lambda new: make(list(new.values()))
    if isinstance(value, dict):
        return value, lambda new: _copy_with(value, new, lambda container: container)
    if hasattr(value, "__dict__") and not callable(value) and not isinstance(value, ModuleType):
        return vars(value), lambda new: _copy_with(value, new, vars)
    return None


def _copy_with(original: Any, items: dict[Any, Any], storage: Callable[[Any], Any]) -> Any:
    result = copy.copy(original)
    for key, item in items.items():
        storage(result)[key] = item
    return result


def unflatten(tree: Tree, tensors: Iterator[Any]) -> Any:
    if isinstance(tree, Branch):
        return tree.build({key: unflatten(child, tensors) for key, child in tree.children.items()})
    return tree.value if isinstance(tree, Constant) else next(tensors)


def named_leaves(tree: Tree, name: str) -> Iterator[tuple[str, TensorLeaf]]:
    if isinstance(tree, TensorLeaf):
        yield name, tree
    elif isinstance(tree, Branch):
        for key, child in tree.children.items():
            yield from named_leaves(child, child_name(name, key))


def child_name(parent: str, key: Any) -> str:
    return f"{parent}[{key}]" if parent else str(key)


@dataclass(frozen=True, eq=False)
class Unsaved:
    """Stands for a constant that JSON cannot hold, and equals whatever prints as it did."""

    text: str

    def __eq__(self, other: object) -> bool:
        return repr(other) == self.text

    def __repr__(self) -> str:
        return self.text


def to_record(tree: Tree) -> dict[str, Any]:
    """The tree as JSON data, for `from_record`."""
    if isinstance(tree, TensorLeaf):
        return {"shape": list(tree.shape), "dtype": str(tree.dtype).removeprefix("torch.")}
    if isinstance(tree, Branch):
        children = [[_constant_record(key), to_record(child)] for key, child in tree.children.items()]
        return {"type": tree.type_name, "children": children, "fields": tree.fields}
    return {"type": tree.type_name} | _constant_record(tree.value)


def _constant_record(value: Any) -> dict[str, Any]:
    return {"value": value} if isinstance(value, int | float | str | None) else {"text": repr(value)}


def from_record(record: Mapping[str, Any]) -> Tree:
    """No class is imported: containers come back as tuples, named tuples, lists and dicts."""
    match record:
        case {"shape": shape, "dtype": dtype}:
            return TensorLeaf(torch.Size(shape), vars(torch)[dtype])
        case {"type": name, "children": pairs, "fields": fields}:
            children = {key.get("value", key.get("text")): from_record(child) for key, child in pairs}
            if fields is None:
                return Branch(name, children, dict)
            plain = list if name == str(list) else tuple
            kind = collections.namedtuple("Result", fields, rename=True) if fields else plain
            make = getattr(kind, "_make", kind)
            return Branch(name, children, lambda new: make(new.values()), tuple(fields))
        case {"type": name, "value": value}:
            return Constant(value, name)
    return Constant(Unsaved(record["text"]), record["type"])
