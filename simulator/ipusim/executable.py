"""The public way in: compile a model, then profile it or run it."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np

from ipucompiler.errors import Error
from ipucompiler.graph import Graph, Kind, Tensor
from ipucompiler.importer.graphs import Importer
from ipucompiler.importer.model_files import Model, ModelSource
from ipucompiler.importer.specialisation import NeedsValues, Sample
from ipucompiler.ops.guards import ShapeChanged
from ipucompiler.options import Options
from ipucompiler.pipeline import compile_graph
from ipucompiler.program import Program
from ipucompiler.target import Device
from ipucompiler.validation import validate
from ipusim import models
from ipusim.garbage import collector_paused
from ipusim.profile import Profile
from ipusim.profiler import profile_program
from ipusim.values.feeds import micro_batches
from ipusim.values.runner import Runner
from ipusim.values.variables import Variables

if TYPE_CHECKING:
    from ipusim.training import TrainingState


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
    """A compiled model. If its shapes depend on values, it is compiled again whenever a run changes them."""

    def __init__(self, model: Model, device: Device, options: Options) -> None:
        self.model = model
        self.device = device
        self.options = options
        self._fed: frozenset[str] = frozenset()
        self._warned = self._is_upper_bound = False
        self._profile: Profile | None = None
        self._runner: Runner | None = None
        importer = Importer(model, options)
        self._graph = importer.graph
        self._variables = Variables(importer.graph.variables, options.replicas)
        self._first_random_state = (options.seed, 0)
        try:
            self._compile(importer)
        except NeedsValues as waiting:
            self._waiting = str(waiting)

    @collector_paused()
    def _compile(self, importer: Importer) -> Runner:
        """Variables and the random state carry over from the program before."""
        runner = Runner(compile_graph(importer.run(), self.device, self.options))
        runner.seed, runner.micro_batches_run = self.random_state
        self._variables.tensors, runner.variables = runner.variables.tensors, self._variables
        self._runner, self._graph, self._fed, self._profile = runner, importer.graph, frozenset(importer.fed), None
        self._is_upper_bound = bool(importer.specialiser.bounded)
        return runner

    @property
    def program(self) -> Program:
        if self._runner is None:
            raise NeedsValues(self._waiting)
        return self._runner.program

    @property
    def graph(self) -> Graph:
        return self.program.graph

    @property
    def inputs(self) -> Mapping[str, Tensor]:
        """The shape and type of each input, for one micro-batch."""
        return self._graph.inputs

    @property
    def outputs(self) -> Mapping[str, Tensor]:
        return self.graph.outputs

    @property
    def variables(self) -> Variables:
        """The variables by name. They keep their values between runs, and can be assigned."""
        return self._variables

    @cached_property
    def training(self) -> "TrainingState":
        """The optimiser's settings and state, and checkpoints."""
        from ipusim.training import TrainingState

        return TrainingState(self)

    @property
    def random_state(self) -> tuple[int, int]:
        """The seed, and the number of micro-batches run with it. Together they fix every random draw."""
        return (self._runner.seed, self._runner.micro_batches_run) if self._runner else self._first_random_state

    @random_state.setter
    def random_state(self, state: tuple[int, int]) -> None:
        if len(state) != 2 or not all(isinstance(number, int | np.integer) and 0 <= number < 2**64 for number in state):
            raise Error(f"a random state is a seed and a count, both whole numbers from 0 to 2^64 - 1, not {state!r}.")
        self._first_random_state = state
        if self._runner:
            self._runner.seed, self._runner.micro_batches_run = state

    def profile(self) -> Profile:
        """Time and memory. Reads no weight and computes no value."""
        if self._profile is None:
            self._profile = replace(profile_program(self.program, self.model.name), model=self.model)
        return self._profile

    def run(self, inputs: Mapping[str, Any] | None = None, *, tile_exact: bool = False) -> dict[str, np.ndarray]:
        """Compute the outputs. With `tile_exact`, every tile computes its own share from its own memory."""
        inputs = {} if inputs is None else inputs
        fed = self._defaults.intersection(inputs) if isinstance(inputs, Mapping) else self._fed
        if self._runner and fed == self._fed and not self._is_upper_bound:
            with suppress(ShapeChanged):
                return self._run(self._runner, inputs, tile_exact)
        observed: dict[int, np.ndarray] = {}
        while True:
            runner = self._specialise(inputs, fed, observed)
            try:
                return self._run(runner, inputs, tile_exact)
            except ShapeChanged as changed:
                if changed.number in observed:
                    raise
                observed = {number: value for number, value in observed.items() if number < changed.number}
                observed[changed.number] = changed.value

    def _run(self, runner: Runner, inputs: Mapping[str, Any], tile_exact: bool) -> dict[str, np.ndarray]:
        if not self._warned and not runner.program.fits:
            self._warned = True
            warnings.warn(self.profile().diagnosis(), DoesNotFitWarning, stacklevel=3)
        return runner.run(inputs, tile_exact)

    def _specialise(self, inputs: Mapping[str, Any], fed: frozenset[str], observed: Mapping[int, np.ndarray]) -> Runner:
        """Compile for the first micro-batch of these inputs."""

        def read(source: Tensor) -> np.ndarray:
            if source.kind is Kind.VARIABLE:
                return self.variables.current(source.name)[0]
            streams, _ = micro_batches(inputs, importer.graph.inputs, self.options.micro_batches, self.options.replicas)
            return streams[source.name][0, 0]

        importer = Importer(self.model, self.options, Sample(read, observed), sorted(fed))
        return self._compile(importer)

    @cached_property
    def _defaults(self) -> frozenset[str]:
        """The inputs that have an initialiser, which stands in for them unless a run gives them."""
        proto = self.model.proto.graph
        stored = {initialiser.name for initialiser in proto.initializer} - self.variables.keys()
        return frozenset(stored.intersection(declared.name for declared in proto.input))
