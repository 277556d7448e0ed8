"""Norms, pooling, attention, dropout, recurrent layers and losses."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._decomp import decompositions as torch_decompositions

from poptorch._decompositions.table import TABLE, aten, decomposes
from poptorch._tracing import emit


@decomposes(aten._native_batch_norm_legit_functional.default)
def batch_norm(
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    """The exporter writes inference mode whatever `training` says."""
    if not training:
        return NotImplemented
    count = x.numel() // x.shape[1]
    unbias = count / max(count - 1, 1)  # torch keeps a running unbiased variance, and ONNX a biased one.
    scale = torch.ones_like(mean) if scale is None else scale
    bias = torch.zeros_like(mean) if bias is None else bias
    attributes = {"epsilon": float(eps), "momentum": 1.0 - momentum, "training_mode": 1}
    operands = [x, scale, bias, mean, variance / unbias]
    y, new_mean, new_variance = emit("", "BatchNormalization", operands, [x, mean, variance], attributes)
    return y, mean.clone(), variance.clone(), new_mean, new_variance * unbias


@decomposes(aten.instance_norm.default)
def instance_norm(x: Tensor, scale: Any, bias: Any, mean: Tensor | None, *others: Any) -> Tensor:
    """The exporter does not update running statistics."""
    if mean is None:
        return NotImplemented
    return aten.instance_norm.default._op_dk(
        torch._C.DispatchKey.CompositeImplicitAutograd, x, scale, bias, mean, *others
    )


@decomposes(aten.scaled_dot_product_attention.default)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
    # The lowest finite number, as infinity would saturate in half and trip the floating-point checks.
    lowest = torch.finfo(scores.dtype).min
    if is_causal:
        scores = scores.masked_fill(~torch.ones(scores.shape[-2:], dtype=torch.bool).tril(), lowest)
    if attn_mask is None:
        return F.dropout(scores.softmax(-1), dropout_p) @ value
    if attn_mask.dtype == torch.bool:
        scores, is_seen = torch.where(attn_mask, scores, lowest), attn_mask
    else:
        scores, is_seen = scores + attn_mask.clamp_min(lowest).to(scores.dtype), attn_mask > -math.inf
    result = F.dropout(scores.softmax(-1), dropout_p) @ value
    return result * is_seen.any(-1, keepdim=True)  # As in torch, a query that sees no key gives zeros.


@decomposes(aten.dropout.default)
def dropout(x: Tensor, p: float, train: bool) -> Tensor:
    if p == 1 and train:
        return x * 0
    return aten.native_dropout(x, p, True)[0] if train and p else x


@decomposes(aten.softplus.default)
def softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    """The side that is not taken stays finite, or its gradient would be zero times infinity."""
    scaled = x.float() * beta
    return torch.where(scaled > threshold, x, (scaled.clamp_max(threshold).exp().log1p() / beta).to(x.dtype))


@decomposes(aten.rrelu_with_noise_functional.default)
def rrelu(
    x: Tensor, noise: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, generator: Any = None
) -> tuple[Tensor, Tensor]:
    if not training:
        return F.leaky_relu(x, (lower + upper) / 2), noise.clone()
    slopes = torch.where(x > 0, 1.0, torch.rand_like(x) * (upper - lower) + lower)
    return x * slopes, slopes


def _average_pool(
    pool: Callable[..., Tensor],
    rank: int,
    x: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The exporter ignores `divisor_override`."""
    if divisor_override is None:
        return NotImplemented
    # The mean of the values inside, times their number, is their sum.
    means = pool(x, kernel, stride, padding, ceil_mode, False)
    for dim in range(-rank, 0):
        size, step, pad = (list(setting) * rank for setting in (kernel, stride or kernel, padding))
        starts = torch.arange(means.shape[dim]) * step[dim] - pad[dim]
        counts = (starts + size[dim]).clamp_max(x.shape[dim]) - starts.clamp_min(0)
        means = means * counts.view(-1, *[1] * (-dim - 1))
    return means / divisor_override


TABLE[aten.avg_pool2d.default] = functools.partial(_average_pool, aten.avg_pool2d, 2)
TABLE[aten.avg_pool3d.default] = functools.partial(_average_pool, aten.avg_pool3d, 3)


@decomposes(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
def adaptive_average_pool(x: Tensor, sizes: Sequence[int]) -> Tensor:
    dims = range(-len(sizes), 0)
    if all(x.shape[dim] % sizes[dim] == 0 for dim in dims):
        pool = aten.avg_pool2d if len(sizes) == 2 else aten.avg_pool3d
        return pool(x, [x.shape[dim] // sizes[dim] for dim in dims])
    for dim in dims:
        x = torch.cat([window.mean(dim, keepdim=True) for window in _adaptive_windows(x, dim, sizes[dim])], dim)
    return x


@decomposes(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def adaptive_max_pool(x: Tensor, sizes: Sequence[int]) -> tuple[Tensor, Tensor]:
    rank = len(sizes)
    if all(length % count == 0 for length, count in zip(x.shape[-rank:], sizes, strict=True)):
        pool = aten.max_pool2d_with_indices if rank == 2 else aten.max_pool3d_with_indices
        return pool(x, [length // count for length, count in zip(x.shape[-rank:], sizes, strict=True)])
    places = torch.arange(x.shape[-rank:].numel()).view(x.shape[-rank:]).expand(x.shape)
    for dim in range(-1, -rank - 1, -1):
        best = [window.max(dim, keepdim=True) for window in _adaptive_windows(x, dim, sizes[dim])]
        windows = zip(_adaptive_windows(places, dim, sizes[dim]), best, strict=True)
        places = torch.cat([window.gather(dim, own.indices) for window, own in windows], dim)
        x = torch.cat([own.values for own in best], dim)
    return x, places


def _adaptive_windows(x: Tensor, dim: int, count: int) -> list[Tensor]:
    length = x.shape[dim]
    return [aten.slice(x, dim, i * length // count, -(-(i + 1) * length // count)) for i in range(count)]


@decomposes(aten.grid_sampler.default, aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
def grid_sample(x: Tensor, grid: Tensor, mode: int, padding_mode: int, align_corners: bool) -> Tensor:
    attributes = {
        "mode": ("linear", "nearest", "cubic")[mode],
        "padding_mode": ("zeros", "border", "reflection")[padding_mode],
        "align_corners": int(align_corners),
    }
    return emit("", "GridSample", [x, grid], [x.new_empty(*x.shape[:2], *grid.shape[1:-1])], attributes)[0]


@decomposes(aten.lstm.input)
def projected_lstm(x: Tensor, state: Sequence[Tensor], *others: Any) -> Any:
    """ONNX's LSTM has no projection, so such a layer is unrolled."""
    is_projected = state[0].shape[-1] != state[1].shape[-1]
    return torch_decompositions.lstm_impl(x, state, *others) if is_projected else NotImplemented


@decomposes(aten.multilabel_margin_loss.default)
def multilabel_margin_loss(x: Tensor, target: Tensor, reduction: int = 1) -> Tensor:
    """torch's own decomposition also counts the labels after the first -1."""
    is_label = (target < 0).cumsum(-1) == 0
    labels = torch.where(is_label, target, -1)
    is_other = (labels.unsqueeze(-1) != torch.arange(x.shape[-1])).all(-2, keepdim=True)
    margins = (1 - x.gather(-1, labels.clamp_min(0)).unsqueeze(-1) + x.unsqueeze(-2)).relu()
    losses = torch.where(is_label.unsqueeze(-1) & is_other, margins, 0).sum((-2, -1)) / x.shape[-1]
    return torch_decompositions.apply_loss_reduction(losses, reduction)
