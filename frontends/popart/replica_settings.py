"""Inputs and variables that replicas share in their own way. The model carries these settings as metadata."""

import json
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import numpy_helper

from ipucompiler.importer.graphcore_collectives import replica_group
from popart import model_files
from popart.enums import VariableRetrievalMode
from popart.exceptions import popart_exception
from popart.settings import VariableSettings
from popart.shapes import Type

REPLICATION_FACTOR, BROADCAST, GROUPED = "replication_factor", "broadcast_stream/", "variable_settings/"


def metadata(model: onnx.ModelProto, prefix: str) -> dict[str, str]:
    entries = (entry for entry in model.metadata_props if entry.key.startswith(prefix))
    return {entry.key.removeprefix(prefix): entry.value for entry in entries}


def record_variable(model: onnx.ModelProto, tensor_id: str, settings: VariableSettings) -> None:
    domain = settings.sharedVariableDomain
    value = json.dumps([domain.type, domain.replicaGroupSize, settings.retrievalMode])
    model.metadata_props.add(key=GROUPED + tensor_id, value=value)


@dataclass(frozen=True)
class GroupedVariable:
    """Each group of replicas has a value of its own. If there are several, the host's array has an axis for them."""

    size: int
    stride: int
    replicas: int
    reads_every_replica: bool

    @property
    def count(self) -> int:
        return self.replicas // self.size

    @property
    def _group_of_replica(self) -> np.ndarray:
        replica = np.arange(self.replicas)
        return replica % self.stride if self.stride > 1 else replica // self.size

    def by_replica(self, by_group: np.ndarray) -> np.ndarray:
        return (by_group if self.count > 1 else by_group[np.newaxis])[self._group_of_replica]

    def by_group(self, by_replica: np.ndarray) -> np.ndarray:
        _, first_members = np.unique(self._group_of_replica, return_index=True)
        return by_replica[first_members if self.count > 1 else 0]


def grouped_variables(model: onnx.ModelProto, replicas: int) -> dict[str, GroupedVariable]:
    found = {}
    for name, text in metadata(model, GROUPED).items():
        try:
            kind, size, retrieval = json.loads(text)
            group = replica_group(kind, size, replicas)
        except (ValueError, TypeError) as error:
            raise popart_exception(f"Bad VariableSettings for '{name}': {error}.") from error
        found[name] = GroupedVariable(*group, replicas, retrieval == VariableRetrievalMode.AllReplicas and replicas > 1)
    return found


def keep_first_groups(graph: onnx.GraphProto, grouped: dict[str, GroupedVariable]) -> dict[str, np.ndarray]:
    """The compiler sees one replica's shapes. Gives the values of all the groups."""
    values = {}
    for tensor in model_files.find_initializers(graph, [name for name, group in grouped.items() if group.count > 1]):
        name, count = tensor.name, grouped[tensor.name].count
        if tensor.dims[:1] != [count]:
            raise popart_exception(
                f"Variable '{name}' has {count} groups of replicas, so its first axis must have that size. "
                f"Its shape is {list(tensor.dims)}."
            )
        values[name] = numpy_helper.to_array(tensor)
        tensor.CopyFrom(numpy_helper.from_array(values[name][0, ...], name))
        for declared in (declared for declared in graph.input if declared.name == name):
            declared.CopyFrom(Type(tensor.data_type, tuple(tensor.dims)).value_info(name))
    return values
