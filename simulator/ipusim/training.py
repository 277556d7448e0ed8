"""The host's side of training: hyperparameters, optimiser state and checkpoints."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ipucompiler.errors import Error, suggest
from ipucompiler.graph import Tensor
from ipucompiler.training.loss_scale import LARGE_GRADIENTS, SCALE_FACTOR, UPDATES_AT_SCALE
from ipucompiler.training.settings import Training
from ipucompiler.training.step import CHANGEABLE, STEP_COUNTER, State, TrainingStep
from ipucompiler.validation import validate
from ipusim.arrays import read_arrays, write_arrays

if TYPE_CHECKING:
    from ipusim.executable import Executable

CHECKPOINT_VERSION = 1
_HEADER = "ipusim checkpoint"
_LOSS_SCALE = (SCALE_FACTOR, UPDATES_AT_SCALE, LARGE_GRADIENTS)


class TrainingState:
    """What `Executable.training` gives. A method that fails changes nothing."""

    def __init__(self, executable: "Executable") -> None:
        if not executable.options.train:
            raise Error("this executable does not train. Compile it with train='adam' or another optimiser.")
        self._executable = executable
        self._variables = executable.variables

    @property
    def _step(self) -> TrainingStep:
        """Looked up each time: a model whose shapes depend on values is compiled again when they change."""
        assert self._executable.graph.training
        return self._executable.graph.training

    @property
    def _states(self) -> dict[str, State]:
        return self._step.states

    @property
    def settings(self) -> Training:
        return self._step.settings

    @property
    def weights(self) -> list[str]:
        return list(self._step.weights)

    @property
    def state(self) -> dict[str, dict[str, str]]:
        """For each weight that has any, the variables of its optimiser state by their kind."""
        by_weight: dict[str, dict[str, str]] = {}
        for name, state in self._states.items():
            by_weight.setdefault(state.weight, {})[state.kind] = name
        return by_weight

    def set(self, **changes: Any) -> None:
        """Change hyperparameters, from the next run on and with no new compilation."""
        self.replace(self.settings.model_dump() | changes)

    def replace(self, train: str | Mapping[str, Any] | Training) -> None:
        """As `set`, but what `train` leaves out goes back to its default."""
        old = self._step.values
        self._change(validate(Training, train, "train"))  # type: ignore[arg-type]
        new = self._step.values
        for name, state in self._states.items():
            ratio = (new[state.weight].state_scaling / old[state.weight].state_scaling) ** state.scaling_power
            if ratio != 1:
                self._variables.set_by_replica(name, self._variables.by_replica(name) * ratio)

    def _change(self, settings: Training) -> None:
        self._step.change(settings)
        self._executable.options = self._executable.options.model_copy(update={"train": settings})

    def read_state(self) -> dict[str, np.ndarray]:
        """The optimiser's variables, each in the shape of its weight however it is sharded."""
        return {name: self._read(name) for name in self._state_names()}

    def write_state(self, state: Mapping[str, Any]) -> None:
        known = self._state_names()
        with self._all_or_nothing():
            for name, value in state.items():
                if name not in known:
                    raise Error(f"the optimiser has no state {name!r}. {suggest(name, known)}")
                self._write(name, np.asarray(value))

    def read_unscaled(self, name: str, by_replica: bool = False) -> np.ndarray:
        """A variable of the optimiser or of an automatic loss scale as floats, free of `state_scaling`."""
        scale = self._scale(name)
        array = self._variables.by_replica(name) if by_replica else self._read(name)
        return np.asarray(array.astype(np.float32) / scale)

    def restart(self, state: Mapping[str, np.ndarray], steps: int) -> None:
        """Go on as after so many updates, from arrays like those of `read_unscaled`. Other state starts afresh."""
        with self._all_or_nothing():
            for name in (*self._states, *_LOSS_SCALE):
                self._variables.held.pop(name, None)
            if STEP_COUNTER in self._variables:
                self._variables[STEP_COUNTER] = np.float32(steps)
            for name, array in state.items():
                scale, tensor = self._scale(name), self._variables.tensors[name]
                is_by_replica = array.ndim > tensor.rank and not self._whole_if_sharded(name)
                write = self._variables.set_by_replica if is_by_replica else self._write
                write(name, np.asarray(array * scale, tensor.host_dtype))

    def _scale(self, name: str) -> float:
        if name in _LOSS_SCALE and name in self._variables:
            return 1
        if not (state := self._states.get(name)):
            raise Error(f"the optimiser has no state {name!r}. {suggest(name, self._states)}")
        return self._step.values[state.weight].state_scaling ** state.scaling_power

    def save(self, path: str | PathLike[str]) -> None:
        """Write all that it takes to go on from here, whole or not at all."""
        arrays, by_replica = {}, []
        for name in self._saved_names():
            first, *others = self._variables.current(name)
            if self._whole_if_sharded(name) or all(np.array_equal(first, other, equal_nan=True) for other in others):
                arrays[name] = self._read(name)
            else:
                arrays[name] = self._variables.by_replica(name)
                by_replica.append(name)
        header = {
            "version": CHECKPOINT_VERSION,
            "optimiser": self.settings.optimiser,
            "hyperparameters": self.settings.model_dump(include=CHANGEABLE, exclude_none=True),
            "random_state": self._executable.random_state,
            "by_replica": by_replica,
        }
        write_arrays(Path(path), {_HEADER: np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays})

    def load(self, path: str | PathLike[str]) -> None:
        """The device, the number of replicas and the levers for fitting may differ from those that saved it."""
        arrays = read_arrays(Path(path))
        try:
            header = json.loads(arrays.pop(_HEADER).tobytes())
            if header["version"] != CHECKPOINT_VERSION:
                raise Error(f"it has version {header['version']!r}, and this ipusim reads {CHECKPOINT_VERSION}.")
            self._restore(header, arrays)
        except (KeyError, ValueError, TypeError, IndexError):
            raise Error(f"{path} is not a checkpoint. Write one with `executable.training.save`.") from None
        except Error as failure:
            raise Error(f"cannot load the checkpoint {path}: {failure}") from None

    def _restore(self, header: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
        if header["optimiser"] != self.settings.optimiser:
            raise Error(f"it was trained with {header['optimiser']!r}, not {self.settings.optimiser!r}.")
        names = self._saved_names()
        if odd := sorted(arrays.keys() ^ set(names)):
            raise Error(f"only {'it' if odd[0] in arrays else 'this executable'} has the variable {odd[0]!r}.")
        settings = validate(Training, self.settings.model_dump(exclude=CHANGEABLE) | header["hyperparameters"], "train")
        self._step.check(settings)
        with self._all_or_nothing():
            for name, array in arrays.items():
                if name not in header["by_replica"]:
                    self._write(name, array)
                elif len(array) == self._variables.replicas:
                    self._variables.set_by_replica(name, array)
                else:
                    self._write(name, array[0])
            self._executable.random_state = tuple(header["random_state"])
        self._change(settings)

    def _state_names(self) -> list[str]:
        """Accumulators are left out: between runs they hold zeros."""
        names = [name for name, state in self._states.items() if state.kind != "Accumulator"]
        return names + [STEP_COUNTER] * (STEP_COUNTER in self._variables)

    def _saved_names(self) -> list[str]:
        own = [name for name in self._variables if name not in self._states and name != STEP_COUNTER]
        return own + self._state_names()

    def _whole_if_sharded(self, name: str) -> Tensor | None:
        state = self._states.get(name)
        return self._variables.tensors[state.weight] if state and state.sharded else None

    def _read(self, name: str) -> np.ndarray:
        if whole := self._whole_if_sharded(name):
            return self._variables.by_replica(name).ravel()[: whole.size].reshape(whole.shape)
        return self._variables[name]

    def _write(self, name: str, array: np.ndarray) -> None:
        if not (whole := self._whole_if_sharded(name)):
            self._variables[name] = array
            return
        if array.shape != whole.shape:
            raise Error(f"variable {name!r} has the shape {list(whole.shape)}, not {list(array.shape)}.")
        replicas = self._variables.replicas
        self._variables.set_by_replica(name, np.pad(array.ravel(), (0, -array.size % replicas)).reshape(replicas, -1))

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        before = dict(self._variables.held)
        try:
            yield
        except BaseException:
            self._variables.held = before
            raise
