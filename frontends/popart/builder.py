"""Builder: writes an ONNX model, op by op."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ipucompiler import limits
from popart import model_files, replica_settings
from popart.annotations import Annotations
from popart.debug_context import Name
from popart.enums import DataType, ReplicatedStreamMode
from popart.exceptions import popart_exception
from popart.graph_draft import GraphDraft
from popart.graphcore_opset import AiGraphcore
from popart.onnx_opset import OPSETS, AiOnnx
from popart.settings import InputSettings, VariableSettings
from popart.shapes import GRAPHCORE_DOMAIN, UNKNOWN, Type
from popart.tensor_info import TensorInfo, data_type_from_onnx, numpy_type, onnx_type

_DOMAINS = ("ai.onnx", GRAPHCORE_DOMAIN, "ai.onnx.ml")


def _opset_property(version: int) -> Any:
    return property(lambda builder: builder._opset(version))


class Builder(Annotations):
    def __init__(
        self, modelProtoOrFilename: model_files.ModelSource | None = None, opsets: Mapping[str, int] | None = None
    ) -> None:
        if modelProtoOrFilename is None:
            self._start(GraphDraft(onnx.ModelProto(graph=onnx.GraphProto(name="maingraph"))))
        else:
            self._start(GraphDraft(model_files.load_model(modelProtoOrFilename)))
        for domain, version in (opsets or {}).items():
            if domain not in _DOMAINS or version not in (OPSETS if domain == "ai.onnx" else [1]):
                raise ValueError(
                    f"Unsupported or unrecognized {domain} version: {version}. "
                    f"The opsets are ai.onnx {OPSETS[0]} to {OPSETS[-1]}, and ai.graphcore 1."
                )
            if domain == "ai.onnx":
                self._opset(version)

    def _start(self, draft: GraphDraft) -> None:
        self.draft = draft
        self.aiGraphcore = self.aiGraphcoreOpset1 = AiGraphcore(draft)
        self._ai_onnx: AiOnnx | None = None

    def _opset(self, version: int) -> AiOnnx:
        """The first version that is used becomes the model's."""
        if self.draft.opset not in (None, version):
            raise RuntimeError(
                f"Invalid opset 'aiOnnxOpset{version}' selected. "
                f"Opset for domain ai.onnx already defined as {self.draft.opset}"
            )
        self.draft.opset = version
        self._ai_onnx = self._ai_onnx or AiOnnx(self.draft, version)
        return self._ai_onnx

    @property
    def aiOnnx(self) -> AiOnnx:
        return self._opset(self.draft.effective_opset)

    aiOnnxOpset6, aiOnnxOpset7, aiOnnxOpset8, aiOnnxOpset9, aiOnnxOpset10, aiOnnxOpset11 = map(_opset_property, OPSETS)

    # Inputs and outputs

    def addInputTensor(self, *args: Any, debugContext: Name = "", **keywords: Any) -> str:
        """`(tensorInfo[, settings][, debugContext])` or `(dataType, shape[, settings][, debugContext])`."""
        values = [*args, *(keywords.pop(k) for k in ("tensorInfo", "dataType", "shape", "settings") if k in keywords)]
        if len(values) >= 2 and not isinstance(values[0], TensorInfo):
            values[:2] = [TensorInfo(*values[:2])]
        if keywords or not values or not isinstance(values[0], TensorInfo):
            raise TypeError(
                "addInputTensor(): incompatible function arguments. Pass a TensorInfo, or a type and shape."
            )
        info, *rest = values
        settings = next((value for value in rest if isinstance(value, InputSettings)), InputSettings())
        name = next((value for value in rest if not isinstance(value, InputSettings)), debugContext)
        tensor_id = self.draft.add_input(str(name) or "input", Type(onnx_type(info.dataType()), tuple(info.shape())))
        if settings.replicatedStreamMode() is ReplicatedStreamMode.Broadcast:
            self.draft.model.metadata_props.add(key=replica_settings.BROADCAST + tensor_id)
        return tensor_id

    def addUntypedInputTensor(self, debugContext: Name = "") -> str:
        if not self.draft.parent:
            raise popart_exception("Can only add untyped tensors to subgraphs. Use addInputTensor in the main graph.")
        return self.draft.add_input(str(debugContext) or "input", UNKNOWN)

    def addInputTensorFromParentGraph(self, tensorId: str) -> None:
        if not self.draft.parent or tensorId not in self.draft.parent.scope.types:
            raise popart_exception(f"Failed to add unrecognised Tensor {tensorId} from higher scope")
        self.draft.graph.input.append(self.draft.scope.types[tensorId].value_info(tensorId))
        self.draft.borrowed_inputs.add(tensorId)

    addInputTensorFromHigherScope = addInputTensorFromParentGraph

    def addInitializedInputTensor(
        self, initVal: Any, variableSettings: VariableSettings | Name = "", debugContext: Name = ""
    ) -> str:
        if not isinstance(variableSettings, VariableSettings):
            debugContext, variableSettings = debugContext or variableSettings, VariableSettings()
        array = np.asarray(initVal)
        tensor_id = self.draft.add_input(str(debugContext or "") or "init_input", Type.of_array(array))
        self.draft.graph.initializer.append(model_files.tensor_proto(array, tensor_id))
        self.draft.scope.add_constant(tensor_id, self.draft.graph.initializer[-1])
        if variableSettings != VariableSettings():
            replica_settings.record_variable(self.draft.model, tensor_id, variableSettings)
            # Until `embedReplicationFactor` says otherwise, there are as many groups as the first axis holds.
            embedded = replica_settings.metadata(self.draft.model, replica_settings.REPLICATION_FACTOR).get("")
            if variableSettings.getGroupCount(int(embedded or limits.IPUS)) > 1:
                self.draft.scope.types[tensor_id] = Type.of_array(array[0, ...])
                self.draft.scope.constants.pop(tensor_id, None)
        return tensor_id

    def addOutputTensor(self, outputName: str) -> None:
        if not isinstance(outputName, str):
            raise TypeError(f"addOutputTensor(): incompatible function arguments. Pass one id, not {outputName!r}.")
        self.draft.graph.output.append(self.draft.scope.types.get(outputName, UNKNOWN).value_info(outputName))

    # Ops outside the opsets

    def reshape_const(self, aiOnnx: AiOnnx, args: Sequence[str], shape: Iterable[int], debugContext: Name = "") -> str:
        target = self.draft.add_constant(np.array([*shape], np.int64), f"{debugContext}_const" if debugContext else "")
        return aiOnnx.reshape([*args, target], debugContext)

    def customOp(
        self,
        opName: str,
        opVersion: int,
        domain: str,
        inputs: Sequence[str],
        attributes: Mapping[str, Any],
        numOutputs: int = 1,
        name: Name = "",
    ) -> list[str]:
        domain = "" if domain == "ai.onnx" else domain
        if domain:
            self._import_domain(domain, opVersion)
        return self.draft.add_node(opName, inputs, attributes, numOutputs, name, domain)

    # Scopes

    def createSubgraphBuilder(self) -> "Builder":
        child = Builder()
        child._start(GraphDraft(onnx.ModelProto(), parent=self.draft))
        return child

    def setGraphName(self, name: str) -> None:
        self.draft.graph.name = name

    @contextmanager
    def nameScope(self, name: str) -> Iterator[None]:
        self.pushNameScope(name)
        try:
            yield
        finally:
            self.popNameScope()

    def pushNameScope(self, name: str) -> None:
        self.draft.name_scopes.append(name)

    def popNameScope(self) -> None:
        self.draft.name_scopes.pop()

    def getNameScope(self, name: str = "") -> str:
        return self.draft.scoped(name)

    # Questions

    def _type(self, tensor_id: str) -> Type:
        if tensor_id not in self.draft.scope.types:
            raise popart_exception(f"{tensor_id} is not an known tensor. See getInputTensorIds and getValueTensorIds.")
        return self.draft.scope.types[tensor_id]

    def getTensorShape(self, id: str) -> list[int]:
        if (shape := self._type(id).shape) is None:
            raise popart_exception(f"The shape of tensor '{id}' is not known until a session compiles the model.")
        return list(shape)

    def getTensorDataType(self, id: str) -> DataType:
        return data_type_from_onnx(self._type(id).element)

    def getTensorDtypeString(self, id: str) -> str:
        if not self._type(id).element:
            raise popart_exception(f"The type of tensor '{id}' is not known until a session compiles the model.")
        return numpy_type(self.getTensorDataType(id)).name

    def hasValueInfo(self, id: str) -> bool:
        return self.draft.scope.types.get(id, UNKNOWN) != UNKNOWN

    def getInputTensorIds(self) -> list[str]:
        return [value.name for value in self.draft.graph.input]

    def getOutputTensorIds(self) -> list[str]:
        return [value.name for value in self.draft.graph.output]

    def getValueTensorIds(self) -> list[str]:
        return [name for node in self.draft.graph.node for name in node.output]

    def getTrainableTensorIds(self) -> list[str]:
        return [tensor.name for tensor in self.draft.graph.initializer]

    def isInitializer(self, id: str) -> bool:
        return id in self.getTrainableTensorIds()

    # The model

    def _import_domain(self, domain: str, version: int) -> None:
        *_, root = self.draft.lineage()
        if all(opset.domain != domain for opset in root.model.opset_import):
            root.model.opset_import.append(helper.make_opsetid(domain, version))

    def getModelProto(self) -> bytes:
        model, opset = self.draft.model, self.draft.effective_opset
        if any(node.domain == GRAPHCORE_DOMAIN for node in model_files.all_nodes(model.graph)):
            self._import_domain(GRAPHCORE_DOMAIN, 1)
        if model_files.opset_of(model):
            return model.SerializeToString()
        # Serialised messages merge when joined, so the opset stays open for later ops and no weight is copied.
        header = onnx.ModelProto(ir_version=3 if opset <= 8 else 4, opset_import=[helper.make_opsetid("", opset)])
        return header.SerializeToString() + model.SerializeToString()

    def saveModelProto(self, filename: str) -> None:
        model_files.write_whole(filename, self.getModelProto())

    def saveInitializersExternally(self, ids: Iterable[str], filename: str) -> None:
        model_files.save_initializers_externally(self.draft.graph, ids, filename)

    def embedReplicationFactor(self, replicationFactor: int) -> None:
        self.draft.model.metadata_props.add(key=replica_settings.REPLICATION_FACTOR, value=str(replicationFactor))
