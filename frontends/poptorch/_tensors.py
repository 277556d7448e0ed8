"""Tensors on their way between torch and the device, which has no 64-bit types."""

import numpy as np
import torch

from poptorch.errors import Error

_DEVICE_TYPES = (
    *(torch.float32, torch.float16, torch.bool),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8),
)


def traced_type(dtype: torch.dtype) -> torch.dtype:
    """Doubles become floats. Longs stay, as torch wants them for indices; the compiler counts them as 4 bytes."""
    return torch.float32 if dtype == torch.float64 else dtype


def check_supported(name: str, tensor: torch.Tensor) -> None:
    if traced_type(tensor.dtype) not in _DEVICE_TYPES:
        raise Error(f"Unsupported tensor type {tensor.dtype} for '{name}': convert it to float, half or an integer.")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise Error(f"'{name}' is a sparse or nested tensor, which is not supported: convert it to a dense one.")
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise Error(f"'{name}' holds no values yet. Load the model's weights, or run a lazy module once on the CPU.")


def to_array(tensor: torch.Tensor) -> np.ndarray:
    """Shares the tensor's memory where it can."""
    return tensor.detach().to(traced_type(tensor.dtype)).numpy(force=True)


def to_tensor(array: np.ndarray) -> torch.Tensor:
    """A copy, in the 32-bit type that PopTorch would return."""
    if array.dtype == np.int64:
        narrow = array.astype(np.int32, order="C")
        if not np.array_equal(narrow, array):
            raise Error("An output holds integers beyond 32 bits, which the device lacks. Return it as float.")
        return torch.from_numpy(narrow)
    return torch.from_numpy(np.array(array, np.float32 if array.dtype == np.float64 else None, order="C"))
