"""Version numbers, and the list of ops that a session can compile."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from onnx import defs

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


class OpDefinition(NamedTuple):
    """Inputs and outputs come with the types that they can have."""

    inputs: list[tuple[str, list[str]]]
    outputs: list[tuple[str, list[str]]]
    attributes: list[str]


def getSupportedOperationsDefinition(includeInternal: bool = False) -> dict[OperatorIdentifier, OpDefinition]:
    """From ONNX's schemas, so PopART's own ops are left out."""

    def typed(parameters: Iterable[Any]) -> list[tuple[str, list[str]]]:
        return [(parameter.name, sorted(parameter.types)) for parameter in parameters]

    found = {op: defs.get_schema(op.type, op.version) for op in getSupportedOperations() if op.domain == "ai.onnx"}
    return {op: OpDefinition(typed(x.inputs), typed(x.outputs), sorted(x.attributes)) for op, x in found.items()}


def getUnsupportedOperations(opsetVersion: int) -> list[OperatorIdentifier]:
    return [op for op in _onnx_operations(opsetVersion) if not route("", op.type, opsetVersion)]


def _onnx_operations(opset: int) -> list[OperatorIdentifier]:
    return [OperatorIdentifier("ai.onnx", schema.name, schema.since_version) for schema in schemas(opset).values()]
