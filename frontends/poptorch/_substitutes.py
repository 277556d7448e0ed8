"""torch functions that cannot be captured as they are, mostly because they read a tensor's value on the host."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import is_fake
from torch.utils._pytree import tree_leaves

from poptorch._tracing import GRAPHCORE_DOMAIN, emit
from poptorch.errors import Error, not_supported, require
from poptorch.ops import dynamic_slice


def functions_named(names: str) -> set[Any]:
    return {
        getattr(owner, name) for name in names.split() for owner in (torch, F, torch.Tensor) if hasattr(owner, name)
    }


def reduced(losses: torch.Tensor, reduction: str) -> torch.Tensor:
    return (torch.clone, torch.mean, torch.sum)[torch.nn._reduction.get_enum(reduction)](losses)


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
    if log_probs.dim() == 2:
        lengths = [torch.as_tensor(given).view(1) for given in (input_lengths, target_lengths)]
        batched = log_probs.unsqueeze(1), targets.view(1, -1), lengths[0], lengths[1]
        return _ctc_loss(*batched, blank, reduction, zero_infinity).view(())
    lengths = [torch.as_tensor(given) for given in (input_lengths, target_lengths)]
    if targets.dim() == 1:  # One after another. No target is longer than its input.
        places = (lengths[1].cumsum(0) - lengths[1]).unsqueeze(1) + torch.arange(min(len(targets), len(log_probs) + 1))
        targets = targets[places.clamp_max(len(targets) - 1)]
    attributes = {"blank": blank, "reduction": "None", "zeroInfinity": int(zero_infinity)}
    losses = emit(GRAPHCORE_DOMAIN, "Ctc", [log_probs, targets, *lengths], [log_probs[0, :, 0]], attributes)[0]
    return reduced(losses / lengths[1].clamp_min(1) if reduction == "mean" else losses, reduction)


def _gaussian_nll_loss(
    input: torch.Tensor, target: torch.Tensor, var: Any, full: bool = False, eps: float = 1e-6, reduction: str = "mean"
) -> torch.Tensor:
    """As in torch, the gradient passes the floor on the variance."""
    var = torch.as_tensor(var, dtype=input.dtype)
    var = var.unsqueeze(-1) if var.shape == input.shape[:-1] else var
    var = var + emit(GRAPHCORE_DOMAIN, "Detach", [(eps - var).relu()], [var])[0]
    return reduced((var.log() + (input - target) ** 2 / var + full * math.log(2 * math.pi)) / 2, reduction)


@dataclass(frozen=True)
class _Cumulative:
    """In place of a batch norm's momentum of None, which stands for one over its count of batches."""

    batches: torch.Tensor


@contextlib.contextmanager
def cumulative_averages(model: torch.nn.Module) -> Iterator[None]:
    norms: list[Any] = [
        part
        for part in model.modules()
        if isinstance(part, torch.nn.modules.batchnorm._BatchNorm) and part.momentum is None
    ]
    for norm in norms:
        if norm.training and norm.num_batches_tracked is not None:
            norm.momentum = _Cumulative(norm.num_batches_tracked)
    try:
        yield
    finally:
        for norm in norms:
            norm.momentum = None


def _batch_norm(x: torch.Tensor, *running: Any, momentum: Any, **settings: Any) -> torch.Tensor:
    if not isinstance(momentum, _Cumulative) or running[0] is None:
        momentum = 0.0 if isinstance(momentum, _Cumulative) else momentum
        return F.batch_norm(x, *running, momentum=momentum, **settings)  # type: ignore[misc]
    mean, variance = (statistic.clone() for statistic in running)
    result = F.batch_norm(x, mean, variance, momentum=1.0, **settings)
    for statistic, latest in zip(running, (mean, variance), strict=True):
        statistic.add_((latest - statistic) / momentum.batches)
    return result


def _tensor(data: Any, **settings: Any) -> torch.Tensor:
    """From a list that holds traced tensors."""
    if not isinstance(data, list | tuple) or not any(map(is_fake, tree_leaves(data))):
        return torch.tensor(data, **settings)
    rows = [row.squeeze() if torch.is_tensor(row) else _tensor(row) for row in data]
    stacked = torch.stack(rows).to(settings.get("dtype"))
    return emit(GRAPHCORE_DOMAIN, "Detach", [stacked], [stacked])[0]


def _fill_diagonal(x: torch.Tensor, fill_value: float, wrap: bool = False) -> torch.Tensor:
    rows, *others = torch.meshgrid(*map(torch.arange, x.shape), indexing="ij")
    rows = rows % (x.shape[1] + 1) if wrap and x.dim() == 2 else rows
    return x.masked_fill_(torch.stack(others).eq(rows).all(0), fill_value)


def _set_data(target: torch.Tensor, value: torch.Tensor) -> None:
    require_writable(target)
    require(
        (target.shape, target.dtype) == (value.shape, value.dtype),
        "forward gives a tensor's .data another shape or type, which the device cannot. Use a new tensor.",
    )
    target.copy_(value)


def _pack(*args: Any, **kwargs: Any) -> None:
    raise not_supported("A packed sequence", "shapes that depend on the lengths")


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
    parts = index if isinstance(index, tuple) else (index,)
    is_scalar = [isinstance(part, torch.Tensor) and not part.dim() and part.dtype != torch.bool for part in parts]
    if any(is_scalar):
        index = tuple(part.view(1) if scalar else part for part, scalar in zip(parts, is_scalar, strict=True))
        if isinstance(value, torch.Tensor) and value.dim():
            window = target[tuple(0 if scalar else part for part, scalar in zip(parts, is_scalar, strict=True))]
            value = torch.empty_like(window).copy_(value).reshape(target[index].shape)
    target[index] = value


def require_writable(target: Any) -> None:
    """A tensor with real values is a constant of the graph, and a write would change the user's own copy."""
    if isinstance(target, torch.Tensor) and not is_fake(target):
        raise Error("forward changes a tensor that is not an input or a buffer. Register it with register_buffer.")


SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    F.ctc_loss: _ctc_loss,
    F.gaussian_nll_loss: _gaussian_nll_loss,
    F.batch_norm: _batch_norm,
    F.one_hot: _one_hot,
    torch.tensor: _tensor,
    torch._pack_padded_sequence: _pack,
    torch.Tensor.fill_diagonal_: _fill_diagonal,
    torch.Tensor.data.__set__: _set_data,  # type: ignore[attr-defined]
    torch.Tensor.__setitem__: _set_item,
    torch.Tensor.data.__get__: torch.Tensor.detach,  # type: ignore[attr-defined]
    torch._C._set_grad_enabled: _set_grad_enabled,
    **dict.fromkeys(functions_named("bincount"), _bincount),
    **dict.fromkeys(functions_named("narrow"), _narrow),
    **dict.fromkeys(functions_named("ipu"), lambda tensor, *placement: tensor),
}
