"""Host tensors that stand for variables of the device, and are brought up to date only when something reads them.

After a training step each tensor takes on a subclass that notices its next use. So a training loop copies nothing, and
yet no script sees an old value.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.weak import WeakIdKeyDictionary

_WITHOUT_VALUES = (
    *(getattr(torch.Tensor, method) for method in ("size", "dim", "numel")),
    *(getattr(torch.Tensor, name).__get__ for name in ("shape", "dtype", "device", "requires_grad", "is_leaf", "grad")),
)
"""What can be asked of a tensor without fetching it, as `zero_grad` does at each step."""


class Mirror:
    """`fetch` copies the device's values into the tensors, which may belong to a `module`."""

    _clock: ClassVar = itertools.count(1)
    _last_change: ClassVar[int] = 0
    _changed_at: ClassVar = WeakIdKeyDictionary()

    def __init__(self, fetch: Callable[[], None], module: torch.nn.Module | None = None) -> None:
        self._fetch = fetch
        owners = [vars(part) for part in module.modules()] if module is not None else []
        self._stores = [(owner, store) for owner in owners for store in ("_parameters", "_buffers") if owner[store]]
        self._stale: list[torch.Tensor] = []
        self._stale_classes: dict[type, type] = {}
        self._seen = Mirror._last_change

    @property
    def is_stale(self) -> bool:
        return bool(self._stale)

    def mark_stale(self, tensors: Iterable[torch.Tensor]) -> None:
        tensors = list(tensors)
        for tensor in tensors:
            tensor.data_ptr()  # A use, so that any other mirror of it catches up and lets go.
        self._stale = tensors
        for tensor in tensors:
            tensor.__class__ = self._stale_class(type(tensor))
        for owner, store in self._stores:
            owner[store] = _NoticingStore(owner[store], self.catch_up)

    @contextlib.contextmanager
    def released(self) -> Iterator[None]:
        """The tensors become ordinary ones again, with the host's values. After an error they are stale as before."""
        tensors, self._stale = self._stale, []
        for tensor in tensors:
            tensor.__class__ = type(tensor).__bases__[0]
        for owner, store in self._stores if tensors else ():
            owner[store] = dict(dict.items(owner[store]))
        try:
            yield
        except BaseException:
            if tensors:
                self.mark_stale(tensors)
            raise

    def catch_up(self) -> bool:
        """Fetches the values if the tensors are stale, and says whether they were."""
        if not self.is_stale:
            return False
        # The read may come in the middle of a trace, which must not see the copy.
        with self.released(), _disable_current_modes(), torch._C.DisableTorchFunction(), torch.inference_mode(False):
            self._fetch()
        return True

    def announce(self, tensors: Iterable[torch.Tensor]) -> None:
        """Tells other mirrors of the same tensors that their devices are behind."""
        self._seen = Mirror._last_change = next(Mirror._clock)
        for tensor in tensors:
            Mirror._changed_at[tensor] = self._seen

    def news(self, tensors: Mapping[str, torch.Tensor]) -> list[str]:
        """The names of the tensors that other mirrors have announced since `mark_seen`."""
        if self._seen == Mirror._last_change:
            return []
        return [name for name, tensor in tensors.items() if Mirror._changed_at.get(tensor, 0) > self._seen]

    def mark_seen(self) -> None:
        self._seen = Mirror._last_change

    def _stale_class(self, base: type) -> type:
        if base not in self._stale_classes:
            self._stale_classes[base] = _noticing_use(base, self.catch_up)
        return self._stale_classes[base]


class _NoticingStore(dict[str, Any]):
    """A module's parameters or buffers. A few functions, such as `torch.tensor`, read a tensor without telling it."""

    def __init__(self, store: dict[str, Any], catch_up: Callable[[], bool]) -> None:
        super().__init__(dict.items(store))
        self._catch_up = catch_up

    def __getitem__(self, name: str) -> Any:
        self._catch_up()
        return super().__getitem__(name)

    def items(self) -> Any:
        self._catch_up()
        return super().items()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (), None, None, iter(self.items())


def _noticing_use(base: type, catch_up: Callable[[], bool]) -> type:
    def on_function(
        cls: type, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func in _WITHOUT_VALUES:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        catch_up()
        return func(*args, **(kwargs or {}))

    def after_catching_up(method: str) -> Callable[..., Any]:
        def call(tensor: torch.Tensor, *args: Any) -> Any:
            catch_up()
            return getattr(tensor, method)(*args)

        return call

    # Parameter's own versions of these two would give the copy this class.
    copying = {method: after_catching_up(method) for method in ("__deepcopy__", "__reduce_ex__")}
    return type(base.__name__, (base,), {"__torch_function__": classmethod(on_function), **copying})
