"""The table of decompositions."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

aten = torch.ops.aten
prims = torch.ops.prims
TABLE: dict[Any, Callable[..., Any]] = {}


def decomposes(*targets: Any) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        TABLE.update(dict.fromkeys(targets, function))
        return function

    return register
