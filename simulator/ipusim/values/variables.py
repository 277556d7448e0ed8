"""The variables of an executable, which keep their values between runs."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ipucompiler.arithmetic import from_host
from ipucompiler.errors import Error, suggest
from ipucompiler.graph import Tensor
from ipusim.values.feeds import checked_array


class UnknownVariable(Error, KeyError):
    __str__ = Exception.__str__


class Variables(Mapping[str, np.ndarray]):
    """Reading gives a copy and writing takes one, so the caller's arrays never alias the device's."""

    def __init__(self, tensors: Mapping[str, Tensor], replicas: int) -> None:
        self.tensors = tensors
        self.replicas = replicas
        self.held: dict[str, list[np.ndarray]] = {}
        """Those that have been loaded or written, as each replica's kernels see them: replaced, never changed."""

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)

    def __contains__(self, name: object) -> bool:
        return name in self.tensors

    def __getitem__(self, name: str) -> np.ndarray:
        """The first replica's value."""
        return self.current(name)[0].astype(self.tensors[name].host_dtype, order="C")

    def __setitem__(self, name: str, value: Any) -> None:
        """Every replica takes the value."""
        tensor = self._tensor(name)
        array = checked_array(value, tensor, f"variable {name!r}", [()])
        self.held[name] = [from_host(array, tensor.dtype)] * self.replicas

    def by_replica(self, name: str) -> np.ndarray:
        """Each replica's value, along a leading axis."""
        return np.stack(self.current(name)).astype(self.tensors[name].host_dtype)

    def set_by_replica(self, name: str, values: Any) -> None:
        tensor = self._tensor(name)
        arrays = checked_array(values, tensor, f"variable {name!r}", [(self.replicas,)])
        self.held[name] = [from_host(array, tensor.dtype) for array in arrays]

    def current(self, name: str) -> list[np.ndarray]:
        if name not in self.held:
            load = self._tensor(name).load
            assert load
            self.held[name] = [load()] * self.replicas
        return self.held[name]

    def _tensor(self, name: str) -> Tensor:
        if name not in self.tensors:
            hint = suggest(name, self.tensors) if self.tensors else "Name initialisers in `variables=` to make some."
            raise UnknownVariable(f"there is no variable {name!r}. {hint}")
        return self.tensors[name]
