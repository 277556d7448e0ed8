"""The ops of `builder.aiGraphcore` that join the replicas."""

import functools

from popart.debug_context import Name
from popart.enums import CollectiveOperator
from popart.graphcore_opset.base import Family, Ids, Ints, ints
from popart.settings import CommGroup


class Collectives(Family):
    def _collective(
        self,
        op_type: str,
        args: Ids,
        collectiveOperator: CollectiveOperator | None = None,
        commGroup: CommGroup | Ints | None = None,
        debugContext: Name = "",
    ) -> str:
        """Without `commGroup`, the group is that of the enclosing `builder.commGroup`, or else all the replicas."""
        group = [commGroup.type, commGroup.replicaGroupSize] if isinstance(commGroup, CommGroup) else commGroup
        operator = None if collectiveOperator is None else int(CollectiveOperator(collectiveOperator))
        attributes = {"__collectiveOperator": operator, "__collectiveCommGroup": ints(group)}
        return self._one(op_type, args, 1, debugContext, **attributes)

    replicatedallreduce = functools.partialmethod(_collective, "ReplicatedAllReduce")
    replicatedreducescatter = functools.partialmethod(_collective, "ReplicatedReduceScatter")

    def replicatedallgather(self, args: Ids, commGroup: CommGroup | Ints | None = None, debugContext: Name = "") -> str:
        return self._collective("ReplicatedAllGather", args, None, commGroup, debugContext)
