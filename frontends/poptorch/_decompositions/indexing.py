"""Views, copies, gathers and scatters."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from poptorch._decompositions.table import aten, decomposes, prims
from poptorch._tracing import GRAPHCORE_DOMAIN, emit
from poptorch.errors import Error


@decomposes(aten.split_with_sizes.default, aten.unsafe_split_with_sizes.default)
def split_with_sizes(x: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    return [aten.slice(x, dim, sum(sizes[:index]), sum(sizes[: index + 1])) for index in range(len(sizes))]


@decomposes(aten.split.Tensor, aten.unsafe_split.Tensor)
def split(x: Tensor, size: int, dim: int = 0) -> list[Tensor]:
    return [aten.slice(x, dim, start, start + size) for start in range(0, max(x.shape[dim], 1), max(size, 1))]


@decomposes(aten.unbind.int)
def unbind(x: Tensor, dim: int = 0) -> list[Tensor]:
    return [x.select(dim, index) for index in range(x.shape[dim])]


@decomposes(aten.squeeze.dim, aten.squeeze.dims)
def squeeze(x: Tensor, dims: int | Sequence[int]) -> Tensor:
    """torch leaves a dimension that is not 1, where ONNX fails."""
    chosen = {dim % max(x.dim(), 1) for dim in ([dims] if isinstance(dims, int) else dims)}
    return x.view([size for dim, size in enumerate(x.shape) if size != 1 or dim not in chosen])


@decomposes(aten.copy.default)
def copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """The exporter's translation does not broadcast."""
    return NotImplemented if source.shape == target.shape else aten.copy(target, source.expand(target.shape))


@decomposes(aten.slice_scatter.default)
def assign_slice(
    x: Tensor, source: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    """The places are known, so a concatenation does what the exporter would scatter."""
    if step != 1:
        return NotImplemented
    start, end, _ = slice(start, end).indices(x.shape[dim])
    parts = (aten.slice(x, dim, 0, start), source.to(x.dtype), aten.slice(x, dim, max(start, end)))
    return torch.cat([part for part in parts if part.shape[dim]] or [x], dim)


@decomposes(aten.select_scatter.default)
def assign_index(x: Tensor, source: Tensor, dim: int, index: int) -> Tensor:
    start = index % x.shape[dim]
    return assign_slice(x, source.unsqueeze(dim), dim, start, start + 1)


@decomposes(aten.diagonal.default, aten.diagonal_copy.default)
def diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """The exporter multiplies by a mask, which spreads any NaN or infinity."""
    matrices = x.movedim((dim1, dim2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    rows, columns = matrices.shape[-2:]
    return matrices.flatten(-2)[..., :: columns + 1][..., : min(rows, columns)]


@decomposes(prims.as_strided_scatter.default, aten.as_strided_scatter.default)
def as_strided_scatter(
    x: Tensor, source: Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None = None
) -> Tensor:
    if not x.is_contiguous():
        raise Error("Writing to a strided view is supported only for a contiguous tensor.")
    positions = torch.arange(x.numel()).as_strided(size, stride, offset or 0)
    return x.flatten().scatter(0, positions.flatten(), source.flatten()).view(x.shape)


def _widened(indices: Sequence[Tensor | None]) -> list[Tensor | None] | None:
    """ONNX's GatherND and ScatterND take only 64-bit indices. None if there is nothing to change."""
    narrow = [index is not None and index.dtype == torch.int32 for index in indices]
    if not any(narrow):
        return None
    return [
        index.long() if is_narrow and index is not None else index
        for index, is_narrow in zip(indices, narrow, strict=True)
    ]


@decomposes(aten.index.Tensor)
def take(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    """With one index tensor this is a plain Gather, which the planner knows."""
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(given) == 1:
        dim, index = given[0]
        like = x.new_empty((*x.shape[:dim], *index.shape, *x.shape[dim + 1 :]))
        return emit("", "Gather", [x, index], [like], {"axis": dim})[0]
    return aten.index(x, wide) if (wide := _widened(indices)) else NotImplemented


@decomposes(aten.index_put.default)
def put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if not any(index.dtype in (torch.bool, torch.uint8) for _, index in given):
        return aten.index_put(x, wide, values, accumulate) if (wide := _widened(indices)) else NotImplemented
    dim, mask = given[0]
    trailing = x.dim() - dim - mask.dim()
    if len(given) > 1 or values.shape[: max(values.dim() - trailing, 0)].numel() != 1:
        raise Error("Assigning through a boolean mask needs one value for all places. Use torch.where instead.")
    values = values.reshape(values.shape[max(values.dim() - trailing, 0) :]).to(x.dtype)
    return torch.where(mask.bool().reshape(*mask.shape, *[1] * trailing), x + values if accumulate else values, x)


@decomposes(aten.masked_scatter.default)
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """The exporter lists the mask's places, whose number is not static."""
    chosen = mask.expand(x.shape).flatten()
    taken = source.flatten().index_select(0, (chosen.cumsum(0) - 1).clamp_min(0))
    return torch.where(chosen, taken, x.flatten()).view(x.shape)


def _used_part(source: Tensor, index: Tensor) -> Tensor:
    """torch lets the source be larger than the index."""
    return source[tuple(slice(size) for size in index.shape)]


@decomposes(aten.scatter.src)
def scatter(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return NotImplemented if source.shape == index.shape else x.scatter(dim, index, _used_part(source, index))


@decomposes(aten.scatter_add.default)
def scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return scatter_reduce(x, dim, index, source, "sum")


@decomposes(aten.scatter.reduce, aten.scatter.value_reduce)
def scatter_with_reduction(x: Tensor, dim: int, index: Tensor, source: Any, reduce: str) -> Tensor:
    source = source if isinstance(source, Tensor) else x.new_full(index.shape, source)
    return scatter_reduce(x, dim, index, source, "sum" if reduce == "add" else "prod")


@decomposes(aten.scatter_reduce.two)
def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    if x.dim() == 0:
        return scatter_reduce(x.view(1), 0, index.view(-1), source.view(-1), reduce, include_self).view(())
    source = _used_part(source, index)
    if not include_self:
        x = x.scatter(dim, index, torch.full_like(source, _neutral(reduce, x.dtype)))
    reduction = {"sum": "add", "mean": "add", "prod": "mul", "amax": "max", "amin": "min"}[reduce]
    result = emit("", "ScatterElements", [x, index, source], [x], {"axis": dim, "reduction": reduction})[0]
    if reduce != "mean":
        return result
    counts = scatter_reduce(torch.ones_like(x), dim, index, torch.ones_like(source), "sum", include_self)
    return result.div(counts, rounding_mode=None if x.is_floating_point() else "floor")


def _neutral(reduce: str, dtype: torch.dtype) -> float:
    if reduce not in ("amax", "amin") or dtype == torch.bool:
        return reduce in ("prod", "amin")
    low, high = (-math.inf, math.inf) if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return low if reduce == "amax" else high


@decomposes(aten.index_reduce.default)
def index_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True) -> Tensor:
    spread = index.view([-1 if axis == dim % x.dim() else 1 for axis in range(x.dim())]).expand(source.shape)
    return scatter_reduce(x, dim, spread.long(), source, reduce, include_self)


@decomposes(aten.bucketize.Tensor)
def bucketize(x: Tensor, boundaries: Tensor, out_int32: bool = False, right: bool = False) -> Tensor:
    dtype = torch.promote_types(x.dtype, boundaries.dtype)
    operands, like = [x.to(dtype), boundaries.to(dtype)], [x.int()]
    buckets = emit(GRAPHCORE_DOMAIN, "Bucketize", operands, like, {"right": int(right)})[0]
    return buckets if out_int32 else buckets.long()


@decomposes(aten.repeat_interleave.Tensor)
def repeated_positions(repeats: Tensor, output_size: int) -> Tensor:
    return bucketize(torch.arange(output_size), repeats.cumsum(0), right=True)


@decomposes(aten.searchsorted.Tensor)
def searchsorted(
    ordered: Tensor,
    x: Tensor,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    ordered = ordered if sorter is None else ordered.gather(-1, sorter)
    right = right or side == "right"
    if ordered.dim() == 1:
        return bucketize(x, ordered, out_int32, right)
    are_before = (torch.le if right else torch.lt)(ordered.unsqueeze(-2), x.unsqueeze(-1))
    return are_before.sum(-1, dtype=torch.int32 if out_int32 else torch.int64)


@decomposes(aten.embedding_renorm.default)
def embedding_renorm(table: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Tensor:
    """The exporter lists the distinct indices, whose number is not static."""
    rows = aten.embedding(table, indices.flatten())
    norms = torch.linalg.vector_norm(rows, norm_type, 1, keepdim=True)
    return table.index_copy(0, indices.flatten().long(), rows * torch.where(norms > max_norm, max_norm / norms, 1))


@decomposes(aten.embedding_bag.padding_idx, aten.embedding_bag.default)
def embedding_bag(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> tuple[Tensor, ...]:
    """Rows that belong to no bag go to a spare one. The other results serve only torch's own backward pass."""
    count = len(offsets) - include_last_offset
    rows = aten.embedding(table, indices)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.unsqueeze(1)
    bags = bucketize(torch.arange(len(indices)), offsets, right=True) - 1
    if padding_idx is not None:
        bags = bags.masked_fill(indices == padding_idx % len(table), count)
    empty = table.new_zeros(count + 1, table.shape[1])
    pooled = index_reduce(empty, 0, bags, rows, ("sum", "mean", "amax")[mode], include_self=False)
    return pooled[:count], bags, bags.clone(), bags.clone()
