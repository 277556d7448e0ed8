"""The module's parameters and buffers, and their copies on the device."""

from collections.abc import Callable, Iterable

import numpy as np
import torch

from popart.compiled_model import CompiledModel
from poptorch._captured import Captured, module_state
from poptorch._logging import logger
from poptorch._mirror import Mirror
from poptorch._tensors import to_array
from poptorch.errors import Error, as_poptorch_errors


def host_arrays(module: torch.nn.Module, names: Iterable[str]) -> dict[str, np.ndarray]:
    return {name: to_array(tensor) for name, tensor in _host_tensors(module, names).items()}


def _host_tensors(module: torch.nn.Module, names: Iterable[str]) -> dict[str, torch.Tensor]:
    state = module_state(module)
    if missing := [name for name in names if name not in state]:
        raise Error(f"The compiled model has the weight '{missing[0]}', which the module lacks.")
    return {name: state[name] for name in names}


class Weights:
    """`fetch` is the executor's `copyWeightsToHost`, which the first use of a weight after a training step calls."""

    def __init__(
        self,
        module: torch.nn.Module,
        captured: Captured,
        compiled: CompiledModel,
        trained: list[str],
        fetch: Callable[[], None],
    ) -> None:
        self._module = module
        self._captured = captured
        self._variables = compiled.executable.variables
        self.writable = [name for name in captured.weights if name in self._variables]
        self._learnt = [*trained, *(name for name in self.writable if name in captured.updates)] if trained else []
        self.mirror = Mirror(fetch, module)
        self._known: dict[str, torch.Tensor] = {}
        """The tensors that the device's weights came from. A layer that has since replaced one is left alone."""
        self._look_up(captured.weights)
        self.upload(list(captured.replica_groups))
        self._separate_memory()

    def _look_up(self, names: list[str]) -> dict[str, torch.Tensor]:
        tensors = _host_tensors(self._module, names)
        self._known |= tensors
        return tensors

    def _separate_memory(self) -> None:
        """The device has a copy of each weight, so on the host one's new values would overwrite another's."""
        changing, owners = {*self._learnt, *self._captured.updates}, dict[int, str]()
        for name, tensor in self._known.items():
            owner = owners.setdefault(tensor.data_ptr(), name)
            if owner != name and tensor.numel() and not changing.isdisjoint((owner, name)):
                tensor.data = tensor.detach().clone()
                logger.warning("'%s' no longer shares memory with '%s'. To tie them, use one tensor.", name, owner)

    def _follow_buffers(self) -> None:
        """`half()` and its like give a module new buffers, but keep its parameters."""
        for name, buffer in self._module.named_buffers():
            if name in self._known and buffer.shape == self._known[name].shape:
                self._known[name] = buffer

    def upload(self, names: list[str]) -> None:
        if constants := [name for name in names if name not in self._variables]:
            raise Error(f"Cannot write '{constants[0]}' when PopART's constantWeights is set. Call destroy() instead.")
        arrays = {name: to_array(tensor) for name, tensor in self._look_up(names).items()}
        self._captured.check_weights(arrays)
        with as_poptorch_errors():
            for name, array in arrays.items():
                if groups := self._captured.replica_groups.get(name):
                    self._variables.set_by_replica(name, groups.by_replica(array))
                else:
                    self._variables[name] = array

    def _read(self, name: str) -> np.ndarray:
        groups = self._captured.replica_groups.get(name)
        return groups.by_group(self._variables.by_replica(name)) if groups else self._variables[name]

    def overwrite_device(self) -> None:
        with self.mirror.released():
            self.upload(self._captured.weights)
        self.mirror.mark_seen()

    def download(self) -> None:
        if not self._learnt:  # A training step has done so.
            self._follow_buffers()
        with self.mirror.released():
            self.follow_others()
            for name in self._learnt or self.writable:
                self._known[name].detach().copy_(torch.from_numpy(self._read(name)))

    def arrays(self) -> dict[str, np.ndarray]:
        """The device's values, with the host's in place of those that were compiled in."""
        self.follow_others()
        constants = [name for name in self._captured.weights if name not in self._variables]
        return host_arrays(self._module, constants) | {name: self._read(name) for name in self.writable}

    def follow_others(self) -> None:
        """Takes the weights that another wrapper of the same module has trained or loaded."""
        if names := self.mirror.news(self._known):
            logger.debug("Implicit copyWeightsToDevice()")
            self.upload(names)
        self.mirror.mark_seen()

    def announce(self) -> None:
        self.mirror.announce(self._known.values())

    def after_training_step(self) -> None:
        """Frozen weights are watched too: whoever changes one is about to copy them all to the device."""
        if not self.mirror.is_stale:
            self._follow_buffers()
            self.mirror.announce(self._known[name] for name in self._learnt)
            self.mirror.mark_stale(self._known.values())
