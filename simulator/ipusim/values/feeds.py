"""Checks the arrays that users pass in."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ipucompiler.errors import Error, suggest
from ipucompiler.graph import Shape, Tensor


def checked_array(value: Any, tensor: Tensor, what: str, leading: Sequence[Shape]) -> np.ndarray:
    """`leading` lists the axes that may stand before the tensor's own. Lists and numbers take the tensor's type."""
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as failure:
        raise Error(f"{what} is not an array: {failure}") from None
    dtype = tensor.host_dtype
    if isinstance(value, list | tuple | int | float) and np.can_cast(array.dtype, dtype, "same_kind"):
        array = array.astype(dtype)
    if array.dtype.newbyteorder("=") != dtype and array.dtype != dtype:
        raise Error(f"{what} has type {array.dtype}, but {dtype} is expected.")
    shapes = [axes + tensor.shape for axes in leading]
    if array.shape not in shapes:
        raise Error(f"{what} has shape {array.shape}, but {' or '.join(map(str, shapes))} is expected.")
    return array


def micro_batches(
    given: Mapping[str, Any], inputs: Mapping[str, Tensor], per_replica: int, replicas: int
) -> tuple[dict[str, np.ndarray], Shape]:
    """The inputs as [micro-batch, replica, ...], and the leading axes that they came with."""
    if not isinstance(given, Mapping):
        raise Error(f"inputs are a dict from names to arrays, not a {type(given).__name__}. The names: {list(inputs)}.")
    for name in given:
        if name not in inputs:
            raise Error(f"the model has no input {name!r}. {suggest(str(name), inputs)} Its inputs: {list(inputs)}.")
    count = per_replica * replicas
    forms: list[Shape] = [(count,) if count > 1 else ()]
    forms += [(per_replica, replicas)] * (replicas > 1)
    arrays = {}
    for name, tensor in inputs.items():
        if name not in given:
            raise Error(
                f"input {name!r} is missing: {tensor.host_dtype} of shape {forms[0] + tensor.shape} is expected."
            )
        array = checked_array(given[name], tensor, f"input {name!r}", forms)
        forms = [array.shape[: array.ndim - tensor.rank]]
        arrays[name] = array.reshape(per_replica, replicas, *tensor.shape)
    return arrays, forms[0]
