"""The host's copy of the weights and the optimiser's state. As on hardware, only `upload` and `download` move it."""

from collections.abc import Iterable, Mapping

import numpy as np
import onnx
from onnx import numpy_helper

import ipusim
from popart.exceptions import errors_as, popart_exception, popart_runtime_error
from popart.prefixes import reservedAccumPrefix, reservedStepPrefix
from popart.replica_settings import GroupedVariable
from popart.tensor_info import TensorInfo


class HostWeights:
    """`state` gives, for each weight, the compiler's variable for each of PopART's tensors of optimiser state."""

    def __init__(
        self,
        executable: "ipusim.Executable",
        initializers: Iterable[onnx.TensorProto],
        state: Mapping[str, Mapping[str, str]],
        grouped: Mapping[str, GroupedVariable],
        group_values: Mapping[str, np.ndarray],
    ) -> None:
        self._executable, self._variables = executable, executable.variables
        self.initializers = {tensor.name: tensor for tensor in initializers}
        self.state = {name: variable for each in state.values() for name, variable in each.items()}
        self._grouped = dict(grouped)
        for weight, group in grouped.items():
            own = (name for name in state.get(weight, ()) if not name.startswith(reservedStepPrefix()))
            self._grouped |= dict.fromkeys(own, group)
        self._of_every_replica: dict[str, np.ndarray] = {}
        self.changed = dict(group_values)
        """The values that are not the model's own, or the optimiser's first ones."""
        # A model that `modelToHost` wrote brings its optimiser's state along.
        saved = self.state.keys() & self.initializers.keys()
        self.write({name: numpy_helper.to_array(self.initializers.pop(name)) for name in saved})
        self.upload()

    def __contains__(self, name: str) -> bool:
        return name in self.initializers or name in self.state

    def __getitem__(self, name: str) -> np.ndarray:
        if name in self.changed:
            return self.changed[name]
        if name in self.initializers:
            return numpy_helper.to_array(self.initializers[name])
        if name not in self.state:
            raise popart_exception(f"Tensor '{name}' is not an initializer of the model, nor an optimizer's state")
        variable = self._variables.tensors[self.state[name]]
        assert variable.load
        # Sharded state starts with one number throughout, so any shard can fill the whole.
        groups = [group.count] if (group := self._grouped.get(name)) and group.count > 1 else []
        return np.resize(variable.load(), groups + self.state_info(name).shape()).astype(variable.dtype)

    def state_info(self, name: str) -> TensorInfo:
        """The host sees the whole of the state, however it is sharded."""
        tensors, training = self._variables.tensors, self._executable.graph.training
        state = training.states.get(self.state[name]) if training else None
        return TensorInfo(tensors[self.state[name]].dtype, tensors[state.weight].shape if state else ())

    def read(self, name: str) -> np.ndarray:
        """What `readWeights` gives: the value, or for some variables that of every replica."""
        if (group := self._grouped.get(name)) and group.reads_every_replica:
            return self._of_every_replica[name] if name in self._of_every_replica else group.by_replica(self[name])
        return self[name]

    def write(self, values: Mapping[str, np.ndarray]) -> None:
        """All of them, or after an error none."""
        for name, value in values.items():
            if (given := TensorInfo(value)) != (held := TensorInfo(self[name])):
                raise popart_runtime_error(
                    f"Trying to reset weights using tensor with non matching tensor info. "
                    f"Tensor ID: {name}, {given} against {held}"
                )
            if self.state.get(name, name) not in self._variables and not np.array_equal(value, self[name]):
                raise popart_runtime_error(f"Tensor '{name}' was compiled as a constant, and cannot change.")
        self.changed |= values
        self._of_every_replica = {name: x for name, x in self._of_every_replica.items() if name not in values}

    def upload(self) -> None:
        variables, state = self._variables, {}
        for name in (*self.initializers, *self.state):
            if name not in self.changed:
                variables.held.pop(self.state.get(name, name), None)
            elif name in self._grouped:
                variables.set_by_replica(self.state.get(name, name), self._grouped[name].by_replica(self.changed[name]))
            elif name in self.state and not name.startswith(reservedAccumPrefix()):
                state[self.state[name]] = self.changed[name]
            elif (variable := self.state.get(name, name)) in variables:
                variables[variable] = self.changed[name]
        if state:
            with errors_as():
                self._executable.training.write_state(state)

    def download(self) -> None:
        variables, state = self._variables, self._executable.training.read_state() if self.state else {}
        for name in (*self.initializers, *self.state):
            variable = self.state.get(name, name)
            if group := self._grouped.get(name):
                self._of_every_replica[name] = variables.by_replica(variable)
                self.changed[name] = group.by_group(self._of_every_replica[name])
            elif variable in variables:
                self.changed[name] = state[variable] if variable in state else variables[variable]
