"""Debug contexts, and the file that says which line of a script made each node."""

import json
import traceback
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from popart.exceptions import popart_exception
from popart.model_files import write_whole

_FORMAT_VERSION = 1


@dataclass
class DebugContext:
    name: Any = ""

    def __str__(self) -> str:
        return str(self.name)


@dataclass
class DebugInfo:
    context: DebugContext
    layer: str = ""
    values: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.values = record_context(self.layer, str(self.context))

    def setValue(self, name: str, value: Any) -> None:
        self.values[name] = value

    def __str__(self) -> str:
        return str(self.context)


Name = str | DebugContext | DebugInfo

_open_files: dict[str, list[dict[str, Any]]] = {}


def record_context(layer: str, name: str, **fields: Any) -> dict[str, Any]:
    context = {"layer": layer, "name": name, **fields}
    for contexts in _open_files.values():
        frames = (frame for frame, _ in traceback.walk_stack(None))
        caller = next(frame for frame in frames if Path(frame.f_code.co_filename).parent != Path(__file__).parent)
        code = caller.f_code
        location = {"fileName": code.co_filename, "functionName": code.co_name, "lineNumber": caller.f_lineno}
        context |= {"id": len(contexts) + 1, "location": location}
        contexts.append(context)
    return context


def initializePoplarDebugInfo(filename: str, format: str = "json") -> None:
    """Records the calls to Builders from now until `closePoplarDebugInfo`, which writes the file."""
    if format != "json":
        raise popart_exception(f"The debug information format '{format}' is not supported. Pass 'json'.")
    closePoplarDebugInfo()
    _open_files[filename] = []


def closePoplarDebugInfo() -> None:
    if _open_files:
        filename, contexts = _open_files.popitem()
        write_whole(filename, json.dumps({"version": _FORMAT_VERSION, "contexts": contexts}, default=str).encode())
