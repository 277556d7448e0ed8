"""Puts the lowered ops in order on each IPU: host streams around each micro-batch, and loops around those."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

from ipucompiler.graph import Graph, Op, Tensor
from ipucompiler.options import Options
from ipucompiler.passes.streaming import execution_phase
from ipucompiler.program import HostCopy, LinkCopy, Lowered, RemoteCopy, Repeat, Stage, Step, Sync
from ipucompiler.sharding.annotations import EXECUTION_PHASE
from ipucompiler.sharding.placement import stage_of_result

Trees = list[list[Step]]


def schedule(graph: Graph, lowered: Lowered, options: Options) -> Trees:
    return Scheduler(graph, lowered, options).run()


class Scheduler:
    def __init__(self, graph: Graph, lowered: Lowered, options: Options) -> None:
        self.graph = graph
        self.lowered = lowered
        self.options = options
        self.ipus = range(max([0, *lowered.ipu_of.values(), *(op.ipu for op in graph.ops)]) + 1)

    def run(self) -> Trees:
        (micro_batch, update), options = self.graph.sections(), self.options
        overlaps = any(op.stage for op in micro_batch)
        # With no accumulation to wait for, a training pipeline never drains: each stage updates as it goes.
        pauses = self.graph.training and (self.graph.defers_update or not overlaps)
        depth = options.micro_batches_per_update if pauses else options.micro_batches
        loops = self._pipeline(micro_batch, depth) if overlaps else self._in_turn(micro_batch, depth)
        return [
            [Repeat(count=options.micro_batches // depth, body=[loop, *steps])]
            for loop, steps in zip(loops, self._by_ipu(update), strict=True)
        ]

    def _in_turn(self, ops: Sequence[Op], count: int) -> list[Repeat]:
        """No IPU starts on a micro-batch before all have finished the last."""
        finished = [Sync(ipus=self.ipus)] if len(self.ipus) > 1 else []
        inputs, outputs = (self._streams(tensors, {}) for tensors in (self.graph.inputs, self.graph.outputs))
        return [
            Repeat(
                count=count, body=[self._host_in(inputs[ipu, 0]), *steps, self._host_out(outputs[ipu, 0]), *finished]
            )
            for ipu, steps in enumerate(self._by_ipu(ops))
        ]

    def _pipeline(self, ops: Sequence[Op], depth: int) -> list[Repeat]:
        """On each trip every IPU runs those of its stages that have a micro-batch, and then all hand over."""
        stage_of = {x: op.stage for op in reversed(ops) for x in op.inputs}
        stage_of |= {x: stage_of_result(op) for op in ops for x in op.outputs}
        inputs, outputs = (self._streams(tensors, stage_of) for tensors in (self.graph.inputs, self.graph.outputs))
        work: dict[tuple[int, int], list[Step]] = defaultdict(
            list, {at: [self._host_in(x)] for at, x in inputs.items()}
        )
        copies: dict[int, list[Step]] = defaultdict(list)
        for op, step in self._steps(ops):
            (copies[op.stage] if isinstance(step, LinkCopy) else work[op.ipu, op.stage]).append(step)

        def stage(number: int, body: list[Step]) -> Stage:
            return Stage(number=number, trips=range(number, number + depth), body=body)

        hand_over = Sync(ipus=self.ipus, copies=[stage(number, steps) for number, steps in copies.items()])
        trips: Trees = [[] for _ in self.ipus]
        for (ipu, number), steps in sorted(work.items()):
            trips[ipu].append(stage(number, steps))
        for trip in trips:
            trip.append(hand_over)
        for (ipu, number), tensors in sorted(outputs.items()):
            trips[ipu].append(stage(number, [self._host_out(tensors)]))
        return [Repeat(count=depth + max(map(stage_of_result, ops)), body=trip) for trip in trips]

    def _by_ipu(self, ops: Sequence[Op]) -> Trees:
        """All IPUs come to their copies in the graph's order, so none can wait for one that is waiting for it."""
        trees: Trees = [[] for _ in self.ipus]
        for ends, run in groupby(self._steps(ops), lambda pair: _ends(pair[1])):
            if ends:
                sync = Sync(ipus=ends, copies=[step for _, step in run])
                for ipu in ends:
                    trees[ipu].append(sync)
            else:
                for op, step in run:
                    trees[op.ipu].append(step)
        return trees

    def _steps(self, ops: Sequence[Op]) -> Iterator[tuple[Op, Step]]:
        """A named execution phase loads all its weights first."""
        for _, run in groupby(ops, lambda op: EXECUTION_PHASE in op.origin.annotations and execution_phase(op)):
            steps = [(op, step) for op in run for step in self.lowered.steps[op]]
            if steps and EXECUTION_PHASE in steps[0][0].origin.annotations:
                steps.sort(key=lambda pair: not (isinstance(pair[1], RemoteCopy) and pair[1].is_load))
            yield from steps

    def _streams(
        self, tensors: Mapping[str, Tensor], stage_of: Mapping[Tensor, int]
    ) -> dict[tuple[int, int], list[Tensor]]:
        """By IPU and stage."""
        streams = defaultdict(list)
        for tensor in tensors.values():
            streams[self.lowered.ipu_of[tensor], stage_of.get(tensor, 0)].append(tensor)
        return streams

    def _host_in(self, tensors: Sequence[Tensor]) -> HostCopy:
        placed = [self.lowered.placed[x] for x in tensors]
        return HostCopy.of(placed if self.options.host_io else [], writes=placed)

    def _host_out(self, tensors: Sequence[Tensor]) -> HostCopy:
        placed = [self.lowered.placed[x] for x in tensors]
        return HostCopy.of(placed if self.options.host_io else [], reads=placed)


def _ends(step: Step) -> tuple[int, int] | None:
    return (step.source, step.destination) if isinstance(step, LinkCopy) else None
