"""Finds everything in a model that cannot be compiled, so that one error can list it all."""

from collections.abc import Container
from itertools import chain

import onnx

from ipucompiler.errors import Error
from ipucompiler.importer.nodes import converters, domain_of
from ipucompiler.importer.schemas import has_reference_kernel, schema_of, takes_tensors
from ipucompiler.importer.structure import all_nodes, node_name

OLDEST_OPSET = 6

_HOST_WORK = ("ImageDecoder", "Gradient")
"""One decodes a file of unknown size, and the other differentiates the graph around it, as `train=` does."""

NATIVE, FUNCTION, REFERENCE = "native", "function", "reference"


def route(domain: str, op_type: str, opset: int) -> str | None:
    """How an op is compiled: by its own converter, through its function body, with the reference kernel, or not."""
    if (domain, op_type) in converters():
        return NATIVE
    schema = schema_of(domain, op_type, opset)
    if schema is None or not takes_tensors(schema) or op_type in _HOST_WORK:
        return None
    if schema.all_function_opset_versions:  # type: ignore[attr-defined]
        return FUNCTION
    return REFERENCE if has_reference_kernel(schema) else None


def opsets_of(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {domain_of(entry.domain): entry.version for entry in owner.opset_import}


def check_supported(model: onnx.ModelProto) -> None:
    opsets = opsets_of(model)
    if opsets.get("", OLDEST_OPSET) < OLDEST_OPSET and any(
        _has_changed(x, opsets[""]) for x in all_nodes(model.graph.node)
    ):
        raise Error(f"the model uses opset {opsets['']}. Convert it to {OLDEST_OPSET + 1} or later.")
    usable = {(domain_of(function.domain), function.name): True for function in model.functions}
    strings = {value.name for value in model.graph.input if value.type.tensor_type.elem_type == onnx.TensorProto.STRING}
    strings |= {stored.name for stored in model.graph.initializer if stored.data_type == onnx.TensorProto.STRING}
    refused: dict[str, str] = {}
    for node in all_nodes(chain(model.graph.node, *(function.node for function in model.functions))):
        key = domain, op_type = domain_of(node.domain), node.op_type
        if key not in usable:
            usable[key] = bool(route(domain, op_type, opsets.get(domain, 1)))
        on_strings = _uses_strings(node, strings)
        if on_strings or not usable[key]:
            reason = ", on a string tensor" * on_strings
            refused.setdefault(f"{domain}.{op_type}".lstrip("."), f"node {node_name(node)!r}{reason}")
    if refused:
        listed = ", ".join(f"{op_type} ({where})" for op_type, where in refused.items())
        raise Error(f"the model has ops that ipusim does not know, or that a tile cannot run: {listed}.")


def _has_changed(node: onnx.NodeProto, opset: int) -> bool:
    then, since = (schema_of(domain_of(node.domain), node.op_type, version) for version in (opset, OLDEST_OPSET))
    return (then and then.since_version) != (since and since.since_version)


def _uses_strings(node: onnx.NodeProto, strings: Container[str]) -> bool:
    casts_to = [given.i for given in node.attribute if given.name == "to"] if node.op_type == "Cast" else []
    holds = [given.t.data_type for given in node.attribute if given.name == "value"]
    return onnx.TensorProto.STRING in casts_to + holds or any(name in strings for name in node.input)
