"""What ONNX's own definition of an op offers when ipusim has no converter: a function body, or a reference kernel."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx.defs import OpSchema

from ipucompiler import folding, host_memory
from ipucompiler.builder import Builder
from ipucompiler.graph import Shape, Tensor
from ipucompiler.importer.model_files import dtype_of
from ipucompiler.importer.nodes import Node, TensorList
from ipucompiler.ops.opaque import opaque

_BROKEN_RULE = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError)
_LONGEST_SETTING = 32
"""An input that sets a shape is no longer than this."""


def schema_of(domain: str, op_type: str, opset: int) -> OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, min(max(opset, 0), 2**31 - 1), domain)
    except onnx.defs.SchemaError:
        return None


def takes_tensors(schema: OpSchema) -> bool:
    """False for ops that are defined only on strings, maps or sequences."""
    return all(
        any(kind.startswith("tensor") and "string" not in kind for kind in parameter.types)
        for parameter in (*schema.inputs, *schema.outputs)
    )


def has_reference_kernel(schema: OpSchema) -> bool:
    from onnx.reference import ReferenceEvaluator

    try:
        ReferenceEvaluator(onnx.helper.make_node(schema.name, [], [], domain=schema.domain), _opsets(schema))
    except NotImplementedError:
        return False
    except (RuntimeError, TypeError, AttributeError, ValueError):
        pass  # It exists, and misses its attributes.
    return True


def _opsets(schema: OpSchema) -> dict[str, int]:
    return {"": onnx.defs.onnx_opset_version(), schema.domain: schema.since_version}


def completed(node: Node, schema: OpSchema) -> onnx.NodeProto:
    """The node with its own opset's defaults spelt out, a plain name for each tensor, and no annotations."""
    for name in node.attrs.keys() - schema.attributes.keys():
        if not name.startswith("_"):
            raise ValueError(f"opset {node.opset} gives it no attribute {name!r}")
    attributes = {name: known.default_value for name, known in schema.attributes.items() if known.default_value.name}
    attributes |= {given.name: given for given in node.proto.attribute if given.name in schema.attributes}
    return onnx.NodeProto(
        op_type=node.type,
        domain=node.domain,
        input=[f"in{at}" if tensor else "" for at, tensor in enumerate(node.slots)],
        output=[f"out{at}" if name else "" for at, name in enumerate(node.proto.output)],
        attribute=attributes.values(),
    )


def _type_of(tensor: Tensor | None) -> onnx.TypeProto:
    if isinstance(tensor, TensorList):
        return onnx.helper.make_sequence_type_proto(_type_of(next(iter(tensor.items), None)))
    if tensor is None:
        return onnx.TypeProto()
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(tensor.dtype), tensor.shape)


def function_body(node: Node, schema: Any) -> onnx.FunctionProto | None:
    """The op in terms of others. Some bodies depend on the node's attributes and input types."""
    versions = schema.all_function_opset_versions
    if not versions:
        return None
    version = max((version for version in versions if version <= node.opset), default=min(versions))
    if version in schema.function_opset_versions:
        body = schema.get_function_with_opset_version(version)
    else:
        types = [_type_of(tensor).SerializeToString() for tensor in node.slots]
        proto = completed(node, schema).SerializeToString()
        try:
            body = schema.get_context_dependent_function_with_opset_version(version, proto, types)
        except (*_BROKEN_RULE, RuntimeError) as failure:
            raise ValueError(str(failure)) from None
    return onnx.FunctionProto.FromString(body) if body else None


@dataclass(frozen=True)
class ReferenceKernel:
    op_type: str
    proto: onnx.NodeProto = field(repr=False)
    schema: OpSchema = field(repr=False)

    @cached_property
    def _evaluator(self) -> Any:
        from onnx.reference import ReferenceEvaluator

        return ReferenceEvaluator(self.proto, _opsets(self.schema))

    def __call__(self, *arrays: np.ndarray) -> Sequence[np.ndarray]:
        feeds = dict(zip(filter(None, self.proto.input), arrays, strict=True))
        try:
            return self._evaluator.run(list(filter(None, self.proto.output)), feeds)
        except Exception as failure:  # The reference kernels raise all kinds.
            raise ValueError(f"onnx.reference cannot compute it: {failure}") from failure


def by_reference(b: Builder, node: Node, schema: OpSchema) -> list[Tensor | None]:
    kernel = ReferenceKernel(node.type, completed(node, schema), schema)
    results = iter(opaque(b, kernel, node.inputs, _result_types(node, kernel)))
    return [next(results) if name else None for name in node.proto.output]


def _result_types(node: Node, kernel: ReferenceKernel) -> list[tuple[Shape, np.dtype]]:
    """Values are asked for only if shapes do not suffice, since one that is not a constant specialises the program."""
    tensors = dict(zip(filter(None, kernel.proto.input), node.inputs, strict=True))
    small = {name: x for name, x in tensors.items() if x.rank <= 1 and x.size <= _LONGEST_SETTING}
    constants = {name: x for name, x in small.items() if folding.is_constant(x)}
    integers = {name: x for name, x in small.items() if x.dtype.kind in "iu"}
    for settings in (constants, constants | integers):
        values = {
            name: onnx.numpy_helper.from_array(node.importer.value(x).astype(x.dtype)) for name, x in settings.items()
        }
        try:
            types = {name: _type_of(x) for name, x in tensors.items()}
            inferred = onnx.shape_inference.infer_node_outputs(kernel.schema, kernel.proto, types, values)
        except (*_BROKEN_RULE, RuntimeError) as failure:
            raise ValueError(str(failure)) from None
        found = [inferred.get(name, onnx.TypeProto()).tensor_type for name in kernel.proto.output if name]
        if all(x.HasField("shape") and all(dim.HasField("dim_value") for dim in x.shape.dim) for x in found):
            what = f"a result of {node.importer.builder.origin}"
            return [(tuple(dim.dim_value for dim in x.shape.dim), dtype_of(x.elem_type, what)) for x in found]
    # The op has no full shape rule, so try it once. Every run checks that the shapes still hold.
    host_memory.require(tensors.values(), f"finding the shapes of {node.importer.builder.origin}")
    trial = [
        node.importer.value(x).astype(x.dtype) if name in settings else np.zeros(x.shape, x.dtype)
        for name, x in tensors.items()
    ]
    with np.errstate(all="ignore"):
        return [(result.shape, result.dtype) for result in kernel(*trial)]
