"""A device and the options to compile for it, and the TOML file that stores them."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from ipucompiler import device_files
from ipucompiler.errors import Error
from ipucompiler.importer.model_files import Model, ModelSource
from ipucompiler.options import Options
from ipucompiler.program import Program
from ipucompiler.target import Device
from ipucompiler.validation import Settings, read_toml, validate
from ipusim import files
from ipusim.executable import Executable, compile

FORMAT_VERSION = 1

DeviceSource = str | os.PathLike[str] | Device


class _Contents(Settings):
    format_version: int
    device: str | dict[str, Any] | None = None
    figures: dict[str, Any] = {}  # noqa: RUF012
    options: dict[str, Any] = {}  # noqa: RUF012


@dataclass(frozen=True)
class Setup:
    """All that a compilation needs besides the model. It holds only what was given, and none of the defaults."""

    device: DeviceSource | None = None
    figures: Mapping[str, Any] = field(default_factory=dict)
    """Overrides of the device's figures, by dotted name."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Keywords of `ipusim.compile`."""

    @classmethod
    def of(cls, program: Program) -> Self:
        """What would compile it again, without calling the user's `on_pass`."""
        options, tiles = program.options, program.device.tiles_per_ipu + program.options.io_tiles
        given = {name: getattr(options, name) for name in sorted(options.model_fields_set - {"on_pass"})}
        return cls(program.device.model_copy(update={"tiles_per_ipu": tiles}), options=given)

    def load_device(self) -> Device:
        return Device.load("mk2" if self.device is None else self.device, **self.figures)

    def checked_options(self) -> Options:
        return validate(Options, self.options, "bad option")

    def compile(self, model: ModelSource | Model) -> Executable:
        return compile(model, self.load_device(), **self.options)

    def updated(self, other: "Setup") -> Self:
        """`other` wins. Tables, such as `dims`, are merged key by key."""
        options = device_files.override(dict(self.options), other.options)
        figures = {**self.figures, **other.figures}
        device = self.device if other.device is None else other.device
        return replace(self, device=device, figures=figures, options=options)

    def with_options(self, **options: Any) -> Self:
        """Unlike `updated`, this replaces tables whole."""
        return replace(self, options={**self.options, **options})

    def save(self, path: str | os.PathLike[str]) -> None:
        import tomli_w

        options = self.checked_options().model_dump(mode="json", include=set(self.options) - {"on_pass"})
        contents = {
            "format_version": FORMAT_VERSION,
            "device": self._stored_device(Path(path).parent),
            "figures": dict(self.figures),
            "options": options,
        }
        files.write_text(path, tomli_w.dumps(_without_gaps(contents)))

    def _stored_device(self, folder: Path) -> str | dict[str, Any]:
        device = self.device or "mk2"
        if isinstance(device, Device):
            return device.model_dump(mode="json")
        return str(device) if _is_built_in(str(device)) else Path(os.path.relpath(device, folder)).as_posix()

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        stored, what = read_toml(Path(path)), f"settings file {path}"
        if "format_version" not in stored:
            raise Error(f"{path} is not a settings file: it has no format_version. `ipusim tune --save` writes one.")
        if stored["format_version"] != FORMAT_VERSION:
            raise Error(f"{path} has format_version {stored['format_version']!r}; this release reads {FORMAT_VERSION}.")
        contents = validate(_Contents, stored, what)
        options = dict(contents.options)
        if isinstance(proportions := options.get("memory_proportion"), dict):
            # TOML reads an op's name with dots in it as nested tables, unless it is quoted.
            options["memory_proportion"] = dotted(proportions)
        elif proportions is not None:
            options["memory_proportion"] = {"default": proportions}
        validate(Options, options, what)
        device: DeviceSource | None
        if isinstance(contents.device, dict):
            device = validate(Device, contents.device, what)
        elif contents.device is None or _is_built_in(contents.device):
            device = contents.device
        else:
            device = Path(path).parent / contents.device
        return cls(device, dotted(contents.figures), options)


def dotted(tables: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tables.items():
        flat |= dotted(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def _is_built_in(name: str) -> bool:
    return name.lower() in device_files.built_in_names()


def _without_gaps(value: Any) -> Any:
    """TOML has no null, and an empty table says nothing."""
    if isinstance(value, dict):
        return {key: _without_gaps(entry) for key, entry in value.items() if entry not in (None, {})}
    return list(map(_without_gaps, value)) if isinstance(value, list) else value
