"""The wrapped model: it compiles at its first call, and then runs on the simulated device."""

import datetime
import time
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

import ipusim
from popart.compiled_model import CompiledModel
from popart.ir_json import serialize_ir
from poptorch import _archive, _trees
from poptorch._arguments import matching_tensors
from poptorch._captured import Captured, module_state
from poptorch._compile import compile_captured, refuse_unsupported
from poptorch._hooks import compile_hooks
from poptorch._logging import follow_environment, logger
from poptorch._tensors import to_array, to_tensor
from poptorch._timing import Timing
from poptorch.enums import ConnectionType, OutputMode
from poptorch.errors import ArgumentTypeError, Error, UsageError, as_poptorch_errors, not_supported, require
from poptorch.options import Options
from poptorch.scopes import module_repr


class PoplarExecutor(Timing):
    """Made by `inferenceModel`, `trainingModel` and `load`. Attributes that it lacks are those of the user's module.

    As on hardware, the device has its own copy of the weights, and only the `copy...` methods move them.
    """

    def __init__(
        self,
        model: torch.nn.Module | None,
        options: Options | None,
        training: bool = False,
        optimizer: torch.optim.Optimizer | None = None,
    ) -> None:
        if not isinstance(options, Options | None):
            raise ArgumentTypeError("Invalid type of 'options' argument: it must be a poptorch.Options, or None.")
        self._options = Options() if options is None else options.clone()
        if self._options.defaultOutputMode():
            self._options.outputMode(OutputMode.Final if training else OutputMode.All)
        require(
            training or self._options.Training.gradient_accumulation == 1,
            "Options.Training.gradientAccumulation should be left to its default value (1) for inference.",
        )
        for used in (options or self._options, self._options):
            used._freeze()
        self._module = model
        self._training = training
        self._optimizer = optimizer
        self._loaded_state: dict[str, torch.Tensor] = {}  # The host's weights, if there is no module.
        self._built: tuple[Captured, CompiledModel] | None = None
        self._anchored: dict[str, np.ndarray] | None = None
        self._compile_seconds = 0.0

    @property
    def model(self) -> torch.nn.Module:
        if self._module is None:
            raise Error(
                "A model from poptorch.load has no torch module, because files hold no pickled code. Build the module, "
                "wrap it with poptorch.inferenceModel, and call loadExecutable(filename) on that."
            )
        return self._module

    @property
    def options(self) -> Options:
        return self._options

    def __getattr__(self, name: str) -> Any:
        module = vars(self).get("_module")
        if module is None or name.startswith("__"):
            raise AttributeError(f"This PoplarExecutor has no attribute '{name}'.")
        return getattr(module, name)

    def __repr__(self) -> str:
        return "PoplarExecutor(loaded from a file)" if self._module is None else module_repr(self._module)

    # Compiling

    def isCompiled(self) -> bool:
        return self._built is not None

    def _require_built(self) -> tuple[Captured, CompiledModel]:
        if self._built is None:
            raise UsageError("Model has not been compiled or has been destroyed. Call it, or its compile method.")
        return self._built

    @property
    def _captured(self) -> Captured:
        return self._require_built()[0]

    @property
    def _compiled(self) -> CompiledModel:
        return self._require_built()[1]

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Compiles for arguments like these, without running."""
        if self._built:
            logger.warning("Call to compile() ignored: the executable is already compiled")
            return
        self._refuse_unsupported()
        from poptorch._capture import capture  # The exporter takes a second to import.

        started = time.perf_counter()
        with compile_hooks():
            self._build(capture(self.model, args, kwargs, self._options))
            self._compile_seconds = time.perf_counter() - started

    def _refuse_unsupported(self) -> None:
        follow_environment()
        if self._training:
            raise not_supported("poptorch.trainingModel", "training")
        refuse_unsupported(self._options)

    def _build(self, captured: Captured) -> None:
        with as_poptorch_errors():
            compiled = compile_captured(captured, self._host_weights(captured.weights), self._options)
        if self._options.connection_type != ConnectionType.Always:
            compiled.device.detach()
        self._built, self._anchored = (captured, compiled), None

    def compilationTime(self) -> datetime.timedelta:
        self._require_built()
        return datetime.timedelta(seconds=self._compile_seconds)

    def destroy(self) -> None:
        """Frees the compiled model. The next call compiles again."""
        self._built = self._anchored = None

    def _debugGetPopartIR(self) -> str:
        return serialize_ir(self._compiled.executable.graph)

    def getTensorNames(self) -> list[str]:
        return self._captured.tensor_names()

    def getProfile(self) -> "ipusim.Profile":
        """The simulator's profile of one call. Graphcore's PopTorch has no such method."""
        return self._compiled.profile

    # Running

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._require_online()
        if not self._built:
            self.compile(*args, **kwargs)
        captured, compiled = self._require_built()
        arguments = matching_tensors(captured.arguments, captured.signature.bind(args, kwargs))
        tensors = dict(zip(captured.inputs, arguments, strict=True))
        if not compiled.device.isAttached:
            self.attachToDevice()
        specs = compiled.executable.inputs
        with as_poptorch_errors():
            results = compiled.run(
                {name: to_array(tensors[name]).reshape(compiled.batches, *spec.shape) for name, spec in specs.items()}
            )
        if compiled.is_synthetic:
            results = {name: np.zeros_like(result) for name, result in results.items()}
        else:
            for name in captured.updates.keys() & tensors.keys():
                tensors[name].detach().copy_(torch.tensor(results[captured.updates[name]]).view(tensors[name].shape))
        self._anchored = {anchor[0]: results[anchor[0]].copy() for anchor in self._options.anchored_tensors.values()}
        if self._options.log_cycle_count:
            logger.info("Total number of IPU cycles: %d", self.cycleCount())
        return _trees.unflatten(captured.results, (_joined(results[name]) for name in captured.outputs))

    def _require_run(self) -> Mapping[str, np.ndarray]:
        if self._anchored is None:
            raise UsageError("Please run the model at least once before asking for this.")
        return self._anchored

    def getAnchoredTensor(self, short_name: str) -> torch.Tensor:
        anchors = self._options.anchored_tensors
        require(short_name in anchors, f"No tensor with name {short_name} found. Add it with Options.anchorTensor.")
        return _joined(self._require_run()[anchors[short_name][0]])

    def cycleCount(self) -> int:
        """The simulated cycles of one call."""
        if not self._options.log_cycle_count:
            raise Error("Cycle count logging is disabled. Please set option logCycleCount to True.")
        if self._anchored is None:
            raise Error("Please run the model at least once before obtaining cycle count.")
        return int(self.getProfile().to_dict()["cycles"]["total"])

    @property
    def rng_state(self) -> list[int]:
        return list(self._compiled.random_state)

    @rng_state.setter
    def rng_state(self, state: list[int]) -> None:
        is_valid = len(state) == 2 and all(isinstance(part, int) and 0 <= part < 2**64 for part in state)
        require(is_valid, f"rng_state takes what it gave: the seed and a count of micro-batches, not {state!r}.")
        self._compiled.random_state = (state[0], state[1])

    def setOptimizer(self, optimizer: torch.optim.Optimizer) -> None:
        raise not_supported("setOptimizer", "training")

    # The device

    def _require_online(self) -> None:
        require(
            self._options.connection_type != ConnectionType.Never,
            "Trying to run a model on an offline device (ConnectionType.Never): "
            "use model.compile(inputs) instead of model(inputs).",
        )

    def isAttachedToDevice(self) -> bool:
        return self.isCompiled() and self._compiled.device.isAttached

    def detachFromDevice(self) -> None:
        require(self._compiled.device.isAttached, "Device is not attached")
        self._compiled.device.detach()

    def attachToDevice(self) -> None:
        """Attaches, and uploads the host's weights. Buffers that the model itself updates keep their values."""
        self._require_online()
        require(not self._compiled.device.isAttached, "Device is already attached")
        self._upload([name for name in self._compiled.executable.variables if name not in self._captured.updates])
        self._compiled.device.attach()

    # Weights

    def _host_state(self) -> dict[str, torch.Tensor]:
        return self._loaded_state if self._module is None else module_state(self._module)

    def _host_weights(self, names: Iterable[str]) -> dict[str, np.ndarray]:
        state = self._host_state()
        if missing := [name for name in names if name not in state]:
            raise Error(f"The compiled model has the weight '{missing[0]}', which the module lacks.")
        return {name: to_array(state[name]) for name in names}

    def _upload(self, names: list[str]) -> None:
        variables = self._compiled.executable.variables
        if constants := [name for name in names if name not in variables]:
            raise Error(f"Cannot write '{constants[0]}' when PopART's constantWeights is set. Call destroy() instead.")
        weights = self._host_weights(names)
        self._captured.check_weights(weights)
        with as_poptorch_errors():
            for name, array in weights.items():
                variables[name] = array

    def copyWeightsToDevice(self) -> None:
        self._upload(self._captured.weights)

    def copyNamedBuffersToDevice(self) -> None:
        require(self._options.updatable_named_buffers, "No buffers marked as updatable: see updatableNamedBuffers.")
        self._upload(self._options.updatable_named_buffers)

    def copyWeightsToHost(self) -> None:
        state, variables = self._host_state(), self._compiled.executable.variables
        for name in self._captured.weights:
            if name in variables:
                state[name].detach().copy_(torch.tensor(variables[name]))

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, torch.Tensor]:
        return dict(self._loaded_state) if self._module is None else self._module.state_dict(*args, **kwargs)

    def load_state_dict(self, state_dict: Mapping[str, torch.Tensor], strict: bool = True) -> Any:
        """Loads the weights into the module, and onto the device."""
        result = self.model.load_state_dict(state_dict, strict)
        if self._built:
            self.copyWeightsToDevice()
        return result

    # Files

    def save(self, filename: _archive.FileName, export_model: bool = True, save_rng_state: bool = True) -> None:
        """With `export_model`, the file holds the device's weights too, and `poptorch.load` can run it."""
        captured, variables = self._captured, self._compiled.executable.variables
        weights = None
        if export_model:
            weights = self._host_weights(captured.weights) | {name: variables[name] for name in variables}
        with as_poptorch_errors():
            rng_state = self.rng_state if save_rng_state else None
            _archive.write(filename, _archive.Archive(captured, self._options, weights, rng_state))

    def compileAndExport(
        self, filename: _archive.FileName, *args: Any, export_model: bool = True, **kwargs: Any
    ) -> None:
        if not self._built:
            self.compile(*args, **kwargs)
        self.save(filename, export_model)

    def loadExecutable(self, filename: _archive.FileName) -> None:
        """Takes the graph from a file in place of capturing it. The weights are the module's."""
        self._load(_archive.read(filename))

    def _load(self, archive: _archive.Archive) -> None:
        self._refuse_unsupported()
        saved, own = archive.options.micro_batches, self._options.micro_batches
        require(saved == own, f"The file was compiled for {saved} micro-batches a call, but the options give {own}.")
        archive.captured.check_weights(self._host_weights(archive.captured.weights))
        self._build(archive.captured)
        if archive.rng_state is not None:
            self.rng_state = archive.rng_state


def _joined(iterations: np.ndarray) -> torch.Tensor:
    """The iterations' results follow each other along the first dimension, as their inputs did."""
    if len(iterations) == 1:
        return to_tensor(iterations[0, ...])
    return to_tensor(iterations).flatten(0, min(1, iterations.ndim - 1))
