"""The way from each gradient to its new weight: accumulate, reduce over replicas, clip, and apply the optimiser."""

from collections.abc import Container, Mapping, Sequence
from functools import reduce

from ipucompiler.builder import Builder
from ipucompiler.formats import FLOAT, widened
from ipucompiler.graph import Graph, Op, Origin, Phase, Tensor
from ipucompiler.options import Options
from ipucompiler.passes.aliases import Storage
from ipucompiler.training import optimisers
from ipucompiler.training.loss_scale import SCALE_FACTOR, adjust_scale
from ipucompiler.training.step import STEP_COUNTER, TrainingStep
from ipucompiler.training.weight_update import WeightUpdate, new_variable

_CLIP_EPSILON = 1e-6
"""Keeps a norm of zero from being divided by, as in torch."""


def add_update(
    graph: Graph, training: TrainingStep, gradients: Mapping[str, Tensor], tracked: Sequence[Tensor], options: Options
) -> None:
    """`tracked` are the gradients that steer an automatic loss scale."""
    graph.defers_update = options.accumulate > 1
    _Updater(graph, training, options).run(gradients, tracked)


class _Updater:
    def __init__(self, graph: Graph, training: TrainingStep, options: Options) -> None:
        self.graph = graph
        self.training = training
        self.settings = training.settings
        self.options = options
        self.builder = Builder(graph)
        self.shared_origin = Origin("optimiser", self.settings.optimiser)
        self.step: Tensor | None = None
        self.accumulators: dict[WeightUpdate, Tensor] = {}
        self.combined: set[WeightUpdate] = set()

    def run(self, gradients: Mapping[str, Tensor], tracked: Sequence[Tensor]) -> None:
        changed = {} if self.graph.defers_update else self._take_assignments(gradients)
        first_new = len(self.graph.ops)
        updates = {
            name: WeightUpdate(self.builder, self.training, name, gradient, self.options.replicas, self._count_step)
            for name, gradient in gradients.items()
        }
        for name, value in changed.items():
            updates[name].weight = value
        clips = [
            [updates[name] for name in (updates if clip.weights is None else clip.weights) if name in updates]
            for clip in self.settings.all_clips
        ]
        clipped = dict.fromkeys(update for members in clips for update in members)
        if self.settings.automatic_scaling:
            adjust_scale(self.builder, self.training, tracked, self.shared_origin, self.options.replicas)
        elif self.settings.combine_accumulator:
            self.combined = {u for u in updates.values() if u not in clipped and optimisers.can_combine(u)}
        if self.graph.defers_update:
            for update in updates.values():
                self._accumulate(update)
        self.builder.phase = Phase.UPDATE
        for members in filter(None, clips):
            for update in members:
                self._reduce(update)
            factor = self._clipping_factor(members)
            for update in members:
                self._apply(update, factor)
        for update in (update for update in updates.values() if update not in clipped):
            self._reduce(update)
            self._apply(update)
        self._run_early(first_new, {update.origin: update.variable for update in updates.values()}, gradients)

    def _take_assignments(self, weights: Container[str]) -> dict[str, Tensor]:
        """A variable is assigned once, so the update starts from what the forward pass would have stored in it."""
        taken = [op for op in self.graph.ops if op.type == "Assign" and op.inputs[0].name in weights]
        for op in taken:
            self.graph.ops.remove(op)
        return {op.inputs[0].name: op.inputs[1] for op in taken}

    def _count_step(self) -> Tensor:
        if not self.step:
            origin, self.builder.origin = self.builder.origin, self.shared_origin
            counter = new_variable(self.builder, STEP_COUNTER, (), FLOAT)
            self.step = self.builder.add(counter, 1)
            self.builder.op("Assign", counter, self.step)
            self.builder.origin = origin
        return self.step

    def _accumulate(self, u: WeightUpdate) -> None:
        """A mean is taken as the gradients come, so that a half accumulator holds no more than one of them."""
        self.builder.follow(u.gradient.producer or self.graph.ops[-1]).phase = Phase.BACKWARD
        is_mean = self.settings.reduction == "mean"
        share = 1 / self.options.accumulate if is_mean else 1
        if u in self.combined:
            total = optimisers.combined_velocity(u)
            # The replicas' velocities can only be averaged, since each holds the old one too.
            share = share if is_mean else u.replicas
            rate = u.coefficient(lambda h: share * optimisers.combined_rate(h))
        else:
            total, rate = u.state("Accumulator", self.settings.accumulator_type), self.builder.constant(share, FLOAT)
        u.assign(total, u.op("ScaledAdd", total, u.gradient, rate))
        u.gradient = self.accumulators[u] = total

    def _reduce(self, u: WeightUpdate) -> None:
        self.builder.origin, replicas = u.origin, u.replicas
        operator = "mean" if u in self.combined and self.graph.defers_update else self.settings.reduction
        if u.sharded:
            u.gradient = u.op("ReduceScatter", u.gradient, operator=operator, replicas=replicas)
        elif replicas > 1:
            u.gradient = u.op("AllReduce", u.gradient, operator=operator, replicas=replicas, stride=u.stride)
        if self.settings.automatic_scaling:
            u.gradient = u.op(
                "Div", self.builder.cast(u.gradient, widened(u.gradient.dtype)), self.graph.variables[SCALE_FACTOR]
            )

    def _clipping_factor(self, members: list[WeightUpdate]) -> Tensor:
        squares = []
        for update in members:
            self.builder.origin = update.origin
            squares.append(update.squared_norm(update.gradient))
        self.builder.origin, u = self.shared_origin, members[0]
        norm = u.op("Add", u.op("Sqrt", reduce(self.builder.add, squares)), lambda h: _CLIP_EPSILON * h.loss_scaling)
        return u.op("Min", u.op("Div", lambda h: h.max_gradient_norm * h.loss_scaling, norm), 1)

    def _apply(self, u: WeightUpdate, clipping_factor: Tensor | None = None) -> None:
        builder, variable = self.builder, u.variable
        builder.origin = u.origin
        if u.sharded:
            u.weight = u.op("ReduceScatter", variable, operator="local", replicas=u.replicas)
        elif u.gradient is not self.accumulators.get(u):
            u.gradient = u.op("Rearrange", u.gradient)
            u.gradient.like = variable
        if clipping_factor:
            u.gradient = builder.mul(u.gradient, clipping_factor)
        if u in self.combined:
            if not (velocity := self.accumulators.get(u)):
                velocity = optimisers.combined_velocity(u)
                u.gradient = u.op("ScaledAdd", velocity, u.gradient, optimisers.combined_rate)
            value = optimisers.combined_sgd(u, velocity)
        else:
            value = optimisers.RULES[self.settings.optimiser](u)
            if accumulator := self.accumulators.get(u):
                u.assign(accumulator, u.op("Zero", accumulator))
        if u.sharded:
            gathered = u.op("AllGather", value, replicas=u.replicas)
            flat = builder.slice(builder.reshape(gathered, (gathered.size,)), 0, 0, variable.size)
            value = builder.reshape(flat, variable.shape)
        u.assign(variable, value)

    def _run_early(self, first_new: int, weights: Mapping[Origin, Tensor], gradients: Mapping[str, Tensor]) -> None:
        """Move each new op up to where its inputs are ready, so that a gradient is used up as soon as it is known.

        A weight's update waits for the last op that reads it, and can then overwrite it.
        """
        ops, storage = self.graph.ops, Storage(self.graph)
        place: dict[Op | None, int] = {op: at for at, op in enumerate(ops[:first_new])}
        last_read = {root: at for at, op in enumerate(ops[:first_new]) for x in op.inputs for root in storage[x]}
        backward = next((at for at, op in enumerate(ops[:first_new]) if op.phase is Phase.BACKWARD), first_new)
        for op in ops[first_new:]:
            ready = [backward, *(place.get(x.producer, 0) for x in op.inputs)]
            if weight := weights.get(op.origin):
                ready += [last_read.get(weight, 0), place.get(gradients[op.name].producer, 0)]
            place[op] = len(ops) if op.phase is Phase.UPDATE and self.graph.defers_update else max(ready)
        ops.sort(key=place.__getitem__)
