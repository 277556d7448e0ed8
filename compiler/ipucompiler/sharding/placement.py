"""From a place for each of the model's nodes to an IPU and a pipeline stage for every op."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ipucompiler.errors import Error, suggest
from ipucompiler.graph import Graph, Kind, Op, Origin, Phase, Tensor
from ipucompiler.training.step import STEP_COUNTER

_BOOKKEEPING = ("Assign", "Mark", "IpuCopy")


@dataclass(frozen=True)
class Split:
    """The model in parts. A pipeline's parts are its forward stages."""

    part_of: Mapping[Origin, int]
    ipus: Sequence[int]
    """The IPU of each part."""

    @classmethod
    def at(cls, nodes: Sequence[Origin], starts: Sequence[int]) -> "Split":
        """One part for each IPU. Those after the first begin at these positions."""
        part_of = {node: sum(start <= at for start in starts) for at, node in enumerate(nodes)}
        return cls(part_of, range(len(starts) + 1))


def flowing_nodes(graph: Graph) -> dict[Origin, Op]:
    """The nodes that each micro-batch flows through, in order, with the first op of each.

    The others work on weights alone, or only write a variable, and go wherever they are needed.
    """
    flowing: set[Tensor] = set()
    nodes: dict[Origin, Op] = {}
    for op in graph.ops:
        if op.phase is Phase.FORWARD and any(x in flowing or x.kind in (Kind.STREAM, Kind.SEED) for x in op.inputs):
            flowing.update(op.outputs)
            if op.type not in _BOOKKEEPING and op.origin.type not in _BOOKKEEPING:
                nodes.setdefault(op.origin, op)
    return nodes


def pinned_split(graph: Graph, cuts: Sequence[str], num_ipus: int) -> Split:
    if len(cuts) >= num_ipus:
        raise Error(f"{len(cuts)} cut(s) make {len(cuts) + 1} parts, but a replica has {num_ipus} IPU(s).")
    nodes = list(flowing_nodes(graph))
    names, starts = [node.name for node in nodes], [0]
    for cut in cuts:
        if cut not in names:
            raise Error(f"cannot cut at {cut!r}: the compiled model has no such node. {suggest(cut, names)}")
        if cut not in names[starts[-1] + 1 :]:
            raise Error(
                f"the cut at {cut!r} (node {names.index(cut)}) leaves IPU {len(starts) - 1} empty, which begins at"
                f" node {starts[-1]}. Name the first node of each later IPU, in the model's order."
            )
        starts.append(names.index(cut, starts[-1] + 1))
    return Split.at(nodes, starts[1:])


def cuts_of(graph: Graph) -> list[str] | None:
    """The `cuts` that give a partitioned graph's split again, or None if its nodes do not visit the IPUs in order."""
    cuts: list[str] = []
    for node, op in flowing_nodes(graph).items():
        if op.ipu == len(cuts) + 1:
            cuts.append(node.name)
        elif op.ipu != len(cuts):
            return None
    return cuts


def spread(graph: Graph, given: Mapping[Origin, int]) -> dict[Origin, int]:
    """A part for every origin. A node that has none joins its inputs, or else its first reader.

    Gradient ops share their node's origin, and an optimiser's ops go to the weight that they are named for.
    """
    parts, forward = dict(given), [op for op in graph.ops if op.phase is Phase.FORWARD]

    def join_inputs(op: Op) -> None:
        if found := [parts[x.producer.origin] for x in op.inputs if x.producer and x.producer.origin in parts]:
            parts.setdefault(op.origin, max(found))

    for op in forward:
        if any(x.kind is Kind.INTERMEDIATE for x in op.inputs):
            join_inputs(op)
    backward, last = [op for op in graph.ops if op.phase is Phase.BACKWARD], max(parts.values(), default=0)
    # If nothing reads the loss, the last nodes and their weights may be left with few forward ops or none.
    by_default = {op.origin: last for op in backward}
    first_read: dict[Tensor, int] = {}
    for op in reversed(forward):
        readers = (first_read[x] for x in op.outputs if x in first_read)
        part = parts.setdefault(op.origin, min(readers, default=by_default.get(op.origin, 0)))
        first_read |= {x: min(part, first_read.get(x, part)) for x in op.inputs}
    for op in backward:
        join_inputs(op)
    parts = by_default | parts
    for op in graph.ops:
        if (weight := graph.variables.get(op.name)) in first_read:
            parts.setdefault(op.origin, first_read[weight])
        elif weight:
            join_inputs(op)
    return {op.origin: 0 for op in graph.ops} | parts


def place(graph: Graph, split: Split, pipelined: bool) -> list[int]:
    """Sets each op's IPU, and in a pipeline its stage. Gives the IPU of each stage."""
    parts = spread(graph, split.part_of)
    for op in graph.ops:
        op.ipu = split.ipus[parts[op.origin]]
    stage_ipus = list(split.ipus)
    if pipelined:
        # The backward pass returns through the same IPUs. The last runs both its passes as one stage.
        stage_ipus += stage_ipus[-2::-1] if graph.training else []
        _set_stages(graph, parts, stage_ipus)
    _keep_assignments_at_home(graph, stage_ipus if pipelined else None)
    sort_by_stage(graph)
    return stage_ipus


def _set_stages(graph: Graph, parts: Mapping[Origin, int], stage_ipus: Sequence[int]) -> None:
    (micro_batch, update), last = graph.sections(), len(stage_ipus) - 1
    for op in micro_batch:
        # The count of updates travels with the micro-batch, so that every stage can read it.
        is_early = op.phase is Phase.FORWARD or any(x.name == STEP_COUNTER for x in op.inputs)
        wanted = parts[op.origin] if is_early else last - parts[op.origin]
        op.stage = max([wanted, *(x.producer.stage for x in op.inputs if x.producer and x.kind is Kind.INTERMEDIATE)])
        op.ipu = stage_ipus[op.stage]
    for op in update:
        op.stage = last


def _keep_assignments_at_home(graph: Graph, stage_ipus: Sequence[int] | None) -> None:
    """A variable lives on the IPU that reads it first, and is written there, after its last read."""
    homes: dict[Tensor, int] = {}
    last_stage: dict[Tensor, int] = {}
    for section, ops in enumerate(graph.sections()):
        for op in sorted(ops, key=lambda op: op.stage):
            for x in op.inputs[op.type == "Assign" :]:
                if x.kind is Kind.VARIABLE and homes.setdefault(x, op.ipu) == op.ipu:
                    last_stage[x] = op.stage
        for op in (op for op in ops if op.type == "Assign"):
            variable = op.inputs[0]
            op.ipu = homes.setdefault(variable, op.ipu)
            if stage_ipus and section == 0:
                earliest = max(op.stage, last_stage.get(variable, 0))
                if op.ipu not in stage_ipus[earliest:]:
                    raise Error(
                        f"the variable {variable.name!r} lives on IPU {op.ipu}, but its next value is not known until"
                        f" stage {earliest} on IPU {stage_ipus[earliest]}. Put both in one stage, or do not pipeline."
                    )
                op.stage = stage_ipus.index(op.ipu, earliest)


def sort_by_stage(graph: Graph) -> None:
    """A pipeline's copies come last in their stage, as they do in time."""
    micro_batch, update = graph.sections()
    graph.ops = [*sorted(micro_batch, key=lambda op: (op.stage, stage_of_result(op))), *update]


def stage_of_result(op: Op) -> int:
    """The first stage that can read what an op gives."""
    return op.stage + (op.type == "IpuCopy" and op.attrs["pipelined"])
