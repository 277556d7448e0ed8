"""The variables of an executable, which keep their values between runs."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ipucompiler.errors import Error, suggest
from ipucompiler.formats import held_as
from ipucompiler.graph import Tensor
from ipusim.values.feeds import checked_array


class UnknownVariable(Error, KeyError):
    __str__ = Exception.__str__


class Variables(Mapping[str, np.ndarray]):
    """Reading gives a copy and writing takes one, so the caller's arrays never alias the device's."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.tensors = tensors
        self.held: dict[str, np.ndarray] = {}
        """Those that have been loaded or written, as kernels see them. These arrays are replaced, never changed."""

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)

    def __contains__(self, name: object) -> bool:
        return name in self.tensors

    def __getitem__(self, name: str) -> np.ndarray:
        return self.current(name).astype(self.tensors[name].dtype, order="C")

    def __setitem__(self, name: str, value: Any) -> None:
        tensor = self._tensor(name)
        array = checked_array(value, tensor, f"variable {name!r}", [()])
        self.held[name] = array.astype(held_as(tensor.dtype), order="C")

    def current(self, name: str) -> np.ndarray:
        if name not in self.held:
            load = self._tensor(name).load
            assert load
            self.held[name] = load()
        return self.held[name]

    def _tensor(self, name: str) -> Tensor:
        if name not in self.tensors:
            hint = suggest(name, self.tensors) if self.tensors else "Name initialisers in `variables=` to make some."
            raise UnknownVariable(f"there is no variable {name!r}. {hint}")
        return self.tensors[name]
