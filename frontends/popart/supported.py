"""Version numbers, and the list of ops that a session can compile."""

from typing import NamedTuple

from ipucompiler.importer.nodes import converters
from ipucompiler.importer.support import route
from popart.graph_draft import DEFAULT_OPSET
from popart.onnx_opset import OPSETS, schemas
from popart.shapes import GRAPHCORE_DOMAIN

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


class OperatorIdentifier(NamedTuple):
    domain: str
    type: str
    version: int


def getSupportedOperations(includeInternal: bool = False) -> list[OperatorIdentifier]:
    """Each of ONNX's ops is listed at its newest version among the Builder's opsets."""

    own = [OperatorIdentifier(domain, op_type, 1) for domain, op_type in converters() if domain == GRAPHCORE_DOMAIN]
    return [op for op in _onnx_operations(OPSETS[-1]) if route("", op.type, OPSETS[-1])] + own


def getUnsupportedOperations(opsetVersion: int) -> list[OperatorIdentifier]:
    return [op for op in _onnx_operations(opsetVersion) if not route("", op.type, opsetVersion)]


def _onnx_operations(opset: int) -> list[OperatorIdentifier]:
    return [OperatorIdentifier("ai.onnx", schema.name, schema.since_version) for schema in schemas(opset).values()]
