"""PopART's patterns, as switches on the compiler's passes."""

from collections.abc import Iterable
from typing import Any, Self

from popart.enums import PatternsLevel
from popart.exceptions import UnknownOptionError, popart_exception

# A pass runs if any of its patterns is on. The last two names are the simulator's own.
PATTERNS_OF_PASS = {
    "in_place": ("InPlace",),
    "remove_identities": ("PostNRepl", "PreUniRepl"),
    "cancel_transposes": ("TransposeToIdentityOrReshapePattern",),
    "fuse_patterns": ("FusePatterns",),
    "fold_batch_norm": ("FoldBatchNorm",),
}


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_MANDATORY = _names("""
    AbsGradOp AdamDecompose AdaptiveDecompose AllReduceToIdentity Atan2Arg0GradOp Atan2Arg1GradOp ConvDataGrad
    ConvFlipWeightsGradOp ConvTranspose CosGradOp CoshOp DivArg0GradOp DivArg1GradOp ExpGradOp Expm1GradOp
    FmodArg0GradOp Log1pGradOp LogGradOp LoopScanOut MatMulLhsGradOp MatMulOp MatMulRhsGradOp MulArgGradOp PowArg0GradOp
    PowArg1GradOp RandomNormalLikeOpPattern RandomUniformLikeOpPattern ReciprocalGradOp SGD0Decompose SGD1Decompose
    SGD2Decompose ScanToLoop SinGradOp SqrtGradOp SubtractArg1GradOp ZerosLikeOpPattern
""")
_DEFAULT = _MANDATORY.union(*PATTERNS_OF_PASS.values()) | _names("""
    ConvFlipWeightsDoubleFlip DecomposeBinaryConstScalar ExpandCast InitAccumulate LambSerialisedWeight NegativeOneScale
    NlllWithSoftmaxGradDirect OpToIdentity PackedDataBlock PadSum RemoveUnnecessaryLossGradCast SoftmaxGradDirect
    SplitGradOpToConcat SplitOp SumToAdd UpsampleToResize ViewSimplifyPattern
""")
_ALL = _DEFAULT | _names("""
    LSTMOp Slice2SliceSubsample SplitGather TiedGather TiedGatherAccumulate UpdateInplacePrioritiesForIpu
""")
_OF_LEVEL = dict(zip(PatternsLevel, (frozenset[str](), _MANDATORY, _DEFAULT, _ALL), strict=True))


def _known(name: str) -> str:
    spelling = name.replace("SoftMax", "Softmax")  # PopART's properties and pattern names differ in this.
    if spelling not in _ALL:
        raise UnknownOptionError(f"Unknown pattern '{name}'. The patterns are {', '.join(sorted(_ALL))}.")
    return spelling


class Patterns:
    """`Patterns()`, `Patterns(level)` or `Patterns([names])`. Each pattern is also a boolean property."""

    _enabled: set[str]
    _asserts: bool

    def __init__(
        self, level: PatternsLevel | Iterable[str] = PatternsLevel.Default, patterns: Iterable[str] | None = None
    ) -> None:
        chosen = level if patterns is None else patterns
        self._enabled = set(map(_known, chosen) if isinstance(chosen, Iterable) else _OF_LEVEL[PatternsLevel(chosen)])
        self._asserts = True

    def enableRuntimeAsserts(self, enable: bool) -> Self:
        self._asserts = enable
        return self

    def isPatternEnabled(self, name: str) -> bool:
        return _known(name) in self._enabled

    def enablePattern(self, name: str, enable: bool) -> Self:
        if enable:
            self._enabled.add(_known(name))
        else:
            self._require_optional({_known(name)})
            self._enabled.discard(_known(name))
        return self

    def enableInPlace(self, enable: bool) -> Self:
        return self.enablePattern("InPlace", enable)

    @staticmethod
    def isMandatory(name: str) -> bool:
        return _known(name) in _MANDATORY

    def __getattr__(self, name: str) -> bool:
        return self.isPatternEnabled(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            super().__setattr__(name, value)
        else:
            self.enablePattern(name, value)

    def __str__(self) -> str:
        return " ".join(sorted(self._enabled))

    def _require_optional(self, names: Iterable[str]) -> None:
        if self._asserts and (missing := sorted(_MANDATORY.intersection(names))):
            raise popart_exception(
                f"Pattern '{missing[0]}' is mandatory and must be enabled. "
                "To go without it, call enableRuntimeAsserts(False) on the Patterns."
            )

    def disabled_passes(self) -> list[str]:
        self._require_optional(_ALL - self._enabled)
        return [name for name, patterns in PATTERNS_OF_PASS.items() if self._enabled.isdisjoint(patterns)]
