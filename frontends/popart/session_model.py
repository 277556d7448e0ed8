"""A script's ONNX model, read the way PopART reads it."""

import onnx
from onnx import TensorProto, helper

from popart import model_files
from popart.annotations import IPU, PHASE, STAGE
from popart.exceptions import popart_exception
from popart.options import SessionOptions
from popart.prefixes import reservedGradientPrefix
from popart.shapes import Type
from popart.tensor_info import InputShapeInfo, onnx_type

_NOT_ON_THE_DEVICE = (
    TensorProto.DOUBLE,
    TensorProto.BFLOAT16,
    TensorProto.COMPLEX64,
    TensorProto.COMPLEX128,
    TensorProto.STRING,
)
_INDEX_OUTPUT = {"ArgMax": 0, "ArgMin": 0, "TopK": 1}
ANNOTATIONS_WITHOUT_EFFECT = {
    "__inplace_op_names": "setInplacePreferences",
    "__exclude_patterns": "excludePatterns",
    "__schedule_priority": "schedulePriority",
    "__outline_attribute": "outlineAttributes",
    "__enable_conv_dithering": "setEnableConvDithering",
    "__recompute_output_in_backward_pass": "recomputeOutput",
    "__output_tensor_location": "outputTensorLocation",
}


def stream_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    initialised = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in initialised]


def bind_input_shapes(graph: onnx.GraphProto, shapes: InputShapeInfo) -> None:
    for value in stream_inputs(graph):
        if shapes.has(value.name):
            info = shapes.get(value.name)
            value.CopyFrom(Type(onnx_type(info.dataType()), tuple(info.shape())).value_info(value.name))
        if not value.type.tensor_type.HasField("shape"):
            raise popart_exception(
                f"Could not find tensor {value.name} in InputShapeInfo, but no shape is specified in the onnx model"
            )
        dims = [d.dim_value if d.HasField("dim_value") else d.dim_param for d in value.type.tensor_type.shape.dim]
        for dim in dims:
            if isinstance(dim, str) or dim < 0:
                raise popart_exception(
                    f"Input tensor '{value.name}' must be specified in InputShapeInfo, as it has shape "
                    f"[{', '.join(map(str, dims))}], which uses an unknown value '{dim}'."
                )


def check_anchors(graph: onnx.GraphProto, anchors: list[str]) -> None:
    known = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
    known.update(*(node.output for node in graph.node))
    for name in anchors:
        if name not in known:
            gradient = name.startswith(reservedGradientPrefix())
            hint = "Gradients exist only in training." if gradient else "Anchor an id that the Builder returned."
            raise popart_exception(f"Anchor tensor `{name}' not in Ir Tensors. {hint}")


def check_device_types(element_types: dict[str, int], options: SessionOptions) -> None:
    wide_integers = () if options.enableSupportedDataTypeCasting else (TensorProto.INT64, TensorProto.UINT64)
    for name, element in element_types.items():
        if element in _NOT_ON_THE_DEVICE or element in wide_integers:
            raise popart_exception(
                f"The data type {TensorProto.DataType.Name(element)} of tensor '{name}' is not supported in Poplar. "
                "Convert the array with astype, or the model with GraphTransformer."
            )


def apply_options(graph: onnx.GraphProto, options: SessionOptions) -> None:
    """Puts on the nodes what the session's options say about them."""
    for node in model_files.all_nodes(graph):
        # With virtual graphs off, PopART discards the placements.
        for attribute in [found for found in node.attribute if found.name in (IPU, STAGE, PHASE)]:
            node.attribute.remove(attribute)
        if node.op_type == "GroupNormalization" and options.groupNormStridedChannelGrouping:
            node.attribute.append(helper.make_attribute("strided_channels", 1))


def annotations_without_effect(graph: onnx.GraphProto) -> list[str]:
    used = {attribute.name for node in model_files.all_nodes(graph) for attribute in node.attribute}
    return [f"Builder.{method}" for name, method in ANNOTATIONS_WITHOUT_EFFECT.items() if name in used]


def variable_updates(graph: onnx.GraphProto) -> dict[str, str]:
    """The initialisers that `copyvarupdate` overwrites, each with the tensor that holds its next value."""
    variable_of = {tensor.name: tensor.name for tensor in graph.initializer}
    updates = {}
    for node in graph.node:
        if node.op_type == "CopyVarUpdate" and (variable := variable_of.get(node.input[0])):
            variable_of[node.output[0]], updates[variable] = variable, node.output[0]
    return updates


def int32_indices(graph: onnx.GraphProto) -> set[str]:
    """PopART's argmax, argmin and topk give INT32 where ONNX's give INT64; so does what is computed from them."""
    found = set()
    for node in graph.node:
        if node.op_type in _INDEX_OUTPUT:
            found.add(node.output[_INDEX_OUTPUT[node.op_type]])
        elif node.input and node.input[0] in found and node.op_type not in ("Cast", "Shape"):
            found.update(node.output)
    return found
