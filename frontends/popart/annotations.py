"""The part of Builder that puts attributes on nodes: one at a time, or on all nodes made inside a `with` block."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from onnx import AttributeProto, helper

from popart.enums import RecomputeType
from popart.exceptions import popart_exception
from popart.graph_draft import GraphDraft, make_attribute
from popart.settings import TensorLocation
from popart.translation import memory_proportion, partials_type

Outputs = str | Iterable[str]

IPU, STAGE, PHASE = "__ipu_number", "__pipeline_stage", "__execution_phase"
RECOMPUTE = "__recompute_output_in_backward_pass"
_PARTIALS = "__partials_type"
_SERIALIZE_MODES = ("input_channels", "reducing_dim", "output_channels", "none")


class Annotations:
    draft: GraphDraft

    # Any attribute

    def _find(self, name: str, outputs: Outputs) -> AttributeProto | None:
        return next((found for found in self.draft.producer(outputs).attribute if found.name == name), None)

    def _replace(self, name: str, value: Any, outputs: Outputs) -> None:
        attribute = make_attribute(name, value)
        (self._find(name, outputs) or self.draft.producer(outputs).attribute.add()).CopyFrom(attribute)

    def _get(self, kind: int, description: str, attributeName: str, nodeOutputNames: Outputs) -> Any:
        attribute = self._find(attributeName, nodeOutputNames)
        if attribute is None:
            raise popart_exception(f"Node does not have an attribute {attributeName}.")
        if attribute.type != kind:
            raise popart_exception(f"Node {attributeName} is not {description}.")
        value = helper.get_attribute_value(attribute)
        if kind == AttributeProto.STRINGS:
            return [item.decode() for item in value]
        return value.decode() if kind == AttributeProto.STRING else value

    getInt64NodeAttribute = functools.partialmethod(_get, AttributeProto.INT, "an integer")
    getInt64VectorNodeAttribute = functools.partialmethod(_get, AttributeProto.INTS, "an integer vector")
    getFloatNodeAttribute = functools.partialmethod(_get, AttributeProto.FLOAT, "a float")
    getFloatVectorNodeAttribute = functools.partialmethod(_get, AttributeProto.FLOATS, "a float vector")
    getStringNodeAttribute = functools.partialmethod(_get, AttributeProto.STRING, "a string")
    getStringVectorNodeAttribute = functools.partialmethod(_get, AttributeProto.STRINGS, "a string vector")

    def addNodeAttribute(self, attributeName: str, attributeValue: Any, nodeOutputNames: Outputs) -> None:
        if self.nodeHasAttribute(attributeName, nodeOutputNames):
            raise popart_exception(f"Node already has attribute {attributeName}.")
        value = attributeValue.tolist() if isinstance(attributeValue, np.ndarray) else attributeValue
        self._replace(attributeName, value, nodeOutputNames)

    def nodeHasAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> bool:
        return self._find(attributeName, nodeOutputNames) is not None

    def removeNodeAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> None:
        attribute = self._find(attributeName, nodeOutputNames)
        if attribute is None:
            raise popart_exception(f"Cannot remove attribute {attributeName} as it does not exist.")
        self.draft.producer(nodeOutputNames).attribute.remove(attribute)

    def getAllNodeAttributeNames(self, nodeOutputNames: Outputs) -> list[str]:
        return [attribute.name for attribute in self.draft.producer(nodeOutputNames).attribute]

    # The planner's settings for one op

    def setAvailableMemoryProportion(self, nodeOutputName: Outputs, availableMemoryProportion: float) -> None:
        self._replace("__available_memory", memory_proportion(availableMemoryProportion), nodeOutputName)

    def _require(self, method: str, outputs: Outputs, *op_types: str) -> None:
        if (found := self.draft.producer(outputs).op_type) not in op_types:
            raise popart_exception(f"Builder::{method} should only be called on {' or '.join(op_types)}, not {found}.")

    def setPartialsType(self, nodeOutputName: Outputs, partialsType: str) -> None:
        self._require("setPartialsType", nodeOutputName, "Conv", "ConvTranspose", "MatMul", "Gemm")
        self._replace(_PARTIALS, partials_type(partialsType), nodeOutputName)

    def getPartialsType(self, nodeOutputName: Outputs) -> str:
        known = self.nodeHasAttribute(_PARTIALS, nodeOutputName)
        return self.getStringNodeAttribute(_PARTIALS, nodeOutputName).upper() if known else "FLOAT"

    def setSerializeMatMul(
        self, nodeOutputName: Outputs, mode: str, factor: int = 0, keep_precision: bool = False
    ) -> None:
        self._require("setSerializeMatMul", nodeOutputName, "MatMul")
        if mode not in _SERIALIZE_MODES:
            raise popart_exception(
                f"Unsupported mat mul serialization mode '{mode}'. Supported modes are {', '.join(_SERIALIZE_MODES)}."
            )
        if mode != "none":
            self._replace("__serialize_matmul_mode", mode, nodeOutputName)
            self._replace("__serialize_matmul_factor", factor, nodeOutputName)
            self._replace("__serialize_matmul_precision", int(keep_precision), nodeOutputName)

    def setEnableConvDithering(self, nodeOutputName: Outputs, enableConvDithering: bool) -> None:
        self._require("setEnableConvDithering", nodeOutputName, "Conv")
        if enableConvDithering not in (0, 1):
            raise popart_exception("enableConvDithering must be a bool")
        self._replace("__enable_conv_dithering", int(enableConvDithering), nodeOutputName)

    def setInplacePreferences(self, nodeOutputName: Outputs, prefs: Mapping[str, float]) -> None:
        if prefs:
            self._replace("__inplace_op_names", list(prefs), nodeOutputName)
            self._replace("__inplace_op_priorities", [float(value) for value in prefs.values()], nodeOutputName)

    def excludePatterns(self, nodeOutputName: Outputs, patternNames: Iterable[str]) -> None:
        self._replace("__exclude_patterns", list(patternNames), nodeOutputName)

    # Attributes that also have a `with` form

    @contextmanager
    def _scoped(self, name: str, value: Any) -> Iterator[None]:
        outer = self.draft.scoped_attributes
        self.draft.scoped_attributes = outer | {name: value}
        try:
            yield
        finally:
            self.draft.scoped_attributes = outer

    def _mark(self, name: str, nodeOutputNames: Any = None, value: Any = 0) -> Any:
        """`(value)` opens a block; `(outputs, value)` marks a node that exists."""
        if isinstance(nodeOutputNames, Iterable):
            return self._replace(name, value, nodeOutputNames)
        return self._scoped(name, value if nodeOutputNames is None else nodeOutputNames)

    def _has_mark(self, name: str) -> bool:
        return name in self.draft.scoped_attributes

    def _get_mark(self, name: str, nodeOutputNames: Outputs | None = None) -> int:
        if nodeOutputNames is not None:
            return self.getInt64NodeAttribute(name, nodeOutputNames)
        if not self._has_mark(name):
            raise popart_exception(f"Attribute {name} is not set in the current scope.")
        return self.draft.scoped_attributes[name]

    virtualGraph = functools.partialmethod(_mark, IPU)
    hasVirtualGraph = functools.partialmethod(_has_mark, IPU)
    getVirtualGraph = functools.partialmethod(_get_mark, IPU)
    pipelineStage = functools.partialmethod(_mark, STAGE)
    hasPipelineStage = functools.partialmethod(_has_mark, STAGE)
    getPipelineStage = functools.partialmethod(_get_mark, STAGE)
    executionPhase = functools.partialmethod(_mark, PHASE)
    hasExecutionPhase = functools.partialmethod(_has_mark, PHASE)
    getExecutionPhase = functools.partialmethod(_get_mark, PHASE)
    recomputeOutput = functools.partialmethod(_mark, RECOMPUTE)

    def recomputeOutputInBackwardPass(
        self, nodeOutputNames: Outputs, value: RecomputeType = RecomputeType.Recompute
    ) -> None:
        self._replace(RECOMPUTE, int(value), nodeOutputNames)

    def getRecomputeOutputInBackwardPass(self, nodeOutputNames: Outputs) -> bool:
        return self._get_mark(RECOMPUTE, nodeOutputNames) == RecomputeType.Recompute

    def checkpointOutput(self, nodeOutputNames: Iterable[str]) -> list[str]:
        with self._scoped(RECOMPUTE, int(RecomputeType.Checkpoint)):
            return [self.draft.add_node("Identity", [name], {})[0] for name in nodeOutputNames]

    def schedulePriority(self, value: float) -> Any:
        return self._scoped("__schedule_priority", float(value))

    def commGroup(self, type: int = 0, groupSize: int = 0) -> Any:
        return self._scoped("__collectiveCommGroup", [int(type), groupSize])

    def outlineAttributes(self, attributes: Mapping[str, str]) -> Any:
        return self._scoped("__outline_attribute", [text for pair in attributes.items() for text in pair])

    def outputTensorLocation(self, *args: Any) -> Any:
        *outputs, location = args
        location = location if isinstance(location, TensorLocation) else TensorLocation(storage=location)
        fields = [location.storage, location.loadTileSet, location.storageTileSet, location.replicatedTensorSharding]
        return self._mark("__output_tensor_location", outputs[0] if outputs else None, [int(field) for field in fields])
