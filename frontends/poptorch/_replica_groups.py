"""Parameters that differ between groups of replicas. On the host such a one has a first axis for its groups."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from ipucompiler.importer.graphcore_collectives import replica_group
from poptorch._option_group import checked, whole_number
from poptorch.enums import CommGroupType, VariableRetrievalMode
from poptorch.errors import UsageError, require

_groupings = WeakIdKeyDictionary()


def replicaGrouping(
    parameter: torch.Tensor, comm_group_type: CommGroupType, shards: int, variable_retrieval_mode: VariableRetrievalMode
) -> None:
    """A method of every parameter. Each group of `shards` replicas has a value of its own, which its members share."""
    checked("variable_retrieval_mode", variable_retrieval_mode, VariableRetrievalMode)
    kind = checked("comm_group_type", comm_group_type, CommGroupType)
    _groupings[parameter] = kind, whole_number("shards", shards, least=0)


torch.nn.Parameter.replicaGrouping = replicaGrouping  # type: ignore[attr-defined]


@dataclass(frozen=True)
class ReplicaGroups:
    """Each has `size` replicas, `stride` from one to the next."""

    count: int
    size: int
    stride: int

    @property
    def _of_replica(self) -> np.ndarray:
        replica = np.arange(self.count * self.size)
        return replica % self.stride if self.stride > 1 else replica // self.size

    def by_replica(self, by_group: np.ndarray) -> np.ndarray:
        return by_group[self._of_replica]

    def by_group(self, by_replica: np.ndarray) -> np.ndarray:
        return by_replica[np.unique(self._of_replica, return_index=True)[1]]


def replica_groups(state: Mapping[str, torch.Tensor], replicas: int) -> dict[str, ReplicaGroups]:
    found = {}
    for name, tensor in ((name, tensor) for name, tensor in state.items() if tensor in _groupings):
        try:
            kind, shards = _groupings[tensor]
            size, stride = replica_group(kind, shards, replicas)
        except ValueError as error:
            raise UsageError(f"Bad replicaGrouping for '{name}': {error}.") from None
        groups = found[name] = ReplicaGroups(replicas // size, size, stride)
        require(
            tensor.shape[:1] == (groups.count,),
            f"'{name}' has {groups.count} group(s) of replicas, so its first dimension must have that size. "
            f"Its shape is {list(tensor.shape)}.",
        )
    return found
