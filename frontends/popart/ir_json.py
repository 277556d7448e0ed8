"""The compiler's graph in the JSON form of PopART's `_serializeIr`, where every leaf is a string."""

import json
import re
from typing import Any

from ipucompiler.graph import Graph, Op, Phase, Tensor
from ipucompiler.ops.collectives import COLLECTIVES
from popart.prefixes import reservedStashedPrefix
from popart.tensor_info import data_type_of, spaced

# PopART's in-place ops with two operands say which one they overwrite.
_TWO_SIDED = ("Add", "Mul", "Pow", "Atan2", "ScaledAdd")
_RENAMED = {name: f"Replicated{name}" for name in COLLECTIVES} | {"Restore": "RestoreInplace"}


def serialize_ir(graph: Graph, graph_name: str = "maingraph") -> str:
    # An op that is computed again gives its results the same names both times.
    names = {phase: {x.name for op in graph.ops if op.phase is phase for x in op.outputs} for phase in Phase}
    recomputed, pipelined = names[Phase.FORWARD] & names[Phase.BACKWARD], any(op.stage for op in graph.ops)
    records = [_op_record(op, _attributes(op, recomputed, pipelined)) for op in graph.ops]
    return json.dumps({graph_name: records}, separators=(",", ":"))


def _attributes(op: Op, recomputed: set[str], pipelined: bool) -> dict[str, str]:
    attributes = {key: value for key, value in op.attrs.items() if isinstance(value, int | float | str | tuple)}
    attributes |= {"__ipu_number": op.ipu, "__pass": op.phase, "__node_type": op.origin.type}
    attributes |= {"recompute": "NO", "recomputetype": "Checkpoint"}
    if op.type != "IpuCopy" and any(x.name in recomputed for x in op.outputs):
        is_first = op.phase is Phase.FORWARD
        attributes |= {"recompute": "YES", "recomputetype": "Recompute" if is_first else "Recomputed"}
    elif op.phase is Phase.BACKWARD and op.type != "IpuCopy":
        attributes["__node_type"] = f"{op.origin.type}Grad"
    if pipelined:
        attributes["__pipeline_stage"] = op.stage
    if "__execution_phase" in op.origin.annotations:
        attributes["__execution_phase"] = op.origin.annotations["__execution_phase"]
    if op.type == "IpuCopy":
        attributes |= {"__sourceIpus": f"[{op.ipu}]", "__destIpu": op.attrs["destination"]}
    return {key: str(value) for key, value in attributes.items()}


def _op_record(op: Op, attributes: dict[str, str]) -> dict[str, Any]:
    op_type, name = _RENAMED.get(op.type, op.type), op.name
    if op.in_place is not None and not op.type.endswith("Grad"):
        side = ("Lhs", "Rhs")[op.in_place] if op.type in _TWO_SIDED and op.in_place < 2 else ""
        op_type, name = f"{op.type}{side}Inplace", f"{op.name}:InPlace"
    return {
        "type": op_type,
        "name": name,
        "inputs": [_tensor_record(tensor, index) for index, tensor in enumerate(op.inputs)],
        "outputs": [_tensor_record(tensor, index) for index, tensor in enumerate(op.outputs)],
        "attributes": attributes,
    }


def _tensor_record(tensor: Tensor, index: int) -> dict[str, str]:
    """Copies and stashes take PopART's names."""
    name = re.sub(r"(.*) \(stash\)$", reservedStashedPrefix() + r"\1", re.sub(r" on IPU(\d+)", r"_c\1", tensor.name))
    return {"name": name, "shape": spaced(tensor.shape), "type": data_type_of(tensor.dtype).name, "index": str(index)}
