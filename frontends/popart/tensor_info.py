"""The type and shape of a tensor, and the three spellings of a type: PopART's, NumPy's and ONNX's."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from popart.enums import DataType
from popart.exceptions import popart_exception

_ONNX_NAMES = {DataType.FLOAT8_143: "FLOAT8E4M3FNUZ", DataType.FLOAT8_152: "FLOAT8E5M2FNUZ"}
_ONNX_TYPES: dict[DataType, int] = {kind: getattr(TensorProto, _ONNX_NAMES.get(kind, kind.name)) for kind in DataType}
_FROM_ONNX = {code: kind for kind, code in _ONNX_TYPES.items()}
_FROM_NUMPY = {helper.tensor_dtype_to_np_dtype(code): kind for code, kind in _FROM_ONNX.items() if code}


def data_type_of(spelling: Any) -> DataType:
    """Takes a DataType, its name ("FLOAT"), or anything that NumPy reads as a dtype ("float32")."""
    if isinstance(spelling, DataType):
        return spelling
    if isinstance(spelling, str) and spelling in DataType.__members__:
        return DataType[spelling]
    try:
        return _FROM_NUMPY[np.dtype(spelling)]
    except (TypeError, KeyError):
        names = ", ".join(DataType.__members__)
        raise popart_exception(f"Unrecognised data type '{spelling}'. Choose from {names}.") from None


def data_type_from_onnx(code: int) -> DataType:
    if code not in _FROM_ONNX:
        raise popart_exception(f"PopART has no data type for ONNX's element type {code}.")
    return _FROM_ONNX[code]


def onnx_type(spelling: Any) -> int:
    return _ONNX_TYPES[data_type_of(spelling)]


def numpy_type(spelling: Any) -> np.dtype:
    return helper.tensor_dtype_to_np_dtype(onnx_type(spelling))


def spaced(shape: Iterable[int]) -> str:
    """A shape as PopART prints it: [2 3]."""
    return f"[{' '.join(map(str, shape))}]"


class TensorInfo:
    """`TensorInfo(dataType, shape)` or `TensorInfo(array)`."""

    def __init__(self, dataType: Any, shape: Iterable[int] | None = None) -> None:
        if shape is None:
            if not isinstance(dataType, np.ndarray | np.generic):
                raise popart_exception(f"TensorInfo takes an array, or a type and a shape, not only {dataType!r}.")
            dataType, shape = dataType.dtype, dataType.shape
        self._type = data_type_of(dataType)
        self._shape = [int(size) for size in shape]

    def shape(self) -> list[int]:
        return list(self._shape)

    def dataType(self) -> DataType:
        return self._type

    def data_type(self) -> str:
        return self._type.name

    def data_type_lcase(self) -> str:
        return numpy_type(self._type).name

    def rank(self) -> int:
        return len(self._shape)

    def dim(self, index: int) -> int:
        if not 0 <= index < self.rank():
            raise popart_exception(f"Invalid input dimension {index}, tensor of rank {self.rank()}")
        return self._shape[index]

    def nelms(self) -> int:
        return math.prod(self._shape)

    def nbytes(self) -> int:
        return self.nelms() * numpy_type(self._type).itemsize

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorInfo) and (self._type, self._shape) == (other._type, other._shape)

    def __repr__(self) -> str:
        return f"TensorInfo({self._type.name!r}, {self._shape})"


class InputShapeInfo:
    """Shapes for the inputs that a model leaves open."""

    def __init__(self) -> None:
        self.infos: dict[str, TensorInfo] = {}

    def add(self, tensorId: str, info: TensorInfo) -> None:
        self.infos[tensorId] = info

    def has(self, tensorId: str) -> bool:
        return tensorId in self.infos

    def get(self, tensorId: str) -> TensorInfo:
        if tensorId not in self.infos:
            raise popart_exception(f"No tensor '{tensorId}' in InputShapeInfo")
        return self.infos[tensorId]
