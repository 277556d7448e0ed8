"""A model once it has left torch: an ONNX graph, and how a Python call maps onto it."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx
import torch

from ipucompiler.formats import held_as
from ipucompiler.importer.model_files import Model
from ipucompiler.training.marks import GRADIENT_PREFIX, UPDATED_PREFIX
from poptorch._arguments import Signature
from poptorch._replica_groups import ReplicaGroups
from poptorch._trees import Branch, Tree
from poptorch.enums import ExecutionMode
from poptorch.errors import Error

_FLOAT_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE)


@dataclass(frozen=True)
class Placement:
    """How one replica lies on the device."""

    mode: ExecutionMode = ExecutionMode.Sharded
    num_ipus: int = 1
    num_stages: int = 1


@dataclass(frozen=True)
class Captured:
    model: onnx.ModelProto
    """The graph for one micro-batch. It holds no weights: they are among its inputs."""
    signature: Signature
    arguments: Branch
    results: Tree
    weights: list[str]
    """Parameters and buffers, named as in the module."""
    parameters: list[str]
    inputs: list[str]
    """One name for each tensor in `arguments`."""
    outputs: list[str]
    """One name for each tensor in `results`."""
    updates: dict[str, str]
    """The weights and inputs that `forward` changes in place, each with the output that holds its new value."""
    replica_groups: dict[str, ReplicaGroups]
    placement: Placement
    loss: str | None
    """None if the model was captured for inference."""
    has_checkpoints: bool
    without_effect: list[str]

    def tensor_names(self, trained: list[str]) -> list[str]:
        graph = self.model.graph
        names = [*self.weights, *self.inputs, *(name for node in graph.node for name in node.output)]
        if not trained:
            return names
        declared = (*graph.input[len(self.weights) :], *graph.value_info, *graph.output)
        floats = {value.name for value in declared if value.type.tensor_type.elem_type in _FLOAT_TYPES}
        differentiated = [*trained, *(name for name in names if name in floats)]
        return names + [GRADIENT_PREFIX + name for name in differentiated] + [UPDATED_PREFIX + name for name in trained]

    def anchor_name(self, name: str, trained: list[str]) -> str:
        """Older versions of PopTorch put `model.` before the names of weights."""
        known = self.tensor_names(trained)
        for candidate in (name, re.sub(r"(^|___)model\.", r"\1", name, count=1)):
            if candidate in known:
                return candidate
        raise Error(f"Anchor tensor '{name}' not in the model. getTensorNames() lists those that are.")

    def check_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        for value in self.model.graph.input:
            if (array := weights.get(value.name)) is not None:
                dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
                shape = tuple(dim.dim_value for dim in value.type.tensor_type.shape.dim)
                if groups := self.replica_groups.get(value.name):
                    shape = (groups.count, *shape)
                if (array.dtype, array.shape) != (dtype, shape):
                    raise Error(
                        f"The weight '{value.name}' is {array.dtype}{list(array.shape)} in the module, but the model "
                        f"was compiled for {dtype}{list(shape)}. Call destroy() to compile it again."
                    )

    def with_weights(self, weights: Mapping[str, np.ndarray]) -> onnx.ModelProto:
        """The graph as an ordinary ONNX model."""
        return self._with_initializers(onnx.numpy_helper.from_array(weights[name], name) for name in self.weights)

    def for_compiler(self, name: str, weights: Mapping[str, np.ndarray]) -> Model:
        """The weights are copied once, and stay out of the protobuf, which is slow to fill and limited to 2 GB."""
        headers = (
            onnx.TensorProto(
                name=value.name, data_type=value.type.tensor_type.elem_type, dims=weights[value.name].shape
            )
            for value in self.model.graph.input[: len(self.weights)]
        )
        copies = {key: array.astype(held_as(array.dtype), order="C") for key, array in weights.items()}
        return Model(name, self._with_initializers(headers), generated={key: copy.view for key, copy in copies.items()})

    def _with_initializers(self, initializers: Iterable[onnx.TensorProto]) -> onnx.ModelProto:
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        del model.graph.input[: len(self.weights)]
        model.graph.initializer.extend(initializers)
        return model


def module_state(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Parameters and buffers by name. A tied weight appears once."""
    return dict(module.named_parameters()) | dict(module.named_buffers())
