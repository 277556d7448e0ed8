"""The model that `modelToHost` writes: the script's own, with the weights as they are now."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import external_data_helper, numpy_helper

from popart import model_files
from popart.exceptions import popart_exception
from popart.model_files import Place
from popart.shapes import Type


class SavedModel:
    """Tensors that `saveInitializersExternally` moved to a file go back to their places in it, as in PopART."""

    def __init__(self, model: onnx.ModelProto, places: Mapping[str, Place]) -> None:
        self._model = model
        self._as_given = onnx.GraphProto(node=model.graph.node, input=model.graph.input)
        self._places = dict(places)

    def move_external_tensors(self, source: str, destination: str) -> None:
        old, new = Path(source).absolute(), Path(destination).absolute()
        if not (moved := {name: place for name, place in self._places.items() if place.path == old}):
            raise popart_exception(f"No ONNX model initializers have external location set to '{source}'")
        if new.exists():
            raise popart_exception(f"Filename '{destination}' already exists. Choose a new one.")
        model_files.make_folder(new.parent)
        model_files.write_whole(new, _content(old))
        self._places |= {name: place._replace(path=new) for name, place in moved.items()}

    def write(self, filename: str, values: Mapping[str, np.ndarray], weight_of: Mapping[str, str]) -> None:
        """`weight_of` gives the weight of each tensor of optimiser state, which is stored where that is."""
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        graph = model.graph
        graph.ClearField("node")
        graph.ClearField("input")
        graph.MergeFrom(self._as_given)
        tensors = {tensor.name: tensor for tensor in graph.initializer}
        for name, value in values.items():
            if name not in tensors:
                tensors[name] = graph.initializer.add()
                graph.input.append(Type.of_array(value).value_info(name))
            tensors[name].CopyFrom(model_files.tensor_proto(value, name))

        by_file = defaultdict(list)
        for name, tensor in tensors.items():
            if place := self._places.get(name) or self._places.get(weight_of.get(name, "")):
                by_file[place.path].append(tensor)
        model_files.make_folder(Path(filename).parent)
        for path, members in by_file.items():
            self._store(path, members)
        model_files.write_whole(filename, model.SerializeToString())

    def _store(self, path: Path, tensors: list[onnx.TensorProto]) -> None:
        content, places = bytearray(_content(path)), {}
        for tensor in tensors:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor), tensor.name))
            place = places[tensor.name] = self._places.get(tensor.name, Place(path, len(content)))
            content[place.offset : place.offset + len(tensor.raw_data)] = tensor.raw_data
            external_data_helper.set_external_data(tensor, str(path), place.offset, len(tensor.raw_data))
            tensor.ClearField("raw_data")
        model_files.write_whole(path, bytes(content))
        self._places |= places


def _content(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise popart_exception(f"Failed to open file {path}: {error.strerror}.") from error
