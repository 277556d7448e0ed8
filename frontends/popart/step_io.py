"""How a script hands arrays to a session, and gets results in its own arrays."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from popart.exceptions import popart_runtime_error
from popart.log import getLogger
from popart.tensor_info import TensorInfo, data_type_of, numpy_type, spaced


def _contiguous(owner: str, role: str, tensor_id: str, value: Any) -> np.ndarray:
    array = np.asarray(value)
    if not array.flags.c_contiguous:
        raise popart_runtime_error(
            f"{owner} is unable to use the numpy {role} array for tensor '{tensor_id}' as it is not c-contiguous. "
            "Pass np.ascontiguousarray(array)."
        )
    if role == "output" and not (array.flags.writeable and (array is value or array.base is not None)):
        raise popart_runtime_error(f"{owner} cannot write tensor '{tensor_id}': its output is not a writable array.")
    return array


_narrowed: set[str] = set()


def _check_type(tensor_id: str, array: np.ndarray, info: TensorInfo) -> None:
    """Integers of 32 and 64 bits stand in for each other, since the device holds both in 32."""
    expected = numpy_type(info.dataType())
    if array.dtype == expected:
        return
    if not (array.dtype.kind == expected.kind in "iu" and {array.dtype.itemsize, expected.itemsize} == {4, 8}):
        raise popart_runtime_error(
            f"Type discrepancy for tensor {tensor_id}. User provided : {data_type_of(array.dtype).name} and expected : "
            f"{info.data_type()}. Convert the array with astype(np.{expected.name})."
        )
    if array.dtype.itemsize == 8 and tensor_id not in _narrowed:
        _narrowed.add(tensor_id)
        getLogger("devicex").warn(f"Copying (host) tensor {tensor_id} from 64 to 32 bits. Will only warn once")


def _check_size(role: str, tensor_id: str, array: np.ndarray, info: TensorInfo, count: int) -> None:
    """As in PopART, only the number of elements counts, not the shape."""
    if array.size != count * info.nelms():
        raise popart_runtime_error(
            f"Unexpected number of {role} elements for Tensor {tensor_id}. Expected {count * info.nelms()} "
            f"({count} of shape {spaced(info.shape())}), but received {array.size} (shape {spaced(array.shape)})."
        )


class IStepIO:
    """`count` is the number of values of the tensor in one run; they lie along a leading axis."""

    _asserts = True

    def enableRuntimeAsserts(self, enable: bool) -> None:
        self._asserts = enable

    def read(self, infos: Mapping[str, TensorInfo], counts: Mapping[str, int]) -> dict[str, np.ndarray]:
        raise NotImplementedError

    def check_output(self, tensor_id: str, info: TensorInfo, count: int) -> None:
        """Raises before the run what `write` would raise after it, so that a bad call changes no state."""

    def write(self, tensor_id: str, info: TensorInfo, values: np.ndarray) -> None:
        raise NotImplementedError


class PyStepIO(IStepIO):
    """With runtime asserts off, an array may hold any whole number of values, and is used as a ring."""

    def __init__(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> None:
        self._arrays = {
            role: {name: _contiguous("PyStepIO", role, name, value) for name, value in arrays.items()}
            for role, arrays in (("input", inputs), ("output", outputs))
        }
        self._positions: dict[tuple[str, str], int] = {}

    def _values(self, role: str, tensor_id: str, info: TensorInfo, count: int) -> np.ndarray:
        if tensor_id not in self._arrays[role]:
            raise popart_runtime_error(f"No tensor {tensor_id} provided in PyStepIO's {role}s")
        array = self._arrays[role][tensor_id]
        if not self._asserts and array.size and info.nelms():
            count = max(array.size // info.nelms(), 1)
        _check_size(role, tensor_id, array, info, count)
        _check_type(tensor_id, array, info)
        return array.reshape(count, *info.shape())

    def _advance(self, role: str, tensor_id: str, held: int, count: int) -> slice | np.ndarray:
        if held == count:
            return slice(None)
        start = self._positions.get((role, tensor_id), 0)
        self._positions[role, tensor_id] = (start + count) % held
        return np.arange(start, start + count) % held

    def read(self, infos: Mapping[str, TensorInfo], counts: Mapping[str, int]) -> dict[str, np.ndarray]:
        held = {name: self._values("input", name, info, counts[name]) for name, info in infos.items()}
        return {name: x[self._advance("input", name, len(x), counts[name])] for name, x in held.items()}

    def check_output(self, tensor_id: str, info: TensorInfo, count: int) -> None:
        self._values("output", tensor_id, info, count)

    def write(self, tensor_id: str, info: TensorInfo, values: np.ndarray) -> None:
        held = self._values("output", tensor_id, info, len(values))
        held[self._advance("output", tensor_id, len(held), len(values))] = values


class PyStepIOCallback(IStepIO):
    """Asks for one micro-batch at a time. All the inputs of a run are read before its first output is written."""

    def __init__(
        self,
        input_callback: Callable[[str, bool], Any],
        input_complete_callback: Callable[[str], Any],
        output_callback: Callable[[str], Any],
        output_complete_callback: Callable[[str], Any],
    ) -> None:
        self._input, self._input_complete = input_callback, input_complete_callback
        self._output, self._output_complete = output_callback, output_complete_callback

    @staticmethod
    def _value(role: str, tensor_id: str, returned: Any, info: TensorInfo) -> np.ndarray:
        if returned is None:
            raise popart_runtime_error(f"The {role} callback returned None for tensor '{tensor_id}', not an array.")
        array = _contiguous("PyStepIOCallback", role, tensor_id, returned)
        if array.size < info.nelms():  # Of a longer array, PopART uses the start.
            _check_size(role, tensor_id, array, info, 1)
        _check_type(tensor_id, array, info)
        return array.reshape(-1)[: info.nelms()].reshape(info.shape())

    def read(self, infos: Mapping[str, TensorInfo], counts: Mapping[str, int]) -> dict[str, np.ndarray]:
        inputs = {name: np.empty((counts[name], *x.shape()), numpy_type(x.dataType())) for name, x in infos.items()}
        for index in range(max(counts.values(), default=0)):
            for name in (name for name in infos if index < counts[name]):
                inputs[name][index] = self._value("input", name, self._input(name, False), infos[name])
                self._input_complete(name)
        return inputs

    def write(self, tensor_id: str, info: TensorInfo, values: np.ndarray) -> None:
        for value in values:
            self._value("output", tensor_id, self._output(tensor_id), info)[...] = value
            self._output_complete(tensor_id)


class PyWeightsIO:
    def __init__(self, weights: Mapping[str, Any]) -> None:
        self.arrays = {name: _contiguous("PyWeightsIO", "weight", name, value) for name, value in weights.items()}

    def shaped(self, tensor_id: str, info: TensorInfo) -> np.ndarray:
        """A view of the script's array in the weight's shape."""
        array = self.arrays[tensor_id]
        _check_size("weight", tensor_id, array, info, 1)
        _check_type(tensor_id, array, info)
        return array.reshape(info.shape())
