"""Settles the shape of each input from what the model declares and what the user binds."""

import shlex
from collections import Counter
from collections.abc import Mapping, Sequence

import onnx

from ipucompiler.errors import Error, suggest
from ipucompiler.graph import Shape
from ipucompiler.options import Options

Declared = list[int | str | None] | None
"""A size, a symbol or nothing for each axis; None if not even the rank is given."""


def input_shapes(inputs: Sequence[onnx.ValueInfoProto], options: Options, defaults: Mapping[str, int]) -> list[Shape]:
    declared = {value.name: _declared(value) for value in inputs}
    if len(declared) < len(inputs):
        [(name, _)] = Counter(value.name for value in inputs).most_common(1)
        raise Error(f"the model has two inputs named {name!r}.")
    symbols = {dim for dims in declared.values() for dim in dims or () if isinstance(dim, str)}
    for name in options.dims.keys() - symbols:
        raise Error(f"no input has a dimension named {name!r}. {suggest(name, symbols)}")
    bound = dict(options.dims)
    for name, shape in options.shapes.items():
        if name not in declared:
            raise Error(f"a shape is given for {name!r}, which is not an input. {suggest(name, declared)}")
        dims = declared[name]
        if dims is not None and len(dims) != len(shape):
            raise Error(f"input {name!r} has {len(dims)} dimensions, but the shape {list(shape)} has {len(shape)}.")
        for dim, size in zip(dims or (), shape, strict=False):
            if isinstance(dim, str) and bound.setdefault(dim, size) != size and dim in options.dims:
                raise Error(f"the shape of {name!r} gives {dim!r} the size {size}, but it is bound to {bound[dim]}.")
    bound = {**defaults, **bound}
    open_dims = [dim for name, dims in declared.items() if name not in options.shapes for dim in dims or ()]
    unbound = list(dict.fromkeys(dim for dim in open_dims if isinstance(dim, str) and dim not in bound))
    return [
        options.shapes[name] if name in options.shapes else _bind(name, dims, bound, unbound)
        for name, dims in declared.items()
    ]


def has_fixed_shape(value: onnx.ValueInfoProto) -> bool:
    dims = _declared(value)
    return dims is not None and all(isinstance(dim, int) for dim in dims)


def _declared(value: onnx.ValueInfoProto) -> Declared:
    if not value.type.HasField("tensor_type"):
        raise Error(f"input {value.name!r} is not a tensor, and only tensors can be streamed to the device.")
    if not value.type.tensor_type.HasField("shape"):
        return None
    dims = value.type.tensor_type.shape.dim
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None for dim in dims
    ]


def _bind(name: str, dims: Declared, bound: Mapping[str, int], unbound: Sequence[str]) -> Shape:
    """`unbound` covers all the inputs, so that one message gives every flag that is missing."""
    if dims is None or None in dims:
        example = ",".join(str(dim if isinstance(dim, int) else 1) for dim in dims or (1, 8))
        raise Error(f"input {name!r} has a dimension with no size and no name. Pass --shape {name}={example}.")
    if own := [dim for dim in unbound if dim in dims]:
        flags = " ".join(f"--dim {shlex.quote(f'{dim}=1')}" for dim in unbound)
        raise Error(f"input {name!r} has an unbound dimension {' and '.join(map(repr, own))}. Pass {flags}.")
    return tuple(dim if isinstance(dim, int) else bound[str(dim)] for dim in dims)
