"""An optimiser's numbers: each has a default, may differ for single weights, and may be declared constant."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from popart.exceptions import popart_exception


@dataclass(frozen=True)
class OptimizerValue:
    value: float = 0.0
    constant: bool = True

    @classmethod
    def of(cls, key: str, given: Any) -> "OptimizerValue":
        if isinstance(given, OptimizerValue):
            return given
        try:
            value, constant = given if isinstance(given, Sequence) else ()
            return cls(float(value), bool(constant))
        except (TypeError, ValueError):
            raise popart_exception(
                f"The optimizer value '{key}' must be a pair (number, isConst), not {given!r}."
            ) from None

    def val(self) -> float:
        return self.value

    def isConst(self) -> bool:
        return self.constant

    def can_become(self, other: "OptimizerValue") -> bool:
        return self == other or not (self.constant or other.constant)

    def __str__(self) -> str:
        return f"({self.value:g}, {self.constant})"


@dataclass
class OptimizerValueMap:
    default: OptimizerValue
    specifics: dict[str, OptimizerValue] = field(default_factory=dict)

    def getDefault(self) -> OptimizerValue:
        return self.default

    def get(self, tensorId: str | None) -> OptimizerValue:
        return self.specifics.get(tensorId or "", self.default)

    @property
    def can_change(self) -> bool:
        return not all(value.constant for value in (self.default, *self.specifics.values()))


@dataclass
class ClipNormSettings:
    weightIds: list[str] | None  # None means all weights.
    maxNorm: float

    @classmethod
    def clipWeights(cls, weightIds: Iterable[str], maxNorm: float) -> "ClipNormSettings":
        return cls(list(weightIds), maxNorm)

    @classmethod
    def clipAllWeights(cls, maxNorm: float) -> "ClipNormSettings":
        return cls(None, maxNorm)
