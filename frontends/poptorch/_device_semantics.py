"""Where PopTorch differs from plain torch: the "ipu" device, mixed float types, 32-bit indices and the like."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from poptorch._substitutes import SUBSTITUTES, functions_named, require_writable

_IN_PLACE = re.compile(r"(?!requires_grad)[a-z]\w*_|__(setitem|i(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor))__")
_PROMOTING = functions_named(
    "linear bilinear matmul __matmul__ mm bmm mv dot addmm baddbmm addmv einsum tensordot conv1d conv2d conv3d "
    "conv_transpose1d conv_transpose2d conv_transpose3d prelu lerp cross scaled_dot_product_attention "
    "binary_cross_entropy"
)
_INDEX_ARGUMENT: dict[Any, tuple[int, str]] = {
    function: argument
    for names, argument in {
        "nll_loss cross_entropy": (1, "target"),
        "take take_along_dim": (1, "indices"),
        "gather scatter scatter_ scatter_add scatter_add_ scatter_reduce scatter_reduce_ "
        "index_copy index_copy_ index_fill index_fill_": (2, "index"),
    }.items()
    for function in functions_named(names)
}


def is_in_place(func: Callable[..., Any]) -> bool:
    return bool(_IN_PLACE.fullmatch(getattr(func, "__name__", "")))


class DeviceSemantics(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        args, kwargs = list(args), dict(kwargs or {})
        if "device" in kwargs:
            kwargs["device"] = _on_host(kwargs["device"])
        if is_in_place(func) and args:
            require_writable(args[0])
        if func in SUBSTITUTES:
            return SUBSTITUTES[func](*args, **kwargs)
        if func is torch.Tensor.to:
            args = [_on_host(arg) for arg in args]
        elif func in _PROMOTING:
            args, kwargs = _promoted(args, kwargs)
        elif func in _INDEX_ARGUMENT:
            position, keyword = _INDEX_ARGUMENT[func]
            if position < len(args):
                args[position] = _as_index(args[position])
            elif keyword in kwargs:
                kwargs[keyword] = _as_index(kwargs[keyword])
        return func(*args, **kwargs)


def _on_host(device: Any) -> Any:
    return "cpu" if isinstance(device, str | torch.device) and str(device).startswith("ipu") else device


def _as_index(value: Any) -> Any:
    return value.long() if isinstance(value, torch.Tensor) and value.dtype == torch.int32 else value


def _promoted(*arguments: Any) -> Any:
    tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
    types = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
    if len(types) < 2:
        return arguments
    widest = functools.reduce(torch.promote_types, types)
    return tree_map_only(torch.Tensor, lambda t: t.to(widest) if t.is_floating_point() else t, arguments)
