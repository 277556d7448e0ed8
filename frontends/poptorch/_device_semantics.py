"""What PopTorch accepts and plain torch does not: the "ipu" device, mixed float types and 32-bit indices."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from poptorch._tracing import GRAPHCORE_DOMAIN, emit
from poptorch.errors import require


def _functions(names: str) -> set[Any]:
    return {
        getattr(owner, name) for name in names.split() for owner in (torch, F, torch.Tensor) if hasattr(owner, name)
    }


_TO_DEVICE = _functions("ipu")
_PROMOTING = _functions(
    "linear bilinear matmul __matmul__ mm bmm mv dot addmm baddbmm addmv einsum tensordot conv1d conv2d conv3d "
    "conv_transpose1d conv_transpose2d conv_transpose3d prelu lerp cross scaled_dot_product_attention "
    "binary_cross_entropy"
)
_INDEX_ARGUMENT: dict[Any, tuple[int, str]] = {
    function: argument
    for names, argument in {
        "nll_loss cross_entropy": (1, "target"),
        "one_hot": (0, "tensor"),
        "take take_along_dim": (1, "indices"),
        "gather scatter scatter_ scatter_add scatter_add_ scatter_reduce scatter_reduce_ "
        "index_copy index_copy_ index_fill index_fill_": (2, "index"),
    }.items()
    for function in _functions(names)
}


class DeviceSemantics(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        args, kwargs = list(args), dict(kwargs or {})
        if "device" in kwargs:
            kwargs["device"] = _on_host(kwargs["device"])
        if func is torch.Tensor.to:
            args = [_on_host(arg) for arg in args]
        elif func in _TO_DEVICE:
            return args[0]
        elif func is F.ctc_loss:
            return _ctc_loss(*args, **kwargs)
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
