"""Expands settings that hold lists into one setup for each combination."""

import itertools
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from typing import Any

import numpy as np

from ipucompiler.errors import Error
from ipusim.studies.settings import Setup

MAX_POINTS = 100_000

_TABLES = ("memory_proportion", "partials", "dims", "shapes")
_SEQUENCES = ("shapes", "outputs", "variables", "disable_passes", "cuts")
"""One value of these is itself a list, so it takes a list of lists to vary them."""


@dataclass(frozen=True)
class Axis:
    label: str
    path: tuple[Any, ...]
    """Where its values go in a Setup: ("device",), ("figures", name), ("options", name) or ("options", name, key)."""
    values: Sequence[Any]


@dataclass(frozen=True)
class Point:
    settings: dict[str, Any]
    """The value on each axis, by label."""
    setup: Setup


def varied_setup(device: Any, figures: Mapping[str, Any] | None, options: Mapping[str, Any]) -> Setup:
    """From keywords, where `num_ipus` and `tiles_per_ipu` may stand among the options, as on the command line."""
    if not isinstance(figures, Mapping | None):
        raise Error(f"figures is a dict from a device's settings to their values, not a {type(figures).__name__}.")
    given = {name: value for name, value in options.items() if value is not None}
    counts: dict[str, Any] = {name: given.pop(name) for name in ("num_ipus", "tiles_per_ipu") if name in given}
    return Setup(device, {**(figures or {}), **counts}, given)


def inclusive_range(text: str, name: str) -> list[int] | list[float]:
    """START:STOP[:STEP], in decimal arithmetic, so that 0.1:0.3:0.1 ends at exactly 0.3."""
    parts = text.split(":")
    try:
        start, stop, step = map(Decimal, [*parts, "1"] if len(parts) == 2 else parts)
        if not all(math.isfinite(number) for number in (start, stop, step)):
            raise ValueError
    except (ValueError, InvalidOperation):
        raise Error(f"{name}: {text!r} is not a range. Write START:STOP or START:STOP:STEP.") from None
    whole = all(part.strip().lstrip("+-").isdecimal() for part in parts)
    if stop < start:
        raise Error(f"{name}: the range {text} runs backward. Write the smaller end first.")
    if step <= 0:
        raise Error(f"{name}: the range {text} is empty. Its step must be above 0.")
    if len(parts) == 2 and not whole:
        raise Error(f"{name}: the range {text} needs a step. Write START:STOP:STEP.")
    if stop - start >= MAX_POINTS * step:
        raise Error(f"{name}: the range {text} is past the limit of {MAX_POINTS:,} points. Take a larger step.")
    steps = [start + count * step for count in range(int((stop - start) / step) + 1)]
    return list(map(int, steps)) if whole else list(map(float, steps))


def check_size(counts: Mapping[str, int]) -> None:
    if (points := math.prod(counts.values())) > MAX_POINTS:
        sides = " x ".join(f"{count:,} {label}" for label, count in counts.items() if count > 1)
        raise Error(f"the grid has {points:,} points ({sides}), past the limit of {MAX_POINTS:,}.")


def expand(varied: Setup, base: Setup, reserved: Sequence[str] = ()) -> list[Point]:
    """Proportions vary fastest, since neighbours then share their plans. No axis gets a `reserved` label."""
    axes: dict[str, Axis] = {}
    for axis in sorted(_axes(varied), key=lambda axis: axis.path[1:2] == ("memory_proportion",)):
        if not axis.values:
            raise Error(f"{axis.label} has an empty list of values.")
        taken = axis.label in axes or axis.label in reserved
        axes[".".join(map(str, axis.path[1:])) if taken else axis.label] = axis
    check_size({label: len(axis.values) for label, axis in axes.items()})
    return [
        Point(dict(zip(axes, values, strict=True)), base.updated(_setup(list(axes.values()), values)))
        for values in itertools.product(*(axis.values for axis in axes.values()))
    ]


def _axes(varied: Setup) -> Iterator[Axis]:
    if varied.device is not None:
        yield Axis("device", ("device",), _values(varied.device))
    for name, value in varied.figures.items():
        yield Axis(name, ("figures", name), _values(value))
    for name, value in varied.options.items():
        if name in _TABLES and isinstance(value, Mapping):
            for key, entry in value.items():
                label = key if name == "dims" else name if key == "default" else f"{name}.{key}"
                yield Axis(label, ("options", name, key), _values(entry, name in _SEQUENCES))
        else:
            yield Axis(name, ("options", name), _values(value, name in _SEQUENCES))


def _values(value: Any, is_sequence: bool = False) -> Sequence[Any]:
    if isinstance(value, range):
        return value[: sys.maxsize]  # The longest that has a length, and far past the limit.
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if not isinstance(value, list | tuple) or (is_sequence and not (value and isinstance(value[0], list | tuple))):
        return [value]
    return [one.item() if isinstance(one, np.generic) else one for one in value]


def _setup(axes: Sequence[Axis], values: Sequence[Any]) -> Setup:
    fields: dict[str, Any] = {}
    for axis, value in zip(axes, values, strict=True):
        table = fields
        for key in axis.path[:-1]:
            table = table.setdefault(key, {})
        if value is not None:
            table[axis.path[-1]] = value
    return Setup(**fields)
