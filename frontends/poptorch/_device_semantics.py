"""Where PopTorch differs from plain torch: the "ipu" device, mixed float types, 32-bit indices and the like."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import is_fake
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from poptorch._tracing import GRAPHCORE_DOMAIN, emit
from poptorch.errors import Error, require
from poptorch.ops import dynamic_slice


def functions_named(names: str) -> set[Any]:
    return {
        getattr(owner, name) for name in names.split() for owner in (torch, F, torch.Tensor) if hasattr(owner, name)
    }


_IN_PLACE = re.compile(r"(?!requires_grad)[a-z]\w*_|__i(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor)__")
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


class DeviceSemantics(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        args, kwargs = list(args), dict(kwargs or {})
        if "device" in kwargs:
            kwargs["device"] = _on_host(kwargs["device"])
        if func in _REPLACEMENTS:
            return _REPLACEMENTS[func](*args, **kwargs)
        if _IN_PLACE.fullmatch(getattr(func, "__name__", "")) and args:
            _require_writable(args[0])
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


def _ctc_loss(
    log_probs: torch.Tensor,
    targets: torch.Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> torch.Tensor:
    """torch reads the lengths on the host, so its own version cannot be captured."""
    require(log_probs.dim() == 3 and targets.dim() == 2, "ctc_loss needs a batch, with padded targets of rank 2.")
    lengths = [torch.as_tensor(given) for given in (input_lengths, target_lengths)]
    attributes = {"blank": blank, "reduction": "None", "zeroInfinity": int(zero_infinity)}
    losses = emit(GRAPHCORE_DOMAIN, "Ctc", [log_probs, targets, *lengths], [log_probs[0, :, 0]], attributes)[0]
    if reduction == "mean":
        return (losses / lengths[1].clamp_min(1)).mean()
    return losses.sum() if reduction == "sum" else losses


def _one_hot(tensor: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    require(num_classes != -1, "OneHot num classes must be specified and must be constant.")
    return F.one_hot(tensor.long(), num_classes)


def _bincount(input: torch.Tensor, weights: torch.Tensor | None = None, minlength: int = 0) -> torch.Tensor:
    require(minlength > 0, "bincount needs a minlength above every value, since that is the size of its result.")
    weights = torch.ones_like(input, dtype=torch.int64) if weights is None else weights
    return weights.new_zeros(minlength).scatter_add(0, input.long(), weights)


def _set_grad_enabled(enabled: bool) -> None:
    """Unseen by the exporter, which would move the ops under `no_grad` away from their annotations."""
    with torch._C.DisableTorchFunction():
        torch._C._set_grad_enabled(enabled)


def _narrow(input: torch.Tensor, dim: int, start: Any, length: int) -> torch.Tensor:
    if not isinstance(start, torch.Tensor):
        return input.narrow(dim, start, length)
    return dynamic_slice(input, dim, torch.where(start < 0, start + input.shape[dim], start), length)


def _set_item(target: torch.Tensor, index: Any, value: Any) -> None:
    """torch would read an index tensor of rank 0 on the host, so it gets rank 1."""
    _require_writable(target)
    parts = index if isinstance(index, tuple) else (index,)
    is_scalar = [isinstance(part, torch.Tensor) and not part.dim() and part.dtype != torch.bool for part in parts]
    if any(is_scalar):
        index = tuple(part.view(1) if scalar else part for part, scalar in zip(parts, is_scalar, strict=True))
        if isinstance(value, torch.Tensor) and value.dim():
            window = target[tuple(0 if scalar else part for part, scalar in zip(parts, is_scalar, strict=True))]
            value = torch.empty_like(window).copy_(value).reshape(target[index].shape)
    target[index] = value


def _require_writable(target: Any) -> None:
    """A tensor with real values is a constant of the graph, and a write would change the user's own copy."""
    if isinstance(target, torch.Tensor) and not is_fake(target):
        raise Error("forward changes a tensor that is not an input or a buffer. Register it with register_buffer.")


_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    F.ctc_loss: _ctc_loss,
    F.one_hot: _one_hot,
    torch.Tensor.__setitem__: _set_item,
    torch.Tensor.data.__get__: torch.Tensor.detach,  # type: ignore[attr-defined]
    torch._C._set_grad_enabled: _set_grad_enabled,
    **dict.fromkeys(functions_named("bincount"), _bincount),
    **dict.fromkeys(functions_named("narrow"), _narrow),
    **dict.fromkeys(functions_named("ipu"), lambda tensor, *placement: tensor),
}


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
