"""`builder.aiOnnx`: one method for each op of an ONNX opset, generated from ONNX's schemas."""

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import defs, helper

from ipucompiler import limits
from popart.exceptions import popart_exception
from popart.graph_draft import GraphDraft, check_inputs
from popart.tensor_info import onnx_type, spaced

OPSETS = range(6, 12)
_KEYWORDS = ("And", "Or", "Not", "Xor", "If")
_NAME_ALIASES = ("debugPrefix", "debugName", "name")
_WINDOWED = ("Conv", "AveragePool", "MaxPool")

_AttrType = defs.OpSchema.AttrType
_CONVERT: dict[Any, Callable[[Any], Any]] = {
    _AttrType.INT: lambda value: int(value) if isinstance(value, np.bool_) else operator.index(value),
    _AttrType.FLOAT: float,
    _AttrType.STRING: str,
    _AttrType.TENSOR: np.asarray,
    _AttrType.INTS: lambda values: [operator.index(value) for value in values],
    _AttrType.FLOATS: lambda values: [float(value) for value in values],
    _AttrType.STRINGS: list,
}


@functools.cache
def _op_types() -> dict[str, str]:
    names = (schema.name for schema in defs.get_all_schemas() if not schema.domain)
    return {f"logical_{name.lower()}" if name in _KEYWORDS else name.lower(): name for name in names}


@functools.cache
def schemas(version: int) -> dict[str, defs.OpSchema]:
    """The ops of an opset, by the name of their method."""
    return {method: defs.get_schema(op, version) for method, op in _op_types().items() if defs.has(op, version)}


def _signature(schema: defs.OpSchema) -> inspect.Signature:
    """args, num_outputs, the required attributes, the optional ones, debugContext; attributes alphabetically."""
    required = ["args"] * (schema.max_input > 0) + ["num_outputs"] * (schema.min_output != schema.max_output)
    optional: dict[str, Any] = {}
    for name, attribute in sorted(schema.attributes.items()):
        if attribute.required:
            required.append(name)
        elif name != "auto_pad":
            has_default = attribute.default_value.type != 0
            default = helper.get_attribute_value(attribute.default_value) if has_default else None
            optional[name] = default.decode() if isinstance(default, bytes) else default
    if schema.name == "Constant" and "sparse_value" in optional:
        required, optional = ["value"], {"is_value_sparse": False}
    parameter = functools.partial(inspect.Parameter, kind=inspect.Parameter.POSITIONAL_OR_KEYWORD)
    with_defaults = (parameter(name, default=default) for name, default in (optional | {"debugContext": ""}).items())
    return inspect.Signature([*map(parameter, required), *with_defaults])


class AiOnnx:
    def __init__(self, draft: GraphDraft, version: int) -> None:
        self._draft = draft
        self.version = version

    def __dir__(self) -> list[str]:
        return list(schemas(self.version))

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if method.startswith("_") or method not in schemas(self.version):
            raise AttributeError(f"This ai.onnx opset has no op '{method}'. Builder(opsets=...) selects another.")
        schema = schemas(self.version)[method]
        signature = _signature(schema)

        def add(*args: Any, **keywords: Any) -> Any:
            keywords = {"debugContext" if key in _NAME_ALIASES else key: value for key, value in keywords.items()}
            try:
                given = signature.bind(*args, **keywords).arguments
                inputs, name = given.pop("args", []), given.pop("debugContext", "")
                check_inputs(
                    f"ai.onnx.{schema.name}:{schema.since_version}", inputs, schema.min_input, schema.max_input
                )
                output_count = operator.index(given.pop("num_outputs", schema.max_output))
                attributes = self._attributes(schema, given, len(inputs))
            except (TypeError, ValueError) as error:
                raise TypeError(f"{method}(): incompatible function arguments. It takes {signature}.") from error
            if not schema.min_output <= output_count <= min(schema.max_output, limits.OPS):
                raise popart_exception(f"{method} has invalid number of outputs {output_count}.")
            self._verify(schema.name, inputs, attributes)
            if schema.name.startswith("Reduce") and attributes.get("axes") == []:
                # To PopART no axes means none, and to ONNX all. Reducing over a new axis of size 1 says the former.
                inputs, attributes = [self.unsqueeze(inputs, [0])], {"axes": [0], "keepdims": 0}
            outputs = self._draft.add_node(schema.name, inputs, attributes, output_count, name)
            return outputs if schema.max_output > 1 else outputs[0]

        add.__name__, add.__signature__ = method, signature  # type: ignore[attr-defined]
        setattr(self, method, add)
        return add

    @staticmethod
    def _attributes(schema: defs.OpSchema, given: dict[str, Any], input_count: int) -> dict[str, Any]:
        if given.pop("is_value_sparse", False):
            raise popart_exception("Sparse constants are not supported: pass a dense array.")
        if schema.name == "Cast":
            return {"to": onnx_type(given["to"])}
        attributes = {}
        for name, value in given.items():
            kind = schema.attributes[name].type
            if kind == _AttrType.GRAPH:
                attributes[name] = subgraph_of(value, 0 if schema.name == "If" else input_count)
            elif value is not None:
                attributes[name] = _CONVERT[kind](value)
        return attributes

    def _verify(self, op_type: str, inputs: list[str], attributes: dict[str, Any]) -> None:
        """The few checks that PopART makes at once; all others wait for the session."""
        shape = self._draft.scope.shape(inputs[0]) if inputs else None
        if shape is None:
            return
        if op_type == "Pad" and len(pads := attributes.get("pads", 2 * shape)) != 2 * len(shape):
            raise popart_exception(
                f"Padding vector (length {len(pads)}) doesn't contain 2 entries per input dimension {len(shape)}"
            )
        if op_type not in _WINDOWED:
            return
        rank = len(shape) - 2
        if rank < 1:
            raise popart_exception(f"Input tensor '{inputs[0]}' has no spatial dimensions")
        if (pads := attributes.get("pads")) and len(pads) != 2 * rank:
            raise popart_exception(
                f"Padding vector (length {len(pads)}) doesn't have 2 values for each spatial dimension {rank}"
            )
        for name in ("strides", "dilations"):
            if (values := attributes.get(name)) and len(values) != rank:
                raise popart_exception(f"Length of {name} vector {len(values)} != number of spatial dimensions {rank}")
        weights = self._draft.scope.shape(inputs[1]) if op_type == "Conv" else None
        if weights and (kernel := attributes.get("kernel_shape")) and tuple(kernel) != weights[2:]:
            raise popart_exception(
                f"kernel_shape, {spaced(kernel)}, does not match inferred shape from weight input '{inputs[1]}', "
                f"{spaced(weights[2:])}"
            )


def subgraph_of(builder: Any, argument_count: int) -> Any:
    if not isinstance(getattr(builder, "draft", None), GraphDraft):
        raise TypeError(f"A graph is passed as the Builder from createSubgraphBuilder(), not as {builder!r}.")
    return builder.draft.as_subgraph(argument_count)
