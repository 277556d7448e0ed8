"""Types and shapes while a graph is being built, one node at a time, so that building takes linear time.

What cannot be inferred stays unknown. It is the session that reports a faulty graph, as in PopART.
"""

import math
from collections import ChainMap
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from popart.model_files import attributes_of, names_read, subgraphs
from popart.tensor_info import onnx_type

GRAPHCORE_DOMAIN = "ai.graphcore"
_LARGEST_SHAPE_OPERAND = 64  # Elements. Only such small constants can decide a shape.

# PopART takes more than ONNX's inference does: negative axes in any opset, and sizes of any type and rank.
_AXES_AS_IN_OPSET_11 = ("Squeeze", "Unsqueeze", "Flatten", "Concat", "Split", "Gather", "OneHot", "Arg", "Reduce")
_TAKE_SIZES = ("Reshape", "Expand", "Tile", "TopK", "Slice", "Resize", "Upsample")


class Type(NamedTuple):
    element: int
    shape: tuple[int, ...] | None

    @classmethod
    def of(cls, value: onnx.ValueInfoProto) -> "Type":
        tensor = value.type.tensor_type
        known = tensor.HasField("shape") and all(dim.HasField("dim_value") for dim in tensor.shape.dim)
        return cls(tensor.elem_type, tuple(dim.dim_value for dim in tensor.shape.dim) if known else None)

    @classmethod
    def of_array(cls, array: np.ndarray) -> "Type":
        return cls(onnx_type(array.dtype), array.shape)

    @property
    def is_float(self) -> bool:
        return self.element in (TensorProto.FLOAT, TensorProto.FLOAT16)

    def value_info(self, name: str) -> onnx.ValueInfoProto:
        if not self.element:
            return onnx.ValueInfoProto(name=name)
        return helper.make_tensor_value_info(name, self.element, self.shape)


UNKNOWN = Type(TensorProto.UNDEFINED, None)


class Scope:
    """What is known of the tensors of one graph and of the graphs around it."""

    def __init__(self, parent: "Scope | None" = None) -> None:
        self.types: ChainMap[str, Type] = parent.types.new_child() if parent else ChainMap()
        self.constants: ChainMap[str, TensorProto] = parent.constants.new_child() if parent else ChainMap()

    def shape(self, name: str) -> tuple[int, ...] | None:
        return self.types.get(name, UNKNOWN).shape

    def add_constant(self, name: str, tensor: TensorProto) -> None:
        self.types[name] = Type(tensor.data_type, tuple(tensor.dims))
        if math.prod(tensor.dims) <= _LARGEST_SHAPE_OPERAND and not tensor.external_data:
            self.constants[name] = tensor

    def add_graph(self, graph: onnx.GraphProto, opset: int, arguments: list[Type] | None = None) -> None:
        self.types.update({value.name: Type.of(value) for value in (*graph.value_info, *graph.output, *graph.input)})
        self.types.update(zip((value.name for value in graph.input), arguments or [], strict=False))
        for tensor in graph.initializer:
            self.add_constant(tensor.name, tensor)
        for node in graph.node:
            self.add_node(node, opset)

    def add_node(self, node: onnx.NodeProto, opset: int) -> None:
        if node.op_type == "Constant" and (value := attributes_of(node).get("value")):
            self.add_constant(node.output[0], value)
            return
        inputs = [self.types.get(name, UNKNOWN) for name in node.input]
        if node.op_type == "Call":
            outputs = self._results(subgraphs(node)[0], opset, inputs)
        elif node.domain == GRAPHCORE_DOMAIN:
            outputs = _graphcore_types(node, inputs)
        elif is_scaled_half(node, inputs):
            outputs = [Type(TensorProto.FLOAT16, x.shape) for x in self._onnx_types(node, opset)]
        elif node.op_type == "BatchNormalization":
            outputs = inputs[:1] + 4 * inputs[3:4]
        else:
            outputs = self._onnx_types(node, opset)
            if node.op_type == "Loop":  # ONNX lets carried values change shape; an IPU does not.
                outputs[: len(inputs) - 2] = inputs[2:]
        for index, name in enumerate(node.output):
            inferred = outputs[index] if index < len(outputs) else UNKNOWN
            if inferred.shape is not None or name not in self.types.maps[0]:
                self.types[name] = inferred

    def _results(self, graph: onnx.GraphProto, opset: int, arguments: list[Type]) -> list[Type]:
        inner = Scope(self)
        inner.add_graph(graph, opset, arguments)
        return [inner.types.get(value.name, UNKNOWN) for value in graph.output]

    def _onnx_types(self, node: onnx.NodeProto, opset: int) -> list[Type]:
        """Runs ONNX's inference on a model of this one node. Unlike its per-node call, that takes any element type."""
        opset = max(opset, 11) if node.op_type.startswith(_AXES_AS_IN_OPSET_11) else opset
        model = onnx.ModelProto(ir_version=4, opset_import=[helper.make_opsetid("", opset)])
        model.graph.node.append(node)
        if node.op_type in ("LSTM", "GRU", "RNN") and len(node.input) > 2 and (recurrent := self.shape(node.input[2])):
            model.graph.node[0].attribute.append(helper.make_attribute("hidden_size", recurrent[-1]))
        for name in set(node.input).union(*map(names_read, subgraphs(node))):
            if name in self.constants:
                model.graph.initializer.append(_as_onnx_takes_it(node, name, self.constants[name]))
                model.graph.initializer[-1].name = name
            elif name in self.types:
                model.graph.input.append(self.types[name].value_info(name))
        try:
            inferred = {value.name: value for value in onnx.shape_inference.infer_shapes(model).graph.value_info}
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            inferred = {}
        return [Type.of(inferred[name]) if name in inferred else UNKNOWN for name in node.output]


def is_scaled_half(node: onnx.NodeProto, inputs: list[Type]) -> bool:
    """The one mixture of types that PopART takes: half, times or over a single float. The result is half."""
    if node.op_type not in ("Mul", "Div") or {x.element for x in inputs} != {TensorProto.FLOAT, TensorProto.FLOAT16}:
        return False
    factors = inputs if node.op_type == "Mul" else inputs[1:]
    return any(x.element == TensorProto.FLOAT and x.shape is not None and math.prod(x.shape) == 1 for x in factors)


def _as_onnx_takes_it(node: onnx.NodeProto, name: str, constant: TensorProto) -> TensorProto:
    if node.op_type not in _TAKE_SIZES or name == node.input[0]:
        return constant
    sizes = numpy_helper.to_array(constant).ravel()
    return numpy_helper.from_array(sizes.astype(np.int64 if sizes.dtype.kind in "iu" else np.float32))


def _graphcore_types(node: onnx.NodeProto, inputs: list[Type]) -> list[Type]:
    if any(kind.shape is None for name, kind in zip(node.input, inputs, strict=True) if name):
        return []
    try:
        return _GRAPHCORE_RULES.get(node.op_type, lambda attributes, *inputs: inputs[:1])(attributes_of(node), *inputs)
    except (LookupError, TypeError, ValueError, ArithmeticError):
        return []


def _resized(kind: Any, sizes: dict[int, int | None]) -> Type:
    """The type with these axes given new sizes; None drops an axis."""
    shape = list(kind.shape)
    for axis, size in sizes.items():
        shape[axis] = size
    return Type(kind.element, tuple(size for size in shape if size is not None))


def _with_indices(kind: Type) -> list[Type]:
    return [kind, Type(TensorProto.INT32, kind.shape)]


def _loss(attributes: dict, element: int, unreduced: tuple[int, ...]) -> list[Type]:
    return [Type(element, unreduced if attributes["reduction"] == b"None" else ())]


def _broadcast(attributes: dict, left: Any, right: Any, *scales: Type) -> list[Type]:
    return [Type(left.element, np.broadcast_shapes(left.shape, right.shape))]


def _lstm(attributes: dict, x: Any, weights: Any, *rest: Type) -> list[Type]:
    sequence = _resized(x, {2: weights.shape[2]})
    last = _resized(sequence, {0: None})
    return [sequence if attributes["outputFullSequence"] else last, last]


def _median(attributes: dict, x: Any) -> list[Type]:
    axes = attributes.get("axes", range(len(x.shape)))
    return _with_indices(_resized(x, dict.fromkeys(axes, 1 if attributes["keepdims"] else None)))


def _slice(attributes: dict, x: Any) -> list[Type]:
    axes = attributes.get("axes", range(len(attributes["starts"])))
    bounds = zip(axes, attributes["starts"], attributes["ends"], strict=True)
    return [_resized(x, {axis: len(range(x.shape[axis])[start:end]) for axis, start, end in bounds})]


def _depth_to_space(attributes: dict, x: Any) -> list[Type]:
    block, (_, channels, height, width) = attributes["blocksize"], x.shape
    return [_resized(x, {1: channels // block**2, 2: height * block, 3: width * block})]


def _grouped_gather(attributes: dict, x: Any, indices: Any) -> list[Type]:
    axis = attributes["axis"] % len(x.shape)
    picked = indices.shape[attributes["group_size"] > 1 :]
    return [Type(x.element, (*x.shape[:axis], *picked, *x.shape[axis + 1 :]))]


def _beam_search(attributes: dict, scores: Any, lengths: Type) -> list[Type]:
    paths = (scores.shape[1], attributes["top_paths"])
    labels = Type(TensorProto.UINT32, (*paths, scores.shape[0]))
    return [Type(scores.element, paths), Type(TensorProto.UINT32, paths), labels]


# Each rule takes the attributes and the input types. An op without a rule keeps the type of its first input.
_GRAPHCORE_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("Atan2", "Fmod", "Remainder", "ScaledAdd"), _broadcast),
    **dict.fromkeys(("BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseXnor"), _broadcast),
    "L1": lambda a, x: _loss(a, x.element, x.shape),
    "IdentityLoss": lambda a, x: _loss(a, x.element, x.shape),
    "Nll": lambda a, x, labels: _loss(a, x.element, labels.shape),
    "Ctc": lambda a, x, *rest: _loss(a, a.get("outDataType", x.element), x.shape[1:2]),
    "CtcBeamSearchDecoder": _beam_search,
    "Init": lambda a: [Type(a["data_type"], tuple(a.get("shape", ())))],
    "DynamicSlice": lambda a, x, index, *like: like or [_resized(x, dict(zip(a["axes"], a["sizes"], strict=True)))],
    "ScatterReduce": lambda a, x, index, *initial: initial or [_resized(x, {a["axis"]: a["axis_size"]})],
    "GroupNormalization": lambda a, x, *rest: [x, *2 * [Type(x.element, (x.shape[0] * a["num_groups"],))]],
    "BatchNormalization": lambda a, x, scale, *rest: [x, *4 * [scale]],
    "LSTM": _lstm,
    "Subsample": lambda a, x: [_resized(x, {i: -(-x.shape[i] // step) for i, step in enumerate(a["strides"])})],
    "Slice": _slice,
    "DepthToSpace": _depth_to_space,
    "Sort": lambda a, x: _with_indices(x),
    "ReduceMedian": _median,
    "Bucketize": lambda a, x, boundaries: [Type(TensorProto.INT32, x.shape)],
    "SequenceSlice": lambda a, source, destination, *rest: [destination],
    **dict.fromkeys(("PackedDataBlock", "ReplicatedReduceScatter", "ReplicatedAllGather"), lambda a, *inputs: []),
    "GroupedGather": _grouped_gather,
    "NormalizeImage": lambda a, x, offsets, scales: [Type(offsets.element, (*x.shape[:-1], 4))],
    "SplineBasis": lambda a, x, *rest: _with_indices(_resized(x, {1: (a["degree"] + 1) ** x.shape[1]})),
    "SplineWeighting": lambda a, x, weight, *rest: [_resized(x, {1: weight.shape[2]})],
}
