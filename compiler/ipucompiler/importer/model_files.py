"""Opens a model without reading the weights that it keeps in other files."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from ipucompiler import limits
from ipucompiler.errors import Error
from ipucompiler.formats import held_as
from ipucompiler.importer import structure

ModelSource = str | PathLike[str] | bytes | onnx.ModelProto

_MAPPED_FILE_BYTES = 2**30
"""Larger data files are mapped. Smaller ones are read, so that nothing is harmed if they are later overwritten."""


@dataclass(frozen=True)
class Model:
    name: str
    proto: onnx.ModelProto
    folder: Path = Path()
    generated: Mapping[str, Callable[[], np.ndarray]] = field(default_factory=dict)
    """Makers of the initialisers that carry no data."""
    default_dims: Mapping[str, int] = field(default_factory=dict)
    file: Path | None = None
    _mapped: dict[Path, np.ndarray] = field(default_factory=dict, compare=False, repr=False)

    def loader(self, stored: onnx.TensorProto) -> Callable[[], np.ndarray]:
        if stored.name in self.generated:
            return self.generated[stored.name]
        path = self._external_path(stored) if uses_external_data(stored) else None

        def load() -> np.ndarray:
            try:
                array = self._read_external(stored, path) if path else onnx.numpy_helper.to_array(stored)
            except (OSError, ValueError, TypeError) as failure:
                raise Error(f"{self.name}: cannot read the data of {stored.name!r}: {failure}") from None
            return array.astype(held_as(array.dtype), copy=False)

        return load

    def _external_path(self, stored: onnx.TensorProto) -> Path:
        try:
            location = ExternalDataInfo(stored).location
            path = (self.folder / location).resolve()
        except (OSError, ValueError, RuntimeError) as failure:
            raise Error(f"{self.name}: cannot find the external data of {stored.name!r}: {failure}") from None
        # In a model hub's cache, the model and its data are both links into one other folder.
        folders = [self.folder.resolve(), *([self.file.resolve().parent] if self.file else [])]
        if ".." in Path(location).parts or Path(location).is_absolute():
            folders = folders[:1]
        if not any(map(path.is_relative_to, folders)):
            raise Error(
                f"{self.name}: the external data of {stored.name!r} lies outside the model's folder: {location!r}."
            )
        return path

    def _read_external(self, stored: onnx.TensorProto, path: Path) -> np.ndarray:
        where, dtype = ExternalDataInfo(stored), dtype_of(stored.data_type, stored.name)
        offset, file_bytes = where.offset or 0, path.stat().st_size
        length = min(file_bytes if where.length is None else where.length, max(file_bytes - offset, 0))
        if file_bytes < _MAPPED_FILE_BYTES:
            raw = np.fromfile(path, np.uint8, length, offset=offset)
        else:
            if path not in self._mapped:
                self._mapped[path] = np.asarray(np.memmap(path, np.uint8, "r"))
            raw = self._mapped[path][offset : offset + length]
        if dtype.kind in "biu" or (dtype.itemsize > 1 and raw.size % dtype.itemsize == 0):
            # BLAS takes only aligned arrays.
            return np.require(raw.view(dtype).reshape(tuple(stored.dims)), requirements="A")
        packed = onnx.TensorProto(data_type=stored.data_type, dims=stored.dims, raw_data=raw.tobytes())
        return onnx.numpy_helper.to_array(packed)


def open_model(source: ModelSource) -> Model:
    if isinstance(source, onnx.ModelProto):
        if not source.HasField("graph"):
            raise Error("the model is empty: it has no graph.")
        model = Model(source.graph.name or "model", source)
    elif isinstance(source, bytes):
        proto = _parse(source, "the model")
        model = Model(proto.graph.name or "model", proto)
    elif isinstance(source, str | PathLike):
        path = Path(source)
        try:
            model = Model(path.name, _parse(path.read_bytes(), str(path)), path.absolute().parent, file=path.absolute())
        except (OSError, ValueError) as failure:
            raise Error(f"cannot read the model {path}: {getattr(failure, 'strerror', failure)}.") from None
    else:
        raise Error(f"a model is a path, bytes, an onnx.ModelProto or a built-in name, not a {type(source).__name__}.")
    if (nodes := len(model.proto.graph.node)) > limits.OPS:
        raise Error(f"{model.name} has {nodes:,} nodes, past the limit of {limits.OPS:,} ops.")
    # Protobuf hands out bytes for a string that it cannot decode.
    for damaged in (name for name in structure.all_names(model.proto) if isinstance(name, bytes)):
        raise Error(f"{model.name} is damaged: the name {damaged!r} is not UTF-8 text, as ONNX requires.")
    return model


def _parse(data: bytes, name: str) -> onnx.ModelProto:
    if not data:
        raise Error(f"{name} is empty.")
    try:
        proto = onnx.load_model_from_string(data)
    except DecodeError:
        proto = onnx.ModelProto()
    # The opsets are stored after the graph, so a file that was cut between two fields lacks them.
    if not (proto.HasField("graph") and proto.opset_import):
        raise Error(f"{name} is not an ONNX model, or is truncated.")
    return proto


def dtype_of(element_type: int, what: str) -> np.dtype:
    if element_type not in onnx.helper.get_all_tensor_dtypes():
        raise Error(f"{what} has no known element type (it is given as {element_type}).")
    dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(element_type))
    if dtype.kind in "Oc":
        raise Error(
            f"{what} is a {onnx.TensorProto.DataType.Name(element_type).lower()} tensor, which a tile cannot hold."
        )
    return dtype
