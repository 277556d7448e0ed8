"""Options written as text: files of setter calls, and `POPTORCH_DEFAULT_OPTIONS`.

The text is Python, but it is never executed. It may hold literals, torch's types, PopTorch's enums, and calls of the
option setters and of the classes that they take.
"""

import ast
import contextlib
import enum
import json
import os
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from popart import enums as popart_enums
from poptorch import enums, strategies
from poptorch._nested_options import TensorLocationSettings
from poptorch._option_group import OptionGroup
from poptorch.errors import ConfigFileError, Error

_VARIABLE = "POPTORCH_DEFAULT_OPTIONS"
_BUILDERS = (OptionGroup, strategies.ExecutionStrategy, strategies.Stage, strategies.Phase)


def _members(module: Any, *bases: type) -> dict[str, type]:
    return {name: kind for name, kind in vars(module).items() if isinstance(kind, type) and issubclass(kind, bases)}


_NAMES = {
    "poptorch": SimpleNamespace(
        **_members(enums, enum.Enum),
        **_members(strategies, *_BUILDERS),
        TensorLocationSettings=TensorLocationSettings,
        enums=SimpleNamespace(**_members(enums, enum.Enum)),
    ),
    "popart": SimpleNamespace(**_members(popart_enums, enum.Enum)),
    "torch": SimpleNamespace(half=torch.half, float16=torch.half, float=torch.float, float32=torch.float),
    "int": int,
    "set": set,
}


def apply_file(options: OptionGroup, path: str | os.PathLike[str]) -> None:
    try:
        lines = Path(path).read_text().splitlines()
    except (OSError, UnicodeError) as error:
        raise ConfigFileError(f"Cannot read the options file '{path}': {error}") from error
    for number, line in enumerate(map(str.strip, lines), start=1):
        if line and not line.startswith("#"):
            try:
                _evaluate_text(f"options.{line}", options)
            except (Error, SyntaxError, AttributeError, TypeError, ValueError) as error:
                reason = error.msg if isinstance(error, SyntaxError) else error
                where = f"at line {number} of {Path(path).name}"
                raise ConfigFileError(f"{type(error).__name__} {where}: {reason}\n> options.{line}") from error


def apply_defaults_variable(options: OptionGroup) -> None:
    """The variable is a JSON object that maps a setter's name to its argument, or to a list of arguments."""
    try:
        for name, value in json.loads(os.environ.get(_VARIABLE) or "{}").items():
            arguments = value if isinstance(value, list) else [value]
            _evaluate_text(f"options.{name}", options)(*(_argument(argument) for argument in arguments))
    except (Error, SyntaxError, AttributeError, TypeError, ValueError) as error:
        raise ConfigFileError(f"{_VARIABLE} must map option setters to their arguments, in JSON: {error}") from error


def _argument(value: Any) -> Any:
    """A string is an expression if it reads as one, and otherwise stands for itself."""
    if isinstance(value, str):
        with contextlib.suppress(SyntaxError, ValueError):
            return _evaluate_text(value, None)
    return value


def _evaluate_text(text: str, options: OptionGroup | None) -> Any:
    def evaluate(node: ast.expr) -> Any:
        match node:
            case ast.Name(id="options") if options is not None:
                return options
            case ast.Name(id=name) if name in _NAMES:
                return _NAMES[name]
            case ast.Attribute(value=owner, attr=name):
                return _attribute(evaluate(owner), name)
            case ast.Call(func=function, args=args, keywords=keywords):
                return evaluate(function)(*map(evaluate, args), **{str(k.arg): evaluate(k.value) for k in keywords})
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return [evaluate(item) for item in items]
        return ast.literal_eval(node)

    return evaluate(ast.parse(text, mode="eval").body)


def _attribute(owner: Any, name: str) -> Any:
    is_public = name == "_Popart" or not name.startswith("_")
    if not is_public or name == "loadFromFile" or not isinstance(owner, (*_BUILDERS, SimpleNamespace, enum.EnumType)):
        raise AttributeError(f"'{name}' cannot be used in options")
    return getattr(owner, name)
