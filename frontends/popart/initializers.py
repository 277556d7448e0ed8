"""What each of a model's initialisers is to a session: a constant, a variable or a trained weight."""

import math

import onnx

from popart import model_files
from popart.enums import TensorStorage
from popart.options import SessionOptions
from popart.shapes import Type

_FIRST_SETTING = {
    **dict.fromkeys(("ConstantOfShape", "Range"), 0),
    **dict.fromkeys(("Reshape", "Expand", "Tile", "Slice", "Squeeze", "Unsqueeze", "Split", "Pad", "TopK"), 1),
    **dict.fromkeys(("Resize", "Upsample", "Clip", "CumSum", "Dropout", "ReduceSum", "ReduceMean", "Trilu"), 1),
}
"""From this input on, an op takes what PopART reads when it builds the graph."""


def _settings_of(node: onnx.NodeProto) -> list[str]:
    if node.op_type in ("OneHot", "Loop"):
        return node.input[1:2] if node.op_type == "OneHot" else node.input[:2]
    return node.input[_FIRST_SETTING.get(node.op_type, len(node.input)) :]


def _settings(graph: onnx.GraphProto) -> set[str]:
    """The tensors from which shapes and the like are worked out, with no help from the inputs."""
    nodes, known = list(model_files.all_nodes(graph)), {"", *(tensor.name for tensor in graph.initializer)}
    for node in nodes:
        if node.op_type in ("Shape", "Size") or known.issuperset(node.input):
            known.update(node.output)
    settings = known.intersection(name for node in nodes for name in _settings_of(node))
    for node in reversed(nodes):
        if node.op_type not in ("Shape", "Size") and not settings.isdisjoint(node.output):
            settings.update(node.input)
    return settings


def writable(graph: onnx.GraphProto) -> list[str]:
    settings = _settings(graph)
    return [tensor.name for tensor in graph.initializer if tensor.name not in settings]


def trainable(graph: onnx.GraphProto) -> list[str]:
    """Every float that the model reads, scalars too, but for running statistics and what `copyvarupdate` writes."""
    norms = (node for node in model_files.all_nodes(graph) if node.op_type == "BatchNormalization")
    kept = {name for node in norms for name in node.input[3:]} | variable_updates(graph).keys()
    chosen = model_files.names_read(graph).intersection(writable(graph)) - kept
    return [x.name for x in graph.initializer if x.name in chosen and Type(x.data_type, None).is_float]


def variable_updates(graph: onnx.GraphProto) -> dict[str, str]:
    """The initialisers that `copyvarupdate` overwrites, each with the tensor that holds its next value."""
    variable_of = {tensor.name: tensor.name for tensor in graph.initializer}
    updates = {}
    for node in graph.node:
        if node.op_type == "CopyVarUpdate" and (variable := variable_of.get(node.input[0])):
            variable_of[node.output[0]], updates[variable] = variable, node.output[0]
    return updates


def off_chip(graph: onnx.GraphProto, options: SessionOptions) -> list[str]:
    settings, overrides = options.weightTensorLocationSettings, options.tensorLocationSettingsOverride

    def is_off_chip(tensor: onnx.TensorProto) -> bool:
        is_large = tensor.name in overrides or math.prod(tensor.dims) >= settings.minElementsForOffChip
        return is_large and overrides.get(tensor.name, settings.location).storage is TensorStorage.OffChip

    return [tensor.name for tensor in graph.initializer if is_off_chip(tensor)]
