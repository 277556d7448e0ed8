"""What all groups of options share: values with defaults, freezing, and the effect of each setter."""

import copy
from collections.abc import Callable, Iterator
from numbers import Integral
from typing import Any, ClassVar, Self, TypeVar

from popart.options import Effect
from poptorch.errors import ArgumentTypeError, FrozenOptionsError, UsageError, require

Setter = TypeVar("Setter", bound=Callable[..., Any])


def _marker(effect: Effect, keys: tuple[str, ...]) -> Callable[[Setter], Setter]:
    def mark(setter: Setter) -> Setter:
        vars(setter).update(effect=effect, keys=keys)
        return setter

    return mark


def modelled(note: str) -> Callable[[Setter], Setter]:
    return _marker(Effect("modelled", note), ())


def without_effect(note: str, *keys: str) -> Callable[[Setter], Setter]:
    """The report lists the setter if one of `keys` has left its default."""
    return _marker(Effect("without effect", note), keys)


def whole_number(name: str, value: Any, least: int = 1) -> int:
    if not isinstance(value, Integral):
        raise ArgumentTypeError(f"{name} takes a whole number, not {value!r}.")
    require(int(value) >= least, f"{name} must be at least {least}, not {value}.")
    return int(value)


def checked(name: str, value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise ArgumentTypeError(f"{name} must be set to a {kind.__name__}, not {value!r}.")
    return value


class OptionGroup:
    """Values are written by the setters, and read back as attributes in snake case."""

    _DEFAULTS: ClassVar[dict[str, Any]] = {}

    def __init__(self) -> None:
        self._values = copy.deepcopy(self._DEFAULTS)
        self._is_frozen = False

    def set(self, **values: Any) -> Self:
        for key in values:
            require(key in self._values, f"Invalid option {key}, valid options are {', '.join(self._values)}.")
        return self._store(**values)

    def _require_unfrozen(self) -> None:
        if self._is_frozen:
            raise FrozenOptionsError(
                "Can't modify frozen Options: a model or a DataLoader already uses them. Change a clone() instead."
            )

    def _store(self, **values: Any) -> Self:
        self._require_unfrozen()
        self._values.update(values)
        return self

    def exists(self, key: str) -> bool:
        return self._values.get(key) is not None

    def __getattr__(self, key: str) -> Any:
        values = vars(self).get("_values", {})
        if key not in values:
            raise AttributeError(f"Invalid attribute {key} of {type(self).__name__}.")
        return values[key]

    def __setattr__(self, key: str, value: Any) -> None:
        if key in self._DEFAULTS:
            self._store(**{key: value})
        elif hasattr(getattr(type(self), key, None), "effect"):
            raise UsageError(f"'{key}' is a method: write {key}({value!r}), not an assignment.")
        else:
            super().__setattr__(key, value)

    def __getstate__(self) -> dict[str, Any]:
        """Copies are never frozen."""
        return vars(self) | {"_is_frozen": False}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{key}={value!r}' for key, value in self._values.items())})"

    @classmethod
    def setters(cls) -> dict[str, Any]:
        return {name: member for name in dir(cls) if hasattr(member := getattr(cls, name), "effect")}

    def set_in_vain(self) -> Iterator[str]:
        """The setters without effect whose values have left their defaults."""
        for name, setter in self.setters().items():
            if any(self._values[key] != self._DEFAULTS[key] for key in setter.keys):
                yield name
