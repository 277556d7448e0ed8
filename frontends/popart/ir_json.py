"""The compiler's graph in the JSON form of PopART's `_serializeIr`, where every leaf is a string."""

import json
from typing import Any

from popart.tensor_info import data_type_of, spaced

# PopART's in-place ops with two operands say which one they overwrite.
_TWO_SIDED = ("Add", "Mul", "Pow", "Atan2", "ScaledAdd")


def serialize_ir(graph: Any, graph_name: str = "maingraph") -> str:
    return json.dumps({graph_name: [_op_record(op) for op in graph.ops]}, separators=(",", ":"))


def _op_record(op: Any) -> dict[str, Any]:
    attributes = {key: str(value) for key, value in op.attrs.items() if isinstance(value, int | float | str | tuple)}
    attributes |= {"__ipu_number": str(op.ipu), "recompute": "NO"}
    op_type, name = op.type, op.name
    if op.in_place is not None:
        side = ("Lhs", "Rhs")[op.in_place] if op.type in _TWO_SIDED else ""
        op_type, name = f"{op.type}{side}Inplace", f"{op.name}:InPlace"
    return {
        "type": op_type,
        "name": name,
        "inputs": [_tensor_record(tensor, index) for index, tensor in enumerate(op.inputs) if tensor is not None],
        "outputs": [_tensor_record(tensor, index) for index, tensor in enumerate(op.outputs) if tensor is not None],
        "attributes": attributes,
    }


def _tensor_record(tensor: Any, index: int) -> dict[str, str]:
    shape = spaced(tensor.shape)
    return {"name": tensor.name, "shape": shape, "type": data_type_of(tensor.dtype).name, "index": str(index)}
