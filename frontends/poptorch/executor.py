"""The wrapped model: it compiles at its first call, and then runs on the simulated device."""

import datetime
import time
from collections.abc import Mapping
from typing import Any

import torch

import ipusim
from popart.compiled_model import CompiledModel
from popart.ir_json import serialize_ir
from poptorch import _archive
from poptorch._captured import Captured
from poptorch._compiled_module import CompiledModule
from poptorch._hooks import compile_hooks
from poptorch._hyperparameters import kind_of
from poptorch._logging import follow_environment, logger
from poptorch._timing import Timing
from poptorch._tracing import isRunningOnIpu
from poptorch.enums import ConnectionType
from poptorch.errors import Error, UsageError, as_poptorch_errors, require
from poptorch.options import Options
from poptorch.scopes import module_repr


class PoplarExecutor(Timing):
    """Made by `inferenceModel`, `trainingModel` and `load`. Attributes that it lacks are those of the user's module.

    As on hardware, the device has its own copy of the weights. Trained ones come back when the host next uses them.
    """

    def __init__(
        self, model: torch.nn.Module, options: Options, optimizer: torch.optim.Optimizer | None = None
    ) -> None:
        self._module = model
        self._options = options
        self._optimizer = optimizer
        self._was_in_training_mode = model.training
        self._built: CompiledModule | None = None
        self._compile_seconds = 0.0

    @property
    def model(self) -> torch.nn.Module:
        if isinstance(self._module, _archive.SavedWeights):
            raise Error(
                "A model from poptorch.load has no torch module, because files hold no pickled code. Build the module, "
                "wrap it with poptorch.inferenceModel or trainingModel, and call loadExecutable(filename) on that."
            )
        return self._module

    @property
    def options(self) -> Options:
        return self._options

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_module" not in vars(self):
            raise AttributeError(f"This PoplarExecutor has no attribute '{name}'.")
        return getattr(self._module, name)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no device, and compiles for itself."""
        return vars(self) | {"_built": None}

    def __repr__(self) -> str:
        return module_repr(self._module)

    def train(self, mode: bool = True) -> torch.nn.Module:
        self._was_in_training_mode |= mode
        return self._module.train(mode)

    # Compiling

    def isCompiled(self) -> bool:
        return self._built is not None

    @property
    def _on_device(self) -> CompiledModule:
        if self._built is None:
            raise UsageError("Model has not been compiled or has been destroyed. Call it, or its compile method.")
        return self._built

    @property
    def _compiled(self) -> CompiledModel:
        return self._on_device.compiled

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Compiles for arguments like these, without running."""
        if self._built:
            logger.warning("Call to compile() ignored: the executable is already compiled")
            return
        follow_environment()
        from poptorch._capture import capture  # The exporter takes a second to import.

        started, trains = time.perf_counter(), self._optimizer is not None
        # Scripts wrap a module for training and for inference, switch it between the two, and only then call either.
        mode = (any if trains else all)((self._was_in_training_mode, self._module.training))
        with compile_hooks():
            self._build(capture(self.model, args, kwargs, self._options, trains, mode))
            self._compile_seconds = time.perf_counter() - started

    def _build(self, captured: Captured) -> None:
        self._built = CompiledModule(self._module, captured, self._options, self._optimizer, self._copy_implicitly)

    def compilationTime(self) -> datetime.timedelta:
        require(self._built, "Please compile the model before obtaining compilation time.")
        return datetime.timedelta(seconds=self._compile_seconds)

    def destroy(self) -> None:
        """Frees the compiled model, once the host has what it has learnt. The next call compiles again."""
        if self._built:
            self._built.bring_home()
        self._built = None

    def _debugGetPopartIR(self) -> str:
        return serialize_ir(self._compiled.executable.graph)

    def getTensorNames(self) -> list[str]:
        return self._on_device.captured.tensor_names(self._on_device.trained)

    def getProfile(self) -> "ipusim.Profile":
        """The simulator's profile of one call. Graphcore's PopTorch has no such method."""
        return self._compiled.profile

    # Running

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        require(not isRunningOnIpu(), "A model cannot call a wrapped model. Call the module that it wraps: `.model`.")
        self._require_online()
        if not self._built:
            self.compile(*args, **kwargs)
        if not self.isAttachedToDevice():
            self.attachToDevice()
        results = self._on_device(args, kwargs)
        if self._options.log_cycle_count:
            logger.info("Total number of IPU cycles: %d", self.cycleCount())
        return results

    def getAnchoredTensor(self, short_name: str) -> torch.Tensor:
        known = self._options.anchored_tensors
        require(short_name in known, f"No tensor with name {short_name} found. Add it with Options.anchorTensor.")
        if not self._built or self._built.anchored is None:
            raise UsageError("Please run the model at least once before asking for an anchored tensor.")
        return self._built.anchored[short_name]

    def cycleCount(self) -> int:
        """The simulated cycles of one call."""
        if not self._options.log_cycle_count:
            raise Error("Cycle count logging is disabled. Please set option logCycleCount to True to enable it.")
        if not self._built or self._built.anchored is None:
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
        """Takes the optimiser's present settings, with no new compilation. Its state carries on."""
        require(self._optimizer is not None, "setOptimizer needs a poptorch.trainingModel: this model does not train.")
        kind_of(optimizer)
        if self._built and self._built.trainer:
            self._built.trainer.set_optimizer(optimizer)
        self._optimizer = optimizer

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
        self._on_device.bring_home()
        self._compiled.device.detach()

    def attachToDevice(self) -> None:
        """Attaches, and uploads the host's weights."""
        self._require_online()
        require(not self._compiled.device.isAttached, "Device is already attached")
        self._on_device.attach()

    # Weights

    def copyWeightsToDevice(self) -> None:
        """As on hardware, this overwrites trained weights that the host has not yet read."""
        self._on_device.weights.overwrite_device()

    def copyNamedBuffersToDevice(self) -> None:
        require(self._options.updatable_named_buffers, "No buffers marked as updatable: see updatableNamedBuffers.")
        self._on_device.weights.upload(self._options.updatable_named_buffers)

    def copyWeightsToHost(self) -> None:
        self._on_device.weights.download()

    def copyWeightsToHostIfNeeded(self) -> bool:
        return self._built is not None and self._built.weights.mirror.catch_up()

    def _copy_implicitly(self) -> None:
        logger.debug("Implicit copyWeightsToHost()")
        self.copyWeightsToHost()

    def load_state_dict(self, state_dict: Mapping[str, torch.Tensor], strict: bool = True) -> Any:
        """Loads the weights into the module, and onto the device."""
        result = self._module.load_state_dict(state_dict, strict)
        if self._built:
            logger.debug("load_state_dict: implicit copyWeightsToDevice()")
            self.copyWeightsToDevice()
            self._built.weights.announce()
        return result

    # Files

    def save(self, filename: _archive.FileName, export_model: bool = True, save_rng_state: bool = True) -> None:
        """With `export_model`, the file holds the weights and the optimiser, and `poptorch.load` can run it."""
        built = self._on_device
        archive = _archive.Archive(built.captured, self._options, self.rng_state if save_rng_state else None)
        if export_model:
            archive.weights = built.weights.arrays()
            archive.optimizer = built.trainer.record() if built.trainer else None
        with as_poptorch_errors():
            _archive.write(filename, archive)

    def compileAndExport(
        self, filename: _archive.FileName, *args: Any, export_model: bool = True, **kwargs: Any
    ) -> None:
        if not self._built:
            self.compile(*args, **kwargs)
        self.save(filename, export_model)

    def loadExecutable(self, filename: _archive.FileName) -> None:
        """Takes the graph from a file in place of capturing it. The weights and the optimiser are this model's."""
        self._load(_archive.read(filename))

    def _load(self, archive: _archive.Archive) -> None:
        follow_environment()
        saved, own = archive.options.micro_batches, self._options.micro_batches
        require(saved == own, f"The file was compiled for {saved} micro-batches a call, but the options give {own}.")
        require(
            (archive.captured.loss is None) == (self._optimizer is None),
            f"The file needs a poptorch.{'trainingModel' if archive.captured.loss else 'inferenceModel'}.",
        )
        if self._built:
            self._built.bring_home()
        self._build(archive.captured)
        if archive.rng_state is not None:
            self.rng_state = archive.rng_state
