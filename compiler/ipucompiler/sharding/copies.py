"""Brings each op's inputs to its IPU."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ipucompiler.builder import Builder
from ipucompiler.graph import Graph, Kind, Op, Origin, Tensor
from ipucompiler.ops.registry import definition
from ipucompiler.sharding.placement import sort_by_stage


def view_beneath(tensor: Tensor) -> Op | None:
    """The op, if the tensor is only another tensor under other coordinates."""
    op = tensor.producer
    return op if op and tensor.kind is Kind.INTERMEDIATE and definition(op).pull_back else None


def is_weight(tensor: Tensor) -> bool:
    """Whether it is a constant or variable, or a view of one, and so the same for every micro-batch."""
    while view := view_beneath(tensor):
        tensor = view.inputs[0]
    return tensor.kind in (Kind.CONSTANT, Kind.VARIABLE)


class Copier:
    """Constants are duplicated. Streams and variables live on the IPU that reads them first, and are copied on."""

    def __init__(self, graph: Graph, stage_ipus: Sequence[int] | None) -> None:
        self.graph = graph
        self.stage_ipus = stage_ipus
        """The IPU of each stage while a pipeline is at work, or None."""
        self._builder = Builder(graph)
        self._home: dict[Tensor, int] = {}
        self._constants: dict[tuple[Tensor, int], Tensor] = {}
        self._copies: dict[tuple[Tensor, int], Tensor] = {}
        self._leave_early: dict[Op | None, list[Op]] = defaultdict(list)

    def run(self) -> None:
        sections, ordered = self.graph.sections(), list[Op]()
        for ops in sections:
            self.graph.ops = []
            for op in ops:
                self._localise(op)
                self._home |= dict.fromkeys(op.outputs, op.ipu)
                self.graph.ops.append(op)
            ordered += self._leave_early.pop(None, [])
            ordered += [each for op in self.graph.ops for each in (op, *self._leave_early.pop(op, ()))]
            # The update follows the drain, and must see the variables as they are by then.
            self.stage_ipus, self._copies = None, {}
        self.graph.ops = ordered
        sort_by_stage(self.graph)

    def _localise(self, op: Op) -> None:
        op.inputs = [self._bring(x, op, op.ipu, op.stage) for x in op.inputs]
        for body in op.bodies:
            for inner in body.all_ops():
                inner.ipu = op.ipu
                inner.inputs = [self._constant(x, op.ipu) for x in inner.inputs]
            body.outputs = {name: self._constant(x, op.ipu) for name, x in body.outputs.items()}

    def _constant(self, tensor: Tensor, ipu: int) -> Tensor:
        if tensor.kind is not Kind.CONSTANT or self._home.setdefault(tensor, ipu) == ipu:
            return tensor
        return self._constants.setdefault((tensor, ipu), replace(tensor))

    def _bring(self, tensor: Tensor, reader: Op, ipu: int, stage: int) -> Tensor:
        if tensor.kind in (Kind.CONSTANT, Kind.SEED) or self._home.setdefault(tensor, ipu) == ipu:
            return self._constant(tensor, ipu)
        if (tensor, ipu) not in self._copies:
            view = view_beneath(tensor)
            if view and is_weight(tensor):
                source, builder = self._bring(view.inputs[0], reader, ipu, stage), self._builder.follow(reader)
                self._copies[tensor, ipu] = builder.op(view.type, source, **view.attrs)
            else:
                self._copies[tensor, ipu] = self._copy(tensor, reader, ipu, stage)
        return self._copies[tensor, ipu]

    def _copy(self, tensor: Tensor, reader: Op, ipu: int, stage: int) -> Tensor:
        source, source_ipu = tensor, self._home[tensor]
        if self.stage_ipus:
            # A pipeline hands data on stage by stage, so that it keeps step with its micro-batch.
            while self.stage_ipus[stage - 1] == ipu:
                stage -= 1
            stage -= 1
            source_ipu = self.stage_ipus[stage]
            source = self._bring(tensor, reader, source_ipu, stage)
        builder = self._builder.follow(reader)
        builder.origin, builder.ipu, builder.stage = Origin(f"{tensor.name} to IPU{ipu}", "IpuCopy"), source_ipu, stage
        copy = builder.op("IpuCopy", source, destination=ipu, pipelined=bool(self.stage_ipus))
        copy.name = f"{tensor.name} on IPU{ipu}"
        # Later IPUs have nothing to do yet. Sending to them at once lets both sides go on in parallel.
        if not self.stage_ipus and ipu > source_ipu and (tensor.kind is Kind.INTERMEDIATE or tensor.size == 1):
            self._leave_early[tensor.producer].append(self.graph.ops.pop())
        return copy
