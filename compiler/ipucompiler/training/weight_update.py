"""What an optimiser's rule works with: one weight, its gradient, its state and its hyperparameters."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ipucompiler.builder import Builder
from ipucompiler.errors import Error
from ipucompiler.formats import FLOAT, HALF, widened
from ipucompiler.graph import Origin, Shape, Tensor
from ipucompiler.training.settings import StateType
from ipucompiler.training.step import Formula, State, TrainingStep


def new_variable(builder: Builder, name: str, shape: Shape, dtype: np.dtype, start: float = 0) -> Tensor:
    if name in builder.graph.variables:
        raise Error(f"the optimiser needs the name {name!r}, which one of the model's variables has. Rename that.")
    return builder.variable(name, shape, dtype, start)


class WeightUpdate:
    """If the state is sharded, `weight` and `gradient` come to stand for this replica's shard of each."""

    def __init__(
        self,
        builder: Builder,
        training: TrainingStep,
        name: str,
        gradient: Tensor,
        replicas: int,
        step: Callable[[], Tensor],
    ) -> None:
        self.builder = builder
        self.training = training
        self.settings = training.settings
        self.name = name
        self.origin = Origin(name, self.settings.optimiser)
        self.variable = self.weight = builder.graph.variables[name]
        self.gradient = gradient
        group = self.settings.replica_groups.get(name)
        self.replicas, self.stride = (group.size, group.stride) if group else (replicas, 1)
        """Of the replicas that share the weight."""
        is_large = self.weight.size >= self.settings.min_sharded_elements
        self.sharded = self.settings.shard_state and replicas > 1 and is_large and not group
        self._step = step

    @property
    def step(self) -> Tensor:
        """The number of this update, from 1."""
        return self._step()

    def fixed(self, hyperparameter: str) -> Any:
        return self.training.fixed(self.name, hyperparameter)

    def uses(self, hyperparameter: str) -> bool:
        return self.training.uses(self.name, hyperparameter)

    def coefficient(self, formula: Formula) -> Tensor:
        return self.training.coefficient(self.name, formula)

    def op(self, op_type: str, *operands: Tensor | Formula | float, **attrs: Any) -> Tensor:
        return self.builder.op(op_type, *(self.coefficient(x) if callable(x) else x for x in operands), **attrs)

    def state(self, kind: str, stored_as: StateType, scaling_power: int = 0, start: float = 0) -> Tensor:
        """A variable of the shape of `weight`, which lies as that does."""
        dtype = {"float": widened(self.weight.dtype), "half": HALF, "weight": self.weight.dtype}[stored_as]
        start *= self.training.values[self.name].state_scaling ** scaling_power
        variable = new_variable(self.builder, f"{kind}___{self.name}", self.weight.shape, dtype, start)
        offloaded = self.settings.offload_accumulators if kind == "Accumulator" else self.settings.offload_state
        variable.off_chip = offloaded and self.variable.size >= self.settings.min_offloaded_elements
        variable.like = self.weight
        is_shard = self.sharded and self.weight is not self.variable
        self.training.states[variable.name] = State(self.name, kind, scaling_power, is_shard)
        return variable

    def assign(self, variable: Tensor, value: Tensor) -> Tensor:
        self.builder.op("Assign", variable, value)
        return value

    def squared_norm(self, x: Tensor) -> Tensor:
        """Over all the shards."""
        total = self.builder.reshape(self.builder.reduce("ReduceSumSquare", x, range(x.rank), FLOAT), ())
        return self.op("AllReduce", total, operator="sum", replicas=self.replicas) if self.sharded else total
