"""The ways to get a PoplarExecutor."""

from collections.abc import Callable
from typing import Any

import torch

from poptorch import _archive, optim
from poptorch._hyperparameters import kind_of
from poptorch.enums import ConnectionType, OutputMode
from poptorch.errors import ArgumentTypeError, UsageError, require
from poptorch.executor import PoplarExecutor
from poptorch.options import Options

_DEFAULT_LEARNING_RATE = 0.01


class _Callable(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function


def _as_module(model: Any) -> torch.nn.Module:
    if not callable(model):
        raise ArgumentTypeError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    if isinstance(model, PoplarExecutor):
        return model.model
    return model if isinstance(model, torch.nn.Module) else _Callable(model)


def _own_options(options: Options | None, output_mode: OutputMode) -> Options:
    """A frozen copy, with `output_mode` unless the script has chosen one. The script's options freeze too."""
    if not isinstance(options, Options | None):
        raise ArgumentTypeError("Invalid type of 'options' argument: it must be a poptorch.Options, or None.")
    own = Options() if options is None else options.clone()
    if own.defaultOutputMode():
        own.outputMode(output_mode)
    for used in (options or own, own):
        used._freeze()
    return own


def inferenceModel(model: Callable[..., Any], options: Options | None = None) -> PoplarExecutor:
    """Wraps a module so that calls run on the simulated device."""
    own = _own_options(options, OutputMode.All)
    require(
        own.Training.gradient_accumulation == 1,
        "Options.Training.gradientAccumulation should be left to its default value (1) for inference.",
    )
    return PoplarExecutor(_as_module(model), own)


def trainingModel(
    model: Callable[..., Any], options: Options | None = None, optimizer: torch.optim.Optimizer | None = None
) -> PoplarExecutor:
    """Wraps a module whose `forward` computes a loss. Each call also runs the backward pass and the optimiser."""
    module = _as_module(model)
    if optimizer is None:
        require(list(module.parameters()), "There is nothing to train: the optimizer got an empty parameter list.")
        optimizer = optim.SGD(module.parameters(), lr=_DEFAULT_LEARNING_RATE)
    kind_of(optimizer)
    return PoplarExecutor(module, _own_options(options, OutputMode.Final), optimizer)


def load(filename: _archive.FileName, edit_opts_fn: Callable[[Options], Any] | None = None) -> PoplarExecutor:
    """A runnable model from a file that `save` or `compileAndExport` wrote."""
    archive = _archive.read(filename)
    if archive.weights is None:
        raise UsageError(
            f"{filename} is a valid PopTorch file but was created with 'export_model=False', so it has no weights. "
            "Wrap the module with poptorch.inferenceModel or trainingModel, and call loadExecutable on that."
        )
    options = archive.options.clone()
    if options.connection_type == ConnectionType.Never:
        options.connectionType(ConnectionType.Always)
    if edit_opts_fn:
        edit_opts_fn(options)
    with _archive.reading(filename):
        module = _archive.SavedWeights(archive.weights, archive.captured.parameters)
        optimizer = archive.optimizer.build(dict(module.named_parameters())) if archive.optimizer else None
    executor = PoplarExecutor(module, _own_options(options, options.output_mode), optimizer)
    executor._load(archive)
    return executor
