"""GraphTransformer: edits of an ONNX model's types and initialisers, before a session sees it."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from onnx import AttributeProto, TensorProto, helper, numpy_helper

from popart import model_files
from popart.exceptions import popart_exception

_TYPE_ATTRIBUTES = ("to", "dtype", "data_type")


def _keep(repeated: Any, wanted: Callable[[Any], bool]) -> None:
    for index in reversed(range(len(repeated))):
        if not wanted(repeated[index]):
            del repeated[index]


def _converted(tensor: TensorProto, target: int, clip: bool) -> TensorProto:
    values, dtype = numpy_helper.to_array(tensor), helper.tensor_dtype_to_np_dtype(target)
    if dtype.kind == "i":
        clipped = np.clip(values.astype(np.int64), np.iinfo(dtype).min, np.iinfo(dtype).max)
        if not clip and (clipped != values).any():
            raise popart_exception(
                f"In convertINT64ToINT32, cannot cast int64 to int32: a number in '{tensor.name}' is too large. "
                "Pass clip=True to clip it."
            )
        values = clipped
    elif dtype == np.float16:  # Overflow saturates, as on the device.
        values = np.where(np.isfinite(values), np.clip(values, np.finfo(dtype).min, np.finfo(dtype).max), values)
    return numpy_helper.from_array(np.asarray(values).astype(dtype), tensor.name)


class GraphTransformer:
    def __init__(self, modelProtoOrFilename: model_files.ModelSource) -> None:
        self._model = model_files.load_model(modelProtoOrFilename)
        self._graph = self._model.graph

    def getModelProto(self) -> bytes:
        return self._model.SerializeToString()

    def _convert(self, source: int, target: int, clip: bool = False) -> None:
        graphs = list(model_files.all_graphs(self._graph))
        attributes = [attribute for node in model_files.all_nodes(self._graph) for attribute in node.attribute]
        tensors = [tensor for graph in graphs for tensor in graph.initializer]
        tensors += [attribute.t for attribute in attributes if attribute.type == AttributeProto.TENSOR]
        # Convert all before changing any, so that an error leaves the model as it was.
        for old, new in [(old, _converted(old, target, clip)) for old in tensors if old.data_type == source]:
            old.CopyFrom(new)
        for attribute in attributes:
            if attribute.name in _TYPE_ATTRIBUTES and attribute.i == source:
                attribute.i = target
        for graph in graphs:
            for value in (*graph.input, *graph.output, *graph.value_info):
                if value.type.tensor_type.elem_type == source:
                    value.type.tensor_type.elem_type = target

    convertFloatsToHalfs = functools.partialmethod(_convert, TensorProto.FLOAT, TensorProto.FLOAT16)
    convertDoublesToFloats = functools.partialmethod(_convert, TensorProto.DOUBLE, TensorProto.FLOAT)
    convertDoublesToHalfs = functools.partialmethod(_convert, TensorProto.DOUBLE, TensorProto.FLOAT16)
    convertBFloats16ToFloat32 = functools.partialmethod(_convert, TensorProto.BFLOAT16, TensorProto.FLOAT)
    convertUINT8ToINT32 = functools.partialmethod(_convert, TensorProto.UINT8, TensorProto.INT32)
    convertUINT16ToINT32 = functools.partialmethod(_convert, TensorProto.UINT16, TensorProto.INT32)
    convertINT8ToINT32 = functools.partialmethod(_convert, TensorProto.INT8, TensorProto.INT32)
    convertINT16ToINT32 = functools.partialmethod(_convert, TensorProto.INT16, TensorProto.INT32)
    convertINT64ToINT32 = functools.partialmethod(_convert, TensorProto.INT64, TensorProto.INT32)

    def convertInitializersToConstants(self, ids: Iterable[str]) -> None:
        tensors = {tensor.name: tensor for tensor in model_files.find_initializers(self._graph, ids)}
        for name, tensor in tensors.items():
            self._graph.node.insert(0, helper.make_node("Constant", [], [name], value=tensor))
        _keep(self._graph.initializer, lambda tensor: tensor.name not in tensors)
        _keep(self._graph.input, lambda value: value.name not in tensors)

    def convertAllFixedPointInitializersToConstants(self) -> None:
        self.convertInitializersToConstants(
            tensor.name
            for tensor in self._graph.initializer
            if helper.tensor_dtype_to_np_dtype(tensor.data_type).kind in "iub"
        )

    def removeUnusedInputs(self) -> None:
        used = model_files.names_read(self._graph)
        _keep(self._graph.input, lambda value: value.name in used)
        _keep(self._graph.initializer, lambda tensor: tensor.name in used)

    def prepareNodesForTraining(self) -> None:
        """A batch norm trains when it has all five outputs."""
        for node in model_files.all_nodes(self._graph):
            if node.op_type == "BatchNormalization":
                roles = ("running_mean", "running_var", "saved_mean", "saved_var")[len(node.output) - 1 :]
                node.output.extend([f"{node.output[0]}/{role}" for role in roles])

    def saveInitializersExternally(self, ids: Iterable[str], filename: str) -> None:
        model_files.save_initializers_externally(self._graph, ids, filename)
