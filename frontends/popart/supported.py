"""Version numbers, and the list of ops that a session can compile."""

from typing import NamedTuple

from popart.graph_draft import DEFAULT_OPSET

defaultAiOnnxOpset = DEFAULT_OPSET
defaultAiOnnxMlOpset = 1
defaultAiGraphcoreOpset = 1


class VersionNumber(NamedTuple):
    major: int
    minor: int
    point: int


def versionNumber() -> VersionNumber:
    """The release of PopART whose API this package follows."""
    return VersionNumber(3, 4, 0)


def versionString() -> str:
    return f"{'.'.join(map(str, versionNumber()))}+ipusim"


def packageHash() -> str:
    from importlib.metadata import version

    return f"ipusim-{version('ipusim')}"
