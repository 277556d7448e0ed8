"""Lets code outside the package add an op to those that models may use."""

from collections.abc import Callable
from dataclasses import replace
from numbers import Real
from typing import Any

import onnx

from ipucompiler.builder import Builder
from ipucompiler.errors import Error
from ipucompiler.graph import Tensor
from ipucompiler.importer.nodes import Node, converter, converters, domain_of
from ipucompiler.ops.custom import CustomOp

_registered: set[tuple[str, str]] = set()


def register_op(
    domain: str,
    name: str,
    kernel: Callable[..., Any],
    *,
    results: Callable[..., Any] | None = None,
    cycles: Callable[..., Any] | None = None,
    cycles_per_element: float | None = None,
    gradient: Callable[..., Any] | None = None,
) -> None:
    """Teach this process the ONNX op `name` of `domain`. Each function gets the node's attributes as keywords.

    `kernel(*arrays)` gives the result, or a tuple of them.
    `results(*inputs)` gives a list of (shape, dtype), from inputs that have both. The default is the first input's.
    `cycles(device, *inputs)` gives the time, as a number or one for each tile. The default is a generic estimate.
    `cycles_per_element` declares the op elementwise instead: each tile runs the kernel on its own share.
    `gradient(*output_gradients, *arrays)` gives the gradient of each input, or None for one that has none.
    """
    if not (isinstance(domain, str) and isinstance(name, str) and domain_of(domain) and name):
        raise Error(f"an op needs a name and a domain of your own, such as 'com.example', not {name!r} in {domain!r}.")
    if (domain, name) in converters() and (domain, name) not in _registered:
        raise Error(f"{domain}.{name} is built in, and cannot be replaced. Choose another name or domain.")
    for role, function in {"kernel": kernel, "results": results, "cycles": cycles, "gradient": gradient}.items():
        if not callable(function) and (function is not None or role == "kernel"):
            raise Error(f"`{role}` of {name!r} must be a function, not {function!r}.")
    if cycles_per_element is not None:
        if not (isinstance(cycles_per_element, Real) and 0 < float(cycles_per_element) < 2**53):
            raise Error(f"`cycles_per_element` of {name!r} must be a positive number, not {cycles_per_element!r}.")
        if results or cycles:
            raise Error(f"`cycles_per_element` makes {name!r} elementwise, so it takes no `results` or `cycles`.")
    custom = CustomOp(kernel, results, cycles, cycles_per_element, gradient)

    @converter(name, domain=domain)
    def convert(b: Builder, node: Node) -> list[Tensor]:
        if not node.inputs or node.slots[: len(node.inputs)] != node.inputs:
            raise ValueError("a registered op needs an input, and may leave out only its last ones")
        attributes = {
            key: onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value
            for key, value in node.attrs.items()
            if not key.startswith("__")
        }
        outputs = replace(custom, attributes=attributes).append(b, node.inputs).outputs
        if len(outputs) < len(node.proto.output):
            raise ValueError(f"it has {len(node.proto.output)} outputs, and `results` declares {len(outputs)}")
        return outputs

    _registered.add((domain, name))
