"""The ways to get a PoplarExecutor."""

from collections.abc import Callable
from typing import Any

import torch

from poptorch import _archive
from poptorch.enums import ConnectionType
from poptorch.errors import ArgumentTypeError, UsageError
from poptorch.executor import PoplarExecutor
from poptorch.options import Options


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


def inferenceModel(model: Callable[..., Any], options: Options | None = None) -> PoplarExecutor:
    """Wraps a module so that calls run on the simulated device."""
    return PoplarExecutor(_as_module(model), options)


def trainingModel(
    model: Callable[..., Any], options: Options | None = None, optimizer: torch.optim.Optimizer | None = None
) -> PoplarExecutor:
    """The wrapper can be made, but compiling it is refused."""
    return PoplarExecutor(_as_module(model), options, training=True, optimizer=optimizer)


def load(filename: _archive.FileName, edit_opts_fn: Callable[[Options], Any] | None = None) -> PoplarExecutor:
    """A runnable model from a file that `save` or `compileAndExport` wrote."""
    archive = _archive.read(filename)
    if archive.weights is None:
        raise UsageError(
            f"{filename} is a valid PopTorch file but was created with 'export_model=False', so it has no weights. "
            "Wrap the module with poptorch.inferenceModel, and call loadExecutable on that."
        )
    options = archive.options.clone()
    if options.connection_type == ConnectionType.Never:
        options.connectionType(ConnectionType.Always)
    if edit_opts_fn:
        edit_opts_fn(options)
    executor = PoplarExecutor(None, options)
    executor._loaded_state = {name: torch.tensor(array) for name, array in archive.weights.items()}
    executor._load(archive)
    return executor
