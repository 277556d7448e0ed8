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
    """`fetch` is the executor's `copyWeightsToHost`, which the first use of a trained weight calls."""

    def __init__(
        self, module: torch.nn.Module, captured: Captured, compiled: CompiledModel, fetch: Callable[[], None]
    ) -> None:
        self._module = module
        self._captured = captured
        self._variables = compiled.executable.variables
        self.writable = [name for name in captured.weights if name in self._variables]
        self.mirror = Mirror(fetch, module)
        self._known = self._tensors(captured.weights)  # Asking the module for them would fetch them.

    def _tensors(self, names: Iterable[str]) -> dict[str, torch.Tensor]:
        return _host_tensors(self._module, names)

    def upload(self, names: list[str]) -> None:
        if constants := [name for name in names if name not in self._variables]:
            raise Error(f"Cannot write '{constants[0]}' when PopART's constantWeights is set. Call destroy() instead.")
        self._known |= self._tensors(names)
        arrays = {name: to_array(self._known[name]) for name in names}
        self._captured.check_weights(arrays)
        with as_poptorch_errors():
            for name, array in arrays.items():
                self._variables[name] = array

    def download(self) -> None:
        self.mirror.release()
        self.follow_others()
        for name, tensor in self._tensors(self.writable).items():
            tensor.detach().copy_(torch.from_numpy(np.asarray(self._variables[name])))

    def arrays(self) -> dict[str, np.ndarray]:
        """The device's values, with the host's in place of those that were compiled in."""
        self.follow_others()
        constants = [name for name in self._captured.weights if name not in self._variables]
        return host_arrays(self._module, constants) | {name: self._variables[name] for name in self.writable}

    def follow_others(self) -> None:
        """Takes the weights that another wrapper of the same module has trained or loaded."""
        if names := self.mirror.news(self._known):
            logger.debug("Implicit copyWeightsToDevice()")
            self.upload(names)
        self.mirror.mark_seen()

    def overwrite_device(self) -> None:
        released = self.mirror.release()
        try:
            self.upload(self._captured.weights)
        except BaseException:
            self.mirror.mark_stale(released)
            raise
        self.mirror.mark_seen()

    def announce(self) -> None:
        self.mirror.announce(self._tensors(self._captured.weights).values())

    def changed_on_device(self, names: list[str]) -> None:
        if not self.mirror.is_stale:
            tensors = self._tensors(names).values()
            self.mirror.announce(tensors)
            self.mirror.mark_stale(tensors)
