"""Matches a call's arguments to `forward`'s parameters, and to those that the model was compiled for."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from poptorch import _trees
from poptorch._trees import Branch, Constant, TensorLeaf, Tree
from poptorch.errors import ArgumentTypeError, Error

_Kind = inspect.Parameter
_RECOMPILE = (
    "\nThe inputs differ from those that the model was compiled for. To compile it for these, "
    "call destroy() on it first, or wrap the module again."
)


@dataclass(frozen=True)
class Signature:
    """As much of `forward`'s signature as a saved model needs."""

    positional: list[str]
    keyword_only: list[str]
    defaults: dict[str, Any]
    takes_more_args: bool
    takes_more_kwargs: bool

    @classmethod
    def of(cls, forward: Callable[..., Any]) -> "Signature":
        try:
            parameters = list(inspect.signature(forward).parameters.values())
        except ValueError:  # Built-in functions have none.
            return cls([], [], {}, True, True)
        kinds = {parameter.kind for parameter in parameters}
        return cls(
            [p.name for p in parameters if p.kind in (_Kind.POSITIONAL_ONLY, _Kind.POSITIONAL_OR_KEYWORD)],
            [p.name for p in parameters if p.kind is _Kind.KEYWORD_ONLY],
            {p.name: p.default for p in parameters if p.default is not _Kind.empty},
            _Kind.VAR_POSITIONAL in kinds,
            _Kind.VAR_KEYWORD in kinds,
        )

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """All arguments by name, the positional ones first."""
        extra = len(args) - len(self.positional)
        if extra > 0 and not self.takes_more_args:
            raise ArgumentTypeError(
                f"Too many arguments provided: expected {self.positional} ({len(self.positional)}) but got {len(args)}"
            )
        bound = dict(zip([*self.positional, *(f"*args[{index}]" for index in range(extra))], args, strict=False))
        declared = [*self.positional, *self.keyword_only]
        for name in kwargs:
            if name in bound:
                raise ArgumentTypeError(f"Parameter {name} was passed more than once")
            if name not in declared and not self.takes_more_kwargs:
                raise ArgumentTypeError(f"{name} is not a valid parameter. The model takes {declared}.")
        bound |= kwargs
        for name in declared:
            if name not in bound and name not in self.defaults:
                raise ArgumentTypeError(f"Mandatory parameter {name} missing")
        return bound | {name: value for name, value in self.defaults.items() if name not in bound}


def matching_tensors(compiled: Branch, arguments: dict[str, Any]) -> list[torch.Tensor]:
    """The arguments' tensors in the compiled order. Everything else about the arguments must be as it was."""
    expected, got = (sum(name.startswith("*") for name in names) for names in (compiled.children, arguments))
    if expected != got:
        raise Error(f"Number of positional arguments mismatch: expected {expected} in *args but got {got}.{_RECOMPILE}")
    tree, tensors = _trees.flatten(arguments)
    if mismatch := next(_mismatches("", compiled, tree), None):
        raise Error(f"{mismatch}.{_RECOMPILE}")
    by_path = dict(zip(_paths(tree), tensors, strict=True))
    return [by_path[path] for path in _paths(compiled)]


def _paths(tree: Tree, path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, ...]]:
    if isinstance(tree, TensorLeaf):
        yield path
    elif isinstance(tree, Branch):
        for key, child in tree.children.items():
            yield from _paths(child, (*path, key))


def _mismatches(name: str, expected: Tree, got: Tree) -> Iterator[str]:
    def mismatch(what: str, first: Any, second: Any) -> str:
        return f"{what} mismatch for {name}: expected {first} but got {second}"

    match expected, got:
        case TensorLeaf(shape, dtype), TensorLeaf() as given:
            if dtype != given.dtype:
                yield mismatch("Data type", dtype, given.dtype)
            if shape != given.shape:
                yield mismatch("Shape", shape, given.shape)
        case Constant(value, type_name), Constant() as constant if type_name == constant.type_name or isinstance(
            constant.value, _trees.Unsaved
        ):
            if not _same_value(value, constant.value):
                yield mismatch("Value", value, constant.value)
        case Branch(type_name, children) as branch, Branch(_, others) as other if type_name == other.type_name:
            if children.keys() == others.keys():
                for key, child in children.items():
                    yield from _mismatches(_trees.child_name(name, key), child, others[key])
            elif branch.fields is not None:
                yield mismatch("Length", f"{len(children)} elements", len(others))
            else:
                sides = {"Unexpected": others.keys() - children.keys(), "Missing": children.keys() - others.keys()}
                details = (
                    f"{side} arguments: {', '.join(sorted(map(str, keys)))}" for side, keys in sides.items() if keys
                )
                yield f"Keys mismatch for {name or 'named arguments'}: {'. '.join(details)}"
        case _:
            yield mismatch("Type", *(getattr(tree, "type_name", torch.Tensor) for tree in (expected, got)))


def _same_value(expected: Any, got: Any) -> bool:
    if isinstance(expected, np.ndarray | float):
        return np.array_equal(expected, got, equal_nan=True)
    return bool(expected == got)
