"""Finds device files, and merges each with the one that it extends."""

import os
from collections.abc import Mapping
from functools import reduce
from os import PathLike
from pathlib import Path
from typing import Any

from ipucompiler.errors import Error, suggest
from ipucompiler.validation import read_toml

FORMAT_VERSION = 1

_PACKAGE = Path(__file__).parent
# A wheel carries the files inside the package; a checkout has them at its root.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parents[1] / "configs"


def built_in_names() -> list[str]:
    return sorted(path.stem for path in CONFIGS.glob("*.toml"))


def read(source: str | PathLike[str], folder: Path = Path(), children: tuple[Path, ...] = ()) -> dict[str, Any]:
    path = _find(source, folder)
    figures = read_toml(path)
    if path.resolve() in children:
        raise Error(f"{path} extends itself, directly or through other files.")
    version = figures.pop("format_version", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise Error(f"{path} has format_version {version!r}; this release reads version {FORMAT_VERSION}.")
    parent = figures.pop("extends", None)
    inherited = {} if parent is None else read(str(parent), path.parent, (*children, path.resolve()))
    return _merge(inherited, {"name": path.stem, "description": "", **figures})


def override(figures: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    for key, value in overrides.items():
        if value is not None:
            figures = _merge(figures, reduce(lambda inner, part: {part: inner}, reversed(key.split(".")), value))
    return figures


def _find(source: str | PathLike[str], folder: Path) -> Path:
    if not isinstance(source, str | PathLike):
        raise Error(f"a device is a name, a path or a Device, not {source!r}.")
    name = str(source)
    if name.lower() in built_in_names():
        return CONFIGS / f"{name.lower()}.toml"
    if not name.isprintable() or not (Path(name).suffix or os.path.isfile(folder / name)):  # noqa: PTH113
        raise Error(f"unknown device {name!r}. {suggest(name, built_in_names())} `ipusim devices` lists them.")
    return folder / name


def _merge(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        both_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merge(base[key], value) if both_tables else value
    return merged
