"""Functions that run on the host in the middle of the device's program."""

import functools
import json
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

from ipucompiler.importer.host_calls import HOST_FUNCTIONS
from poptorch import _trees
from poptorch._tensors import to_array, traced_type
from poptorch._tracing import current_trace, emit
from poptorch.errors import require


class CPU:
    """Wraps a function or a module that takes tensors and returns some. The device waits while the host runs it."""

    def __init__(self, layer_to_call: Callable[..., Any], ID: str) -> None:
        self._layer_to_call, self._id = layer_to_call, ID
        HOST_FUNCTIONS[ID] = self._on_arrays = functools.partial(_on_arrays, layer_to_call)

    def __call__(self, *args: Any) -> Any:
        if not (trace := current_trace()):
            return self._layer_to_call(*args)
        require(args and all(map(torch.is_tensor, args)), f"poptorch.CPU '{self._id}' takes tensors, and only those.")
        is_unique = trace.host_functions.setdefault(self._id, self._layer_to_call) == self._layer_to_call
        require(is_unique, f"Two different poptorch.CPU functions have the ID '{self._id}'.")
        HOST_FUNCTIONS[self._id] = self._on_arrays
        # A run on made-up values gives the shapes, even if the function reads values or leaves torch.
        with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.random.fork_rng([]), torch.no_grad():
            tree, examples = _trees.flatten(self._layer_to_call(*(torch.rand(x.shape).to(x.dtype) for x in args)))
        require(examples, f"poptorch.CPU '{self._id}' must return a tensor.")
        like = [torch.empty(x.shape, dtype=traced_type(x.dtype)) for x in examples]
        results = json.dumps([(x.shape, str(x.dtype).removeprefix("torch.")) for x in like])
        attributes = {"function": self._id, "results": results}
        return _trees.unflatten(tree, iter(emit("ipusim", "HostCall", args, like, attributes)))


@torch.no_grad()
def _on_arrays(function: Callable[..., Any], *arrays: np.ndarray) -> list[np.ndarray]:
    return list(map(to_array, _trees.flatten(function(*map(torch.from_numpy, arrays)))[1]))
