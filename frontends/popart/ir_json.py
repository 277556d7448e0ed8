"""The compiler's graph in the JSON form of PopART's `_serializeIr`, where every leaf is a string."""

import json
import re
from typing import Any

from ipucompiler.graph import Graph, Phase, Tensor
from popart.ir_ops import Unit, units
from popart.prefixes import reservedRestoredPrefix, reservedStashedPrefix
from popart.tensor_info import data_type_of, spaced


def serialize_ir(graph: Graph, graph_name: str = "maingraph", views_alias: bool = False) -> str:
    """The bodies of loops and branches follow the main graph, under the names that their ops give as `callee`."""
    graphs: dict[str, list[dict[str, Any]]] = {}
    pipelined = any(op.stage for op in graph.ops)

    def add(graph: Graph, name: str) -> str:
        records = graphs[name] = []
        for unit in units(graph, views_alias):
            attributes, first = _attributes(unit, pipelined), unit.ops[0]
            if first.bodies and len(unit.ops) == 1:
                attributes["callee"] = " ".join(add(body, f"{first.name}_{len(graphs)}") for body in first.bodies)
            records.append(_record(unit, attributes))
        return name

    add(graph, graph_name)
    return json.dumps(graphs, separators=(",", ":"))


def _attributes(unit: Unit, pipelined: bool) -> dict[str, str]:
    op, origin = unit.ops[0], unit.ops[0].origin
    own = op.attrs if len(unit.ops) == 1 else {}
    attributes: dict[str, Any] = {key: x for key, x in own.items() if isinstance(x, int | float | str | tuple)}
    attributes |= {
        "__ipu_number": op.ipu,
        "__pipeline_stage": op.stage if pipelined else None,
        "__execution_phase": origin.annotations.get("__execution_phase"),
        "__pass": op.phase,
        "__node_type": origin.type,
        "__primitives": " ".join(each.type for each in unit.ops),
        "schedulePriority": f"{origin.annotations.get('__schedule_priority', 0):g}",
        "availableMemoryProportion": origin.memory_proportion and f"{origin.memory_proportion:g}",
        "partialsType": origin.partials,
        "recompute": "NO",
        "recomputetype": "Checkpoint",
    }
    if unit.is_recomputed:
        attributes |= {"recompute": "YES", "recomputetype": "Recompute" if op.phase is Phase.FORWARD else "Recomputed"}
    elif op.phase is Phase.BACKWARD and op.type != "IpuCopy":
        attributes["__node_type"] = f"{origin.type}Grad"
    if op.type == "IpuCopy":
        attributes |= {"__sourceIpus": f"[{op.ipu}]", "__destIpu": op.attrs["destination"]}
    return {key: str(value) for key, value in attributes.items() if value is not None}


def _record(unit: Unit, attributes: dict[str, str]) -> dict[str, Any]:
    is_renamed = unit.type.endswith("Inplace") and unit.type != "RestoreInplace"
    return {
        "type": unit.type,
        "name": unit.ops[0].name + ":InPlace" * is_renamed,
        "inputs": [_tensor_record(tensor, index) for index, tensor in enumerate(unit.inputs)],
        "outputs": [_tensor_record(tensor, index) for index, tensor in enumerate(unit.outputs)],
        "attributes": attributes,
    }


def _tensor_record(tensor: Tensor, index: int) -> dict[str, str]:
    described = {"name": _name(tensor), "shape": spaced(tensor.shape), "type": data_type_of(tensor.dtype).name}
    return described | {"index": str(index)}


def _name(tensor: Tensor) -> str:
    """Copies and stashes take PopART's names."""
    if tensor.producer and tensor.producer.type == "Stash":
        return reservedStashedPrefix() + _name(tensor.producer.inputs[0])
    if tensor.producer and tensor.producer.type == "Restore":
        return _name(tensor.producer.inputs[0]).replace(reservedStashedPrefix(), reservedRestoredPrefix(), 1)
    return re.sub(r" on IPU(\d+)", r"_c\1", tensor.name)
