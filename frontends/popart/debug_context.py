"""Debug contexts. Of all that they carry, the simulator keeps the name."""

from dataclasses import dataclass, field
from typing import Any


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

    def setValue(self, name: str, value: Any) -> None:
        self.values[name] = value

    def __str__(self) -> str:
        return str(self.context)


Name = str | DebugContext | DebugInfo
