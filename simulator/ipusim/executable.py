"""The public way in: compile a model, then profile it or run it."""

import warnings
from collections.abc import Mapping
from functools import cached_property
from os import PathLike
from typing import Any

import numpy as np

from ipucompiler.graph import Graph, Tensor
from ipucompiler.importer.graphs import import_model
from ipucompiler.importer.model_files import Model, ModelSource
from ipucompiler.options import Options
from ipucompiler.pipeline import compile_graph
from ipucompiler.program import Program
from ipucompiler.target import Device
from ipucompiler.validation import validate
from ipusim import models
from ipusim.profile import Profile
from ipusim.profiler import profile_program
from ipusim.values.runner import Runner
from ipusim.values.variables import Variables


class DoesNotFitWarning(UserWarning):
    """The model needs more memory than a tile has. Hardware would refuse it; the simulator runs it anyway."""


def compile(model: ModelSource | Model, device: str | PathLike[str] | Device = "mk2", **options: Any) -> "Executable":
    """Compile a path, bytes, a ModelProto or a built-in name. docs/api.md lists the options."""
    given = {key: value for key, value in options.items() if value is not None}
    checked = validate(Options, given, "bad option")
    return Executable(
        models.resolve(model, checked.dims), device if isinstance(device, Device) else Device.load(device), checked
    )


class Executable:
    def __init__(self, model: Model, device: Device, options: Options) -> None:
        self.model = model
        self.device = device
        self.options = options
        self.program: Program = compile_graph(import_model(model, options), device, options)
        self._runner = Runner(self.program)
        self._warned = False

    @property
    def graph(self) -> Graph:
        return self.program.graph

    @property
    def inputs(self) -> Mapping[str, Tensor]:
        """The shape and type of each input, for one micro-batch."""
        return self.graph.inputs

    @property
    def outputs(self) -> Mapping[str, Tensor]:
        return self.graph.outputs

    @property
    def variables(self) -> Variables:
        """The variables by name. They keep their values between runs, and can be assigned."""
        return self._runner.variables

    def profile(self) -> Profile:
        """Time and memory. Reads no weight and computes no value."""
        return self._profile

    @cached_property
    def _profile(self) -> Profile:
        return profile_program(self.program, self.model.name)

    def run(self, inputs: Mapping[str, Any] | None = None, *, tile_exact: bool = False) -> dict[str, np.ndarray]:
        """Compute the outputs. With `tile_exact`, every tile computes its own share from its own memory."""
        if not self._warned and not self.program.fits:
            self._warned = True
            warnings.warn(self.profile().diagnosis(), DoesNotFitWarning, stacklevel=2)
        return self._runner.run({} if inputs is None else inputs, tile_exact)
