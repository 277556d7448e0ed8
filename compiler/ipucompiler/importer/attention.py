"""Converters for attention and rotary embeddings. Tensors here are [batch, head, position, feature]."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from ipucompiler.builder import Builder
from ipucompiler.formats import BOOL, INDEX, held_as
from ipucompiler.graph import Tensor
from ipucompiler.importer.model_files import dtype_of
from ipucompiler.importer.nodes import Node, converter
from ipucompiler.importer.products import matmul
from ipucompiler.importer.reductions import positions_along
from ipucompiler.importer.shapes import take


def split_heads(b: Builder, x: Tensor, heads: int | None) -> Tensor:
    if x.rank == 4:
        return x
    if not heads or x.rank != 3:
        raise ValueError("an input needs four dimensions, or three and a number of heads")
    return b.move_axis(b.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), 2, 1)


def merge_heads(b: Builder, x: Tensor) -> Tensor:
    return b.flatten(b.move_axis(x, 1, 2), 1, 2)


def after_past(b: Builder, past: Tensor | None, x: Tensor) -> Tensor:
    return b.concat([past, x], 2) if past and past.size else x


def _grouped_product(b: Builder, x: Tensor, w: Tensor) -> Tensor:
    """The query heads that share a key head become more rows of its product, so that keys are never repeated."""
    (batch, heads, rows, inner), groups = x.shape, w.shape[1]
    if not groups or heads % groups:
        raise ValueError(f"{heads} query heads cannot share {groups} key heads")
    product = matmul(b, b.reshape(x, (batch, groups, heads // groups * rows, inner)), w)
    return b.reshape(product, (batch, heads, rows, w.shape[3]))


def scaled_scores(b: Builder, queries: Tensor, keys: Tensor, scale: float | None) -> Tensor:
    """Scaling the queries is cheaper than scaling the scores, and keeps those within the range of half."""
    return _grouped_product(b, b.scale(queries, scale or queries.shape[3] ** -0.5), b.move_axis(keys, 2, 3))


def soft_capped(b: Builder, scores: Tensor, cap: float | None) -> Tensor:
    return b.mul(b.op("Tanh", b.div(scores, cap)), cap) if cap else scores


def within_window(b: Builder, scores: Tensor, first_query: Tensor | int, left: int, right: int) -> list[Tensor]:
    """Masks that let a query see `left` keys before its own position and `right` after it. -1 sets no limit."""
    if max(left, right) < 0:
        return []
    if isinstance(first_query, Tensor):
        ahead = b.sub(positions_along(b, scores, 3), b.add(positions_along(b, scores, 2), first_query))
        limits = (("GreaterOrEqual", -left, left), ("LessOrEqual", right, right))
        return [b.op(test, ahead, limit) for test, limit, size in limits if size >= 0]
    (queries, keys), dtype = scores.shape[2:], scores.dtype

    def load() -> np.ndarray:
        ahead = np.arange(keys) - np.arange(queries)[:, None] - first_query
        is_hidden = ((ahead < -left) & (left >= 0)) | ((ahead > right) & (right >= 0))
        return np.where(is_hidden, -np.inf, 0).astype(held_as(dtype))

    key = ("window", queries, keys, first_query, left, right, dtype)
    return [b.shared.setdefault(key, b.lazy_constant((queries, keys), dtype, load))]


def per_sample(b: Builder, values: Tensor) -> Tensor:
    return b.reshape(b.cast(values, INDEX), (values.size, 1, 1, 1))


def bias_of(b: Builder, masks: Sequence[Tensor], dtype: np.dtype, penalty: float = -np.inf) -> Tensor | None:
    """What to add to the scores. A boolean mask says which keys may be seen, and any other is added as it is."""
    terms = [b.cast(mask, dtype) for mask in masks if mask.dtype != BOOL]
    if allowed := [mask for mask in masks if mask.dtype == BOOL]:
        terms.append(b.op("Where", reduce(lambda x, y: b.op("And", x, y), allowed), 0, b.constant(penalty, dtype)))
    return reduce(b.add, terms) if terms else None


def weighted_values(b: Builder, weights: Tensor, values: Tensor) -> Tensor:
    return _grouped_product(b, b.cast(weights, values.dtype), values)


@converter("Attention")
def attention(b: Builder, node: Node) -> list[Tensor]:
    mask, past_keys, past_values, lengths = (node.input(at) for at in range(3, 7))
    queries = split_heads(b, node.inputs[0], node.attr("q_num_heads"))
    keys, values = (
        after_past(b, past, split_heads(b, x, node.attr("kv_num_heads")))
        for past, x in zip((past_keys, past_values), node.inputs[1:3], strict=True)
    )
    scale = node.attr("scale", queries.shape[3] ** -0.5)
    if queries.dtype.itemsize < 4 and scale > 0:
        # ONNX puts the root of the scale on each side, and narrow floats show where the rounding happens.
        raw = scaled_scores(b, b.scale(queries, scale**0.5), b.scale(keys, scale**0.5), 1)
    else:
        raw = scaled_scores(b, queries, keys, node.attr("scale"))
    capped = soft_capped(b, raw, node.attr("softcap"))

    first_query = b.sub(per_sample(b, lengths), raw.shape[2]) if lengths else past_keys.shape[2] if past_keys else 0
    left, right = node.attr("left_window_size", -1), 0 if node.attr("is_causal") else node.attr("right_window_size", -1)
    masks = within_window(b, raw, first_query, left, right)
    if mask:
        masks.append(b.pad(mask, -1, 0, raw.shape[3] - mask.shape[-1], 0 if mask.dtype == BOOL else -np.inf))
    if lengths:
        masks.append(b.op("Less", positions_along(b, raw, 3), per_sample(b, lengths)))
    bias = bias_of(b, masks, raw.dtype)

    precision = node.attr("softmax_precision")
    softmax_type = dtype_of(precision, f"the softmax of {b.origin}") if precision else raw.dtype
    # A query that may see no key gives zeros. It is unmasked first, so that no NaN arises, in gradients either.
    is_blind = (
        b.op("Equal", b.reduce("ReduceMax", bias, [-1]), -np.inf) if bias and (mask or lengths or left >= 0) else None
    )
    visible = b.op("Where", is_blind, 0, bias) if is_blind and bias else bias
    weights = b.op("Softmax", b.cast(b.add(capped, visible) if visible else capped, softmax_type), axes=(3,))
    result = weighted_values(b, weights, values)
    result = b.cast(b.op("Where", is_blind, 0, result) if is_blind else result, queries.dtype)

    outputs = [result if node.inputs[0].rank == 4 else merge_heads(b, result), keys, values]
    if node.wants(3):
        stages = [raw, capped, b.add(capped, bias) if bias else capped]
        stages.append(b.op("Where", is_blind, 0, weights) if is_blind else weights)
        outputs.append(b.cast(stages[node.attr("qk_matmul_output_mode", 0)], queries.dtype))
    return outputs


def rotated(b: Builder, x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None, is_interleaved: bool) -> Tensor:
    """Turn pairs of features by each position's angles. With `positions`, `cos` and `sin` are tables to look in."""
    pairs = cos.shape[-1]

    def for_heads(table: Tensor) -> Tensor:
        rows = b.reshape(take(b, table, 0, b.flatten(positions)), (*positions.shape, pairs)) if positions else table
        return b.reshape(b.cast(rows, x.dtype), (rows.shape[0], 1, rows.shape[1], pairs))

    cos, sin = for_heads(cos), for_heads(sin)
    halves = [(0, 2 * pairs, 2), (1, 2 * pairs, 2)] if is_interleaved else [(0, pairs, 1), (pairs, 2 * pairs, 1)]
    real, imaginary = (b.slice(x, 3, *half) for half in halves)
    parts = [b.sub(b.mul(real, cos), b.mul(imaginary, sin)), b.add(b.mul(imaginary, cos), b.mul(real, sin))]
    if is_interleaved:
        parts = [b.flatten(b.concat([b.reshape(part, (*part.shape, 1)) for part in parts], 4), 1, 2, 3)]
    return b.concat(parts + ([b.slice(x, 3, 2 * pairs, None)] if 2 * pairs < x.shape[3] else []), 3)


@converter("RotaryEmbedding")
def rotary_embedding(b: Builder, node: Node) -> Tensor:
    source, cos, sin = node.inputs[:3]
    x = split_heads(b, source, node.attr("num_heads"))
    pairs = (node.attr("rotary_embedding_dim") or x.shape[3]) // 2
    if not cos.shape[-1] == sin.shape[-1] == pairs:
        raise ValueError(f"it turns {pairs} pairs of features, and its tables have {cos.shape[-1]} columns")
    result = rotated(b, x, cos, sin, node.input(3), node.attr("interleaved", 0))
    return result if source.rank == 4 else merge_heads(b, result)
