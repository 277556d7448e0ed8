"""A module once it is compiled: it takes torch's tensors to the device and back, and keeps the weights in step."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from poptorch import _trees
from poptorch._arguments import matching_tensors
from poptorch._captured import Captured
from poptorch._compile import compile_captured
from poptorch._tensors import to_array, to_tensor
from poptorch._trainer import Trainer
from poptorch._weights import Weights, host_arrays
from poptorch.enums import CommGroupType, ConnectionType
from poptorch.errors import as_poptorch_errors
from poptorch.options import Options


class CompiledModule:
    """With an optimiser it trains. `fetch` copies the weights to the host."""

    def __init__(
        self,
        module: torch.nn.Module,
        captured: Captured,
        options: Options,
        optimizer: torch.optim.Optimizer | None,
        fetch: Callable[[], None],
    ) -> None:
        self.captured = captured
        self._options = options
        self.trainer = Trainer(optimizer, module, options) if optimizer else None
        self.trained = list(self.trainer.parameters) if self.trainer else []
        arrays = host_arrays(module, captured.weights)
        captured.check_weights(arrays)
        with as_poptorch_errors():
            self.compiled = compile_captured(captured, arrays, options, self.trainer.settings if self.trainer else None)
        if options.connection_type != ConnectionType.Always:
            self.compiled.device.detach()
        if self.trainer:
            self.trainer.attach(self.compiled.executable.training, captured.replica_groups)
        self.weights = Weights(module, captured, self.compiled, self.trained, fetch)
        self._anchor_names = {
            short_name: captured.anchor_name(name, self.trained)
            for short_name, (name, *_) in options.anchored_tensors.items()
        }
        self.anchored: dict[str, torch.Tensor] | None = None  # Until the first call.

    def attach(self) -> None:
        """Buffers that only the device has updated keep their values. A trained model's came back as it detached."""
        kept = () if self.trainer else self.captured.updates
        self.weights.upload([name for name in self.weights.writable if name not in kept])
        self.compiled.device.attach()

    def bring_home(self) -> None:
        """Gives the host the trained weights and the optimiser's state, if it lacks them."""
        self.weights.mirror.catch_up()
        if self.trainer:
            self.trainer.state.mirror.catch_up()

    def __call__(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        captured = self.captured
        arguments = matching_tensors(captured.arguments, captured.signature.bind(args, kwargs))
        tensors = dict(zip(captured.inputs, arguments, strict=True))
        self.weights.follow_others()
        results = self._run(tensors)
        if self.compiled.is_synthetic:
            results = {name: np.zeros_like(result) for name, result in results.items()}
        else:
            for name in captured.updates.keys() & tensors.keys():
                self._write_back(tensors[name], results[captured.updates[name]])
        self.anchored = {short_name: _joined(results[name]) for short_name, name in self._anchor_names.items()}
        return _trees.unflatten(captured.results, (_joined(results[name]) for name in captured.outputs))

    def _run(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, np.ndarray]:
        inputs = {
            name: self._for_each_replica(to_array(tensors[name]).reshape(self._options.micro_batches, *spec.shape))
            for name, spec in self.compiled.executable.inputs.items()
        }
        if self.trainer:
            self.trainer.before_call()
        with as_poptorch_errors():
            results = self.compiled.run(inputs)
        if self.trainer:
            self.trainer.state.count_steps(self._options.device_iterations)
            self.weights.after_training_step()
        return results

    def _sources(self) -> np.ndarray:
        """For each micro-batch of each replica, the one of the call's that it reads."""
        replicas, size = self._options.replication_factor, self._options.input_group_size
        groups, replica = replicas // size, np.arange(replicas)
        group = replica // size if self._options.input_cgt == CommGroupType.Consecutive else replica % groups
        return np.add.outer(np.arange(0, self._options.micro_batches, groups), group).ravel()

    def _for_each_replica(self, micro_batches: np.ndarray) -> np.ndarray:
        return micro_batches if self._options.input_group_size == 1 else micro_batches[self._sources()]

    def _write_back(self, tensor: torch.Tensor, values: np.ndarray) -> None:
        _, first_readers = np.unique(self._sources(), return_index=True)
        tensor.detach().copy_(torch.tensor(values[first_readers]).view(tensor.shape))


def _joined(iterations: np.ndarray) -> torch.Tensor:
    """The iterations' results follow each other along the first dimension, as their inputs did."""
    if len(iterations) == 1:
        return to_tensor(iterations[0, ...])
    return to_tensor(iterations).flatten(0, min(1, iterations.ndim - 1))
