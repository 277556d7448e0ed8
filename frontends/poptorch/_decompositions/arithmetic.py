"""Elementwise functions, reductions and random numbers."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from poptorch._decompositions.table import TABLE, aten, decomposes, prims
from poptorch._tracing import GRAPHCORE_DOMAIN, emit


def _device_op(op_type: str, *operands: Tensor) -> Tensor:
    """The device has these, and the exporter's formulas for them lose precision or special cases."""
    dtype = torch.result_type(operands[0], operands[-1])
    floats = [operand.to(dtype if dtype.is_floating_point else torch.float32) for operand in operands]
    return emit(GRAPHCORE_DOMAIN, op_type, floats, torch.broadcast_tensors(*floats)[:1])[0]


TABLE[aten.expm1.default] = TABLE[aten.special_expm1.default] = functools.partial(_device_op, "Expm1")
TABLE[aten.log1p.default] = functools.partial(_device_op, "Log1p")
TABLE[aten.atan2.default] = functools.partial(_device_op, "Atan2")


@decomposes(aten.floor.default, aten.ceil.default, aten.round.default, aten.trunc.default)
def round_integers(x: Tensor) -> Tensor:
    return NotImplemented if x.is_floating_point() else x.clone()


@decomposes(aten.add.Tensor)
def add_booleans(x: Tensor, y: Any, alpha: float = 1) -> Tensor:
    are_booleans = all(isinstance(operand, Tensor) and operand.dtype == torch.bool for operand in (x, y))
    return x.logical_or(y) if are_booleans else NotImplemented


def _in_result_type(function: Callable[..., Tensor], x: Tensor, y: Any) -> Tensor:
    """The exporter keeps the type of the first operand, or fails."""
    dtype = torch.result_type(x, y)
    if x.dtype == dtype == getattr(y, "dtype", dtype):
        return NotImplemented
    return function(x.to(dtype), y.to(dtype) if isinstance(y, Tensor) else y)


for _function in (aten.pow.Tensor_Tensor, aten.pow.Tensor_Scalar, aten.floor_divide.default):
    TABLE[_function] = functools.partial(_in_result_type, _function)


@decomposes(aten.clamp.default)
def clamp(x: Tensor, min: float | None = None, max: float | None = None) -> Tensor:
    """The exporter fails if one bound is an int and the other a float."""
    if min is None or max is None or type(min) is type(max):
        return NotImplemented
    return x.clamp(float(min), float(max))


@decomposes(aten.mean.dim)
def mean(x: Tensor, dim: Any, keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    """The exporter casts the result, where torch casts the input."""
    return NotImplemented if dtype is None else x.to(dtype).mean(dim, keepdim)


@decomposes(prims.hypot.default)
def hypot(x: Tensor, y: Tensor) -> Tensor:
    return (x * x + y * y).sqrt()


@decomposes(prims.signbit.default, aten.signbit.default)
def signbit(x: Tensor) -> Tensor:
    return (x < 0) | (x.reciprocal() < 0)  # The reciprocal tells -0.0 from 0.0.


@decomposes(prims.fmax.default)
def fmax(x: Tensor, y: Tensor) -> Tensor:
    return torch.where((x > y) | (y != y), x, y)


@decomposes(prims.fmin.default)
def fmin(x: Tensor, y: Tensor) -> Tensor:
    return torch.where((x < y) | (y != y), x, y)


# torch's forms of the next three have the right values, but gradients that are NaN at zero or for large inputs.


@decomposes(aten.logaddexp.default)
def logaddexp(x: Tensor, y: Tensor) -> Tensor:
    distance = torch.where(x == y, 0, x - y).abs()
    return torch.maximum(x, y) + (-distance).exp().log1p()


@decomposes(aten.sinc.default)
def sinc(x: Tensor) -> Tensor:
    angle = math.pi * torch.where(x == 0, 1.0, x)
    return torch.where(x == 0, 1.0, angle.sin() / angle)


@decomposes(aten.std.correction)
def std(x: Tensor, dim: Any = None, correction: float | None = None, keepdim: bool = False) -> Tensor:
    variance = aten.var.correction(x, dim, correction=correction, keepdim=keepdim)
    return torch.where(variance == 0, 0, torch.where(variance == 0, 1, variance).sqrt())


@decomposes(aten.cumprod.default)
def cumprod(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """A scan in which each round doubles the reach."""
    x = x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64))
    size, reach = x.shape[dim] if x.dim() else 1, 1
    while reach < size:
        products = x.narrow(dim, reach, size - reach) * x.narrow(dim, 0, size - reach)
        x, reach = torch.cat([x.narrow(dim, 0, reach), products], dim), 2 * reach
    return x.clone()


@decomposes(aten.sort.stable)
def stable_sort(x: Tensor, stable: bool | None = None, dim: int = -1, descending: bool = False) -> Any:
    """ONNX's TopK, which sorting becomes, is stable."""
    return aten.sort.default(x, dim, descending)


@decomposes(aten.kthvalue.default)
def kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, ...]:
    return tuple(part.narrow(dim, k - 1, 1) if keepdim else part.select(dim, k - 1) for part in x.sort(dim))


@decomposes(aten.median.dim)
def median_along(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, ...]:
    return kthvalue(x, (x.shape[dim] + 1) // 2, dim, keepdim)


@decomposes(aten.median.default)
def median(x: Tensor) -> Tensor:
    return median_along(x.flatten(), 0)[0]


@decomposes(aten._cdist_forward.default)
def cdist(x: Tensor, y: Tensor, p: float, compute_mode: int | None) -> Tensor:
    return torch.linalg.vector_norm(x.unsqueeze(-2) - y.unsqueeze(-3), p, -1)


@decomposes(aten._pdist_forward.default)
def pdist(x: Tensor, p: float = 2) -> Tensor:
    first, second = torch.triu_indices(len(x), len(x), 1)
    return torch.linalg.vector_norm(x[first] - x[second], p, -1)


def _over_all_dims(reduce: Callable[..., Tensor], x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    """The exporter fails on these without a dimension, or keeps too few."""
    if dim not in (None, [], ()):
        return NotImplemented
    return reduce(x.flatten(), 0).view([1] * (x.dim() * keepdim))


for _reduction in (aten.amax, aten.amin, aten.argmax, aten.argmin):
    TABLE[_reduction.default] = functools.partial(_over_all_dims, _reduction)


@decomposes(aten.linalg_vector_norm.default)
def vector_norm(x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    if 0 < ord < math.inf and ord not in (1, 2):  # The root's gradient is not finite at zero.
        total = x.to(dtype or x.dtype).abs().pow(ord).sum(dim, keepdim)
        return torch.where(total == 0, 0, torch.where(total == 0, 1, total).pow(1 / ord))
    return _over_all_dims(lambda flat, axis: torch.linalg.vector_norm(flat, ord, axis, dtype=dtype), x, dim, keepdim)


@decomposes(aten.arange.start, aten.arange.start_step)
def arange(start: float, end: float, step: float = 1, dtype: torch.dtype | None = None, **placement: Any) -> Tensor:
    """The exporter mixes the types of the bounds."""
    if all(isinstance(number, int) for number in (start, end, step)):
        return NotImplemented
    return (torch.arange(math.ceil((end - start) / step)).double() * step + start).to(dtype or torch.float32)


@decomposes(aten.randperm.default)
def randperm(n: int, dtype: torch.dtype | None = None, **placement: Any) -> Tensor:
    return torch.rand(n).sort().indices.to(dtype or torch.int64)


@decomposes(aten.uniform.default)
def uniform(x: Tensor, low: float = 0.0, high: float = 1.0, generator: Any = None) -> Tensor:
    return torch.rand_like(x) * (high - low) + low


@decomposes(aten.normal_functional.default)
def normal_like(x: Tensor, mean: float = 0.0, std: float = 1.0, generator: Any = None) -> Tensor:
    return torch.randn_like(x) * std + mean


@decomposes(aten.normal.Tensor_Tensor, aten.normal.Tensor_float, aten.normal.float_Tensor)
def normal(mean: Any, std: Any = 1.0, generator: Any = None) -> Tensor:
    return torch.randn_like(mean + std) * std + mean


@decomposes(aten.bernoulli.p, aten.bernoulli.Tensor)
def bernoulli(x: Tensor, p: Any = 0.5, generator: Any = None) -> Tensor:
    return (torch.rand(x.shape) < p).to(x.dtype)


@decomposes(aten.bernoulli.default)
def bernoulli_of(p: Tensor, generator: Any = None) -> Tensor:
    return bernoulli(p, p)


@decomposes(aten.random.default, getattr(aten.random, "from"), aten.random.to)
def random_integers(x: Tensor, *bounds: int | None, generator: Any = None) -> Tensor:
    low, high = (0, 0, *bounds)[-2:]
    # Without a bound, the range is that in which the type, and float, hold every integer.
    widest = 2 if x.dtype == torch.bool else 2**24
    if x.dtype != torch.bool:
        widest = min(
            widest, int(2 / torch.finfo(x.dtype).eps) if x.is_floating_point() else torch.iinfo(x.dtype).max + 1
        )
    return torch.randint(low or 0, high if bounds and high is not None else widest, x.shape).to(x.dtype)


@decomposes(aten.multinomial.default)
def multinomial(weights: Tensor, count: int, replacement: bool = False, generator: Any = None) -> Tensor:
    """Each class waits for an exponential time at the rate of its weight, and the first to arrive are drawn."""
    if replacement:
        weights = weights.unsqueeze(-2).expand(*weights.shape[:-1], count, -1)
    speeds = weights.float() / -torch.rand(weights.shape).clamp_min(1e-30).log()
    return speeds.argmax(-1) if replacement else speeds.topk(count).indices
