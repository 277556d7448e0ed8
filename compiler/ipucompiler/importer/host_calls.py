"""Converter for ipusim.HostCall: the device sends its inputs to a function of this process, and waits for results."""

import json
from collections.abc import Callable, Sequence

import numpy as np

from ipucompiler.builder import Builder
from ipucompiler.errors import Error
from ipucompiler.graph import Tensor
from ipucompiler.importer.nodes import Node, converter
from ipucompiler.ops.opaque import host_call

HOST_FUNCTIONS: dict[str, Callable[..., Sequence[np.ndarray]]] = {}
"""By the names that nodes give as their `function`."""


@converter("HostCall", domain="ipusim")
def call_host(b: Builder, node: Node) -> list[Tensor]:
    """`results` is a JSON list of shapes, each with the name of a NumPy type."""
    if (name := node.attrs["function"]) not in HOST_FUNCTIONS:
        raise Error(f"{b.origin} calls the host function {name!r}, which this process has not defined.")
    results = [(tuple(shape), np.dtype(dtype)) for shape, dtype in json.loads(node.attrs["results"])]
    return host_call(b, HOST_FUNCTIONS[name], node.inputs, results)
