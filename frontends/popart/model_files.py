"""Reading and writing ONNX models, whose weights may lie in files of their own."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper, numpy_helper

from ipusim.files import replacing
from popart.exceptions import errors_as, popart_exception

ModelSource = bytes | str | os.PathLike[str]

_LARGEST_LISTED = 1 << 18


class Place(NamedTuple):
    """Where in a file of its own a tensor lies."""

    path: Path
    offset: int


def load_model(source: ModelSource) -> onnx.ModelProto:
    """Takes serialised bytes or a file name."""
    return load_with_places(source)[0]


def load_with_places(source: ModelSource) -> tuple[onnx.ModelProto, dict[str, Place]]:
    """Also gives the places of the tensors that `saveInitializersExternally` has stored."""
    if not isinstance(source, bytes | str | os.PathLike):
        raise popart_exception(f"A model is ONNX bytes or a file name, not a {type(source).__name__}.")
    origin = "the given bytes" if isinstance(source, bytes) else f"'{source}'"
    try:
        model = onnx.load_model_from_string(source if isinstance(source, bytes) else Path(source).read_bytes())
    except (OSError, ValueError, DecodeError) as error:
        raise popart_exception(f"Failed to parse ModelProto from {origin}: {error}") from error
    if not model.HasField("graph"):
        raise popart_exception(f"Failed to parse ModelProto from {origin}: it holds no graph.")
    return model, _load_external_weights(model, source)


def _load_external_weights(model: onnx.ModelProto, source: ModelSource) -> dict[str, Place]:
    folder, places = Path() if isinstance(source, bytes) else Path(source).parent, {}
    for tensor in model.graph.initializer:
        if not external_data_helper.uses_external_data(tensor):
            continue
        entry = next(entry for entry in tensor.external_data if entry.key == "location")
        location, base = Path(entry.value), folder
        if location.is_absolute():  # PopART writes these, and ONNX's loader takes only relative ones.
            entry.value, base = location.name, location.parent
        try:
            if location.is_absolute() or isinstance(source, bytes):  # The data beside a model's file is left alone.
                places[tensor.name] = Place(
                    location.absolute(), external_data_helper.ExternalDataInfo(tensor).offset or 0
                )
            external_data_helper.load_external_data_for_tensor(tensor, str(base))
        except (OSError, ValueError, onnx.checker.ValidationError) as error:
            raise popart_exception(f"Cannot read tensor '{tensor.name}' from '{location}': {error}") from error
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")
    return places


def tensor_proto(array: np.ndarray, name: str) -> onnx.TensorProto:
    """Scripts read floats from `float_data`, where PopART puts them. Filling it is too slow for large tensors."""
    if array.dtype == np.float32 and 0 < array.size <= _LARGEST_LISTED:
        values = array.ravel().tolist()
        return onnx.TensorProto(name=name, data_type=onnx.TensorProto.FLOAT, dims=array.shape, float_data=values)
    return numpy_helper.from_array(array, name)


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise popart_exception(f"Cannot make the folder '{path}': {error.strerror}.") from error


def write_whole(filename: str | os.PathLike[str], content: bytes) -> None:
    """A failed write leaves the earlier file as it was."""
    with errors_as(), replacing(filename) as file:
        file.write(content)


def find_initializers(graph: onnx.GraphProto, ids: Iterable[str]) -> list[onnx.TensorProto]:
    by_name, ids = {tensor.name: tensor for tensor in graph.initializer}, list(ids)
    for name in ids:
        if name not in by_name:
            raise popart_exception(f"Tensor '{name}' is not an initializer of the model")
    return [by_name[name] for name in ids]


def save_initializers_externally(graph: onnx.GraphProto, ids: Iterable[str], filename: str) -> None:
    """Moves the values of these initialisers to the end of the file."""
    tensors = find_initializers(graph, ids)
    for tensor in tensors:
        if external_data_helper.uses_external_data(tensor):
            raise popart_exception(f"Tensor '{tensor.name}' already has an external data_location")
    try:
        with Path(filename).open("ab") as file:
            for tensor in tensors:
                tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor), tensor.name))
                offset, length = file.tell(), file.write(tensor.raw_data)
                external_data_helper.set_external_data(tensor, str(filename), offset, length)
                tensor.ClearField("raw_data")
    except OSError as error:
        raise popart_exception(f"Failed to open file {filename}: {error.strerror}.") from error


def opset_of(model: onnx.ModelProto) -> int | None:
    return next((opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx")), None)


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.type == onnx.AttributeProto.GRAPH]


def all_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for subgraph in subgraphs(node):
            yield from all_graphs(subgraph)


def all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    return (node for each in all_graphs(graph) for node in each.node)


def names_read(graph: onnx.GraphProto) -> set[str]:
    """Every tensor that the graph or one of its subgraphs consumes or returns."""
    returned = {value.name for each in all_graphs(graph) for value in each.output}
    return returned.union(*(node.input for node in all_nodes(graph)))


def attributes_of(node: onnx.NodeProto) -> dict:
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
