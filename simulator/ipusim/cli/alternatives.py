"""Reads lists and ranges in the shared flags, for the commands that try many settings."""

import itertools
import os
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from ipucompiler.errors import Error, suggest
from ipusim.cli.flags import CompileFlags, scalar

if TYPE_CHECKING:
    from ipusim.studies.settings import Setup

Both = Annotated[
    list[str] | None,
    Option(help="Try a switch, such as recompute or pipeline, both off and on.", metavar="SWITCH", show_default=False),
]


def varied(flags: CompileFlags, both: list[str] | None) -> "Setup":
    """What was typed, with a list wherever there are alternatives. A repeated flag adds to its list."""
    from ipusim.studies.settings import Setup

    joined = {name: _joined(getattr(flags, name)) for name in ("set_", "memory_proportion", "dim")}
    typed = replace(flags, shape=None, **joined).typed()  # type: ignore[arg-type]
    options = {name: _parsed(value, name) for name, value in typed.options.items()}
    for text in flags.shape or ():
        [(name, sizes)] = CompileFlags(shape=[text]).typed().options["shapes"].items()
        options.setdefault("shapes", {}).setdefault(name, []).extend(_shapes(sizes, name))
    for switch in both or ():
        options[_switch(switch)] = [False, True]
    devices: Any = flags.device
    if flags.device and not os.path.isfile(flags.device):  # noqa: PTH113
        devices = [name.strip() for name in flags.device.split(",")]
    return Setup(devices, _parsed(typed.figures, ""), options)


def _joined(texts: list[str] | None) -> list[str]:
    by_key: dict[str, list[str]] = {}
    for text in texts or ():
        key, equals, value = text.rpartition("=")
        by_key.setdefault(key + equals, []).append(value)
    return [key + ",".join(values) for key, values in by_key.items()]


def _parsed(value: Any, name: str) -> Any:
    from ipusim.studies.grid import inclusive_range

    if isinstance(value, dict):
        return {key: _parsed(entry, name if key == "default" else key) for key, entry in value.items()}
    if not isinstance(value, str):
        return value
    items = [item.strip() for item in value.split(",")]
    if not all(items):
        raise Error(f"{name}: the list {value!r} has an empty entry.")
    return [one for item in items for one in (inclusive_range(item, name) if ":" in item else [scalar(item)])]


def _shapes(sizes: list[Any], name: str) -> list[tuple[Any, ...]]:
    """Commas already part a shape's sizes, so a size can be a range but not a list."""
    from ipusim.studies.grid import check_size

    choices = [_parsed(str(size), name) for size in sizes]
    check_size({f"{name}[{axis}]": len(values) for axis, values in enumerate(choices)})
    return list(itertools.product(*choices))


def _switch(word: str) -> str:
    switches = [field.name for field in fields(CompileFlags) if field.type.__origin__ == bool | None]  # type: ignore[union-attr]
    if (name := word.replace("-", "_")) not in switches:
        raise Error(f"--both takes a switch, and {word!r} is not one. {suggest(name, switches)}")
    return name
