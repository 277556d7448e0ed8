"""Checks a node's inputs and attributes against ONNX's definition of its op, before a converter relies on them.

Opsets move settings between attributes and inputs, and converters take either, so what any opset allows is let through.
The types of data are not enforced: PopART builds Sqrt on integers.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

from onnx import AttributeProto
from onnx.defs import onnx_opset_version

from ipucompiler.importer.nodes import Node
from ipucompiler.importer.schemas import schema_of

_INDEX_TYPES = {"tensor(int32)", "tensor(int64)"}
_ALSO_TAKES = {(AttributeProto.FLOAT, AttributeProto.INT), (AttributeProto.FLOATS, AttributeProto.INTS)}
_SWITCHES = frozenset(
    "align_corners allowzero antialias ceil_mode count_include_pad exclude_outside exclusive interleaved is_causal"
    " keepdims largest noop_with_empty_axes periodic reverse select_last_index sorted".split()
)
"""Runtimes disagree on what a value other than 0 or 1 means for these."""


class _Signature(NamedTuple):
    fewest_inputs: int
    most_inputs: float
    index_inputs: dict[int, str]
    """The names of the inputs that hold indices, axes or sizes."""
    attribute_types: dict[str, int]


def check(node: Node) -> None:
    fewest, most, index_inputs, attribute_types = _signature(node.domain, node.type, node.opset)
    # Only a Loop may leave its first inputs empty and still have enough.
    if not fewest <= len(node.slots if node.type == "Loop" else node.inputs) <= most:
        raise ValueError(f"it cannot take {len(node.inputs)} input(s)")
    for index, name in index_inputs.items():
        if (tensor := node.input(index)) and tensor.size and tensor.dtype.kind not in "iu":
            raise ValueError(f"its input {name!r} should hold integers, and not {tensor.dtype}")
    for given in node.proto.attribute:
        wanted = attribute_types.get(given.name, given.type)
        if wanted != given.type and (wanted, given.type) not in _ALSO_TAKES and (node.attrs[given.name] != []):
            wanted_name, given_name = (AttributeProto.AttributeType.Name(x).lower() for x in (wanted, given.type))
            raise ValueError(f"its attribute {given.name!r} should be of type {wanted_name}, and not {given_name}")
        if given.name in _SWITCHES and given.i not in (0, 1):
            raise ValueError(f"its attribute {given.name!r} should be 0 or 1, and not {given.i}")


@lru_cache(maxsize=1024)
def _signature(domain: str, op_type: str, opset: int) -> _Signature:
    """The node's own opset has the last word."""
    versions: list[Any] = [
        schema for at in (7, onnx_opset_version(), opset) if (schema := schema_of(domain, op_type, at))
    ]
    inputs = {at: parameter for schema in versions for at, parameter in enumerate(schema.inputs)}
    return _Signature(
        min((x.min_input for x in versions), default=0),
        max((x.max_input for x in versions), default=math.inf),
        {at: parameter.name for at, parameter in inputs.items() if parameter.types <= _INDEX_TYPES},
        {name: int(known.type) for schema in versions for name, known in schema.attributes.items()},
    )
