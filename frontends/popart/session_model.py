"""A script's ONNX model, read the way PopART reads it."""

from collections.abc import Container, Iterable

import onnx
from onnx import TensorProto, helper, numpy_helper

from popart import model_files
from popart.annotations import IPU, PHASE, RECOMPUTE, STAGE
from popart.enums import RecomputeType, VirtualGraphMode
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


def tensor_names(graph: onnx.GraphProto) -> set[str]:
    names = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
    return names.union(*(node.output for node in graph.node))


def check_anchors(anchors: list[str], known: Container[str], trains: bool) -> None:
    for name in (name for name in anchors if name not in known):
        hint = "Anchor an id that the Builder returned."
        if name.startswith(reservedGradientPrefix()):
            hint = (
                "Only floats that lead to the loss have gradients." if trains else "Gradients exist only in training."
            )
        raise popart_exception(f"Anchor tensor `{name}' not in Ir Tensors. {hint}")


def check_device_types(element_types: dict[str, int], options: SessionOptions) -> None:
    wide_integers = () if options.enableSupportedDataTypeCasting else (TensorProto.INT64, TensorProto.UINT64)
    for name, element in element_types.items():
        if element in _NOT_ON_THE_DEVICE or element in wide_integers:
            raise popart_exception(
                f"The data type {TensorProto.DataType.Name(element)} of tensor '{name}' is not supported in Poplar. "
                "Convert the array with astype, or the model with GraphTransformer."
            )


def check_stored_integers(tensors: Iterable[TensorProto]) -> None:
    for tensor in (x for x in tensors if x.data_type in (TensorProto.INT64, TensorProto.UINT64)):
        values = numpy_helper.to_array(tensor)
        if (values.astype(f"{values.dtype.kind}4") != values).any():
            raise popart_exception(
                f"The device holds integers in 32 bits, and a number in '{tensor.name}' is too large."
            )


def floor_old_resizes(model: onnx.ModelProto) -> None:
    """Opset 10 leaves the rounding open. PopART rounds as torch does, and the compiler as onnxruntime does."""
    if model_files.opset_of(model) == 10:
        for node in (node for node in model_files.all_nodes(model.graph) if node.op_type == "Resize"):
            node.attribute.append(helper.make_attribute("nearest_mode", "pytorch"))


def apply_options(graph: onnx.GraphProto, options: SessionOptions) -> None:
    """Puts on the nodes what the session's options say about them, and drops the placements that they switch off."""
    mode = options.virtualGraphMode
    is_placed = mode in (VirtualGraphMode.Manual, VirtualGraphMode.ExecutionPhases)
    in_force = {
        IPU: is_placed,
        STAGE: is_placed and options.enablePipelining,
        PHASE: mode is VirtualGraphMode.ExecutionPhases,
    }
    for node in model_files.all_nodes(graph):
        for attribute in [found for found in node.attribute if not in_force.get(found.name, True)]:
            node.attribute.remove(attribute)
        if node.name.endswith("/"):  # It has only its name scope. Reports will call it by its first output instead.
            node.name = ""
        if node.op_type == "GroupNormalization" and options.groupNormStridedChannelGrouping:
            node.attribute.append(helper.make_attribute("strided_channels", 1))


def mark_for_recomputation(graph: onnx.GraphProto, only_norms: bool) -> None:
    """With `only_norms`, the norms and the activations straight after them. A script's own marks stay."""
    normalised = {node.output[0] for node in graph.node if node.op_type.endswith("Normalization")}
    for node in graph.node:
        is_activation = node.op_type in ("Relu", "Gelu") and not normalised.isdisjoint(node.input)
        is_chosen = not only_norms or is_activation or not normalised.isdisjoint(node.output)
        if is_chosen and all(attribute.name != RECOMPUTE for attribute in node.attribute):
            node.attribute.append(helper.make_attribute(RECOMPUTE, int(RecomputeType.Recompute)))


def annotations_without_effect(graph: onnx.GraphProto, trains: bool) -> list[str]:
    used = {attribute.name for node in model_files.all_nodes(graph) for attribute in node.attribute}
    methods = ANNOTATIONS_WITHOUT_EFFECT | ({} if trains else {RECOMPUTE: "recomputeOutput"})
    return [f"Builder.{method}" for name, method in methods.items() if name in used]


def int32_indices(graph: onnx.GraphProto) -> set[str]:
    """PopART's argmax, argmin and topk give INT32 where ONNX's give INT64; so does what is computed from them."""
    found = set()
    for node in graph.node:
        if node.op_type in _INDEX_OUTPUT:
            found.add(node.output[_INDEX_OUTPUT[node.op_type]])
        elif node.input and node.input[0] in found and node.op_type not in ("Cast", "Shape"):
            found.update(node.output)
    return found
