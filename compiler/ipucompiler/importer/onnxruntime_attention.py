"""Converters for onnxruntime's fused attention ops."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from ipucompiler.builder import Builder
from ipucompiler.formats import FLOAT
from ipucompiler.graph import Tensor
from ipucompiler.importer import quantisation as quantised
from ipucompiler.importer.attention import (
    after_past,
    bias_of,
    merge_heads,
    per_sample,
    rotated,
    scaled_scores,
    soft_capped,
    split_heads,
    weighted_values,
    within_window,
)
from ipucompiler.importer.nodes import Node
from ipucompiler.importer.onnxruntime_layers import microsoft, plus, refuse_features
from ipucompiler.importer.products import matmul
from ipucompiler.importer.reductions import positions_along


def _split_last(b: Builder, x: Tensor, widths: Sequence[int]) -> list[Tensor]:
    if sum(widths) != x.shape[-1]:
        raise ValueError(f"the widths {list(widths)} do not add up to {x.shape[-1]}")
    return [b.slice(x, -1, start, stop) for start, stop in pairwise([0, *accumulate(widths)])]


def _key_masks(b: Builder, mask: Tensor, scores: Tensor) -> list[Tensor]:
    """A mask is a flag for each key or each pair, or a vector of each sample's end, perhaps followed by its start."""
    batch = scores.shape[0]
    if mask.rank in (2, 3):
        return [b.reshape(b.op("Greater", mask, 0), (mask.shape[0], 1, *[1] * (3 - mask.rank), *mask.shape[1:]))]
    if mask.shape not in ((batch,), (2 * batch,)):
        raise ValueError(f"ipusim does not support a mask of shape {list(mask.shape)}")
    keys, tests = positions_along(b, scores, 3), ["Less", "GreaterOrEqual"][: mask.size // batch]
    return [
        b.op(test, keys, per_sample(b, b.slice(mask, 0, at * batch, (at + 1) * batch))) for at, test in enumerate(tests)
    ]


def _context(b: Builder, scores: Tensor, biases: Sequence[Tensor | None], values: Tensor) -> Tensor:
    for bias in biases:
        scores = plus(b, scores, bias)
    return merge_heads(b, weighted_values(b, b.op("Softmax", scores, axes=(3,)), values))


def _attend(b: Builder, node: Node, heads: Sequence[Tensor], mask: Tensor | None, bias: Tensor | None) -> Tensor:
    queries, keys, values = heads
    scores = scaled_scores(b, queries, keys, node.attr("scale"))
    padding = bias_of(
        b, _key_masks(b, mask, scores) if mask else [], scores.dtype, node.attr("mask_filter_value", -1e4)
    )
    causal = within_window(b, scores, keys.shape[2] - queries.shape[2], -1, 0 if node.attr("unidirectional") else -1)
    return _context(b, scores, [bias, padding, bias_of(b, causal, scores.dtype)], values)


@microsoft("Attention", "QAttention")
def attention_with_projection(b: Builder, node: Node) -> list[Tensor]:
    refuse_features(node, ["do_rotary", "past_present_share_buffer"])
    x, w = node.inputs[:2]
    if node.type == "QAttention":
        (x_scale, w_scale), mask, past, bias = node.inputs[3:5], node.input(5), node.input(8), None
        sums = b.cast(quantised.integer_matmul(b, x, w, node.input(6), node.input(7)), FLOAT)
        projected = b.cast(b.mul(sums, quantised.product_scale(b, x_scale, w_scale)), w_scale.dtype)
    else:
        projected, mask, past, bias = matmul(b, x, w), node.input(3), node.input(4), node.input(5)
    parts = _split_last(b, plus(b, projected, node.input(2)), node.attr("qkv_hidden_sizes") or [w.shape[1] // 3] * 3)
    queries, *cached = (split_heads(b, part, node.attrs["num_heads"]) for part in parts)
    if past:
        cached = [after_past(b, b.reshape(b.slice(past, 0, at, at + 1), past.shape[1:]), cached[at]) for at in range(2)]
    result = _attend(b, node, [queries, *cached], mask, bias)
    return [result, b.concat([b.reshape(part, (1, *part.shape)) for part in cached], 0)] if node.wants(1) else [result]


@microsoft("MultiHeadAttention")
def multi_head_attention(b: Builder, node: Node) -> list[Tensor]:
    refuse_features(node, inputs=[8, 9], outputs=[3])
    parts: list[Tensor] = []
    for x in filter(None, node.slots[:3]):
        # Five dimensions mean several operands in one: [batch, position, head, operand, feature].
        parts += [b.flatten(b.slice(x, 3, at, at + 1), 1, 2) for at in range(x.shape[3])] if x.rank == 5 else [x]
    count = node.attrs["num_heads"]
    if bias := node.input(3):
        biases = _split_last(b, bias, [x.shape[-1] * (count if x.rank == 4 else 1) for x in parts])
        parts = [x if x.rank == 4 else b.add(x, part) for x, part in zip(parts, biases, strict=True)]
    queries, keys, values = (split_heads(b, x, count) for x in parts)
    keys, values = after_past(b, node.input(6), keys), after_past(b, node.input(7), values)
    return [_attend(b, node, [queries, keys, values], node.input(4), node.input(5)), keys, values]


@microsoft("GroupQueryAttention")
def group_query_attention(b: Builder, node: Node) -> list[Tensor]:
    """New keys and values go into the cache after each sample's own past."""
    unsupported = ["kv_cache_bit_width", "k_quant_type", "v_quant_type", "sliding_window_cache"]
    refuse_features(node, unsupported, inputs=range(11, len(node.slots)), outputs=[3])
    counts, last_keys = [node.attrs["num_heads"], *[node.attrs["kv_num_heads"]] * 2], node.input(5)
    if node.attr("smooth_softmax", 0) > 0 or not node.attr("causal", 1) or not last_keys:
        raise ValueError("ipusim supports it only when it is causal, with seqlens_k and a plain softmax")
    parts = list(filter(None, node.slots[:3]))
    if len(parts) == 1:
        parts = _split_last(b, parts[0], [count * parts[0].shape[-1] // sum(counts) for count in counts])
    queries, keys, values = (split_heads(b, x, count) for x, count in zip(parts, counts, strict=True))

    total, length = np.asarray(node.setting("total_sequence_length", 6)).item(), queries.shape[2]
    ends = b.add(per_sample(b, last_keys), 1)
    # A first prompt may be padded on the right, but it has no past.
    first_query = b.full(ends.shape, 0, ends.dtype) if length == total else b.sub(ends, length)
    places = b.add(positions_along(b, queries, 2), first_query)
    if node.attr("do_rotary"):
        cos, sin = filter(None, node.slots[7:9])
        positions, is_interleaved = node.input(9) or b.flatten(places, 1), node.attr("rotary_interleaved", 0)
        queries, keys = (rotated(b, x, cos, sin, positions, is_interleaved) for x in (queries, keys))

    def cached(past: Tensor | None, x: Tensor) -> Tensor:
        past = past or b.slice(x, 2, 0, 0)
        room = b.pad(past, 2, 0, max(total - past.shape[2], 0))
        return b.op("PutAlong", room, places, x, axis=2, reduction="none")

    keys, values = cached(node.input(3), keys), cached(node.input(4), values)
    seen_keys, seen_values = (b.slice(x, 2, 0, total) for x in (keys, values))
    scores = soft_capped(b, scaled_scores(b, queries, seen_keys, node.attr("scale")), node.attr("softcap"))
    masks = within_window(b, scores, first_query, max(node.attr("local_window_size", -1) - 1, -1), 0)
    masks.append(b.op("Less", positions_along(b, scores, 3), ends))
    # A finite penalty, since the padding of a prompt may see no key at all.
    bias = bias_of(b, masks, scores.dtype, float(np.finfo(FLOAT).min))
    return [_context(b, scores, [node.input(10), bias], seen_values), keys, values]


@microsoft("RotaryEmbedding")
def rotary_embedding(b: Builder, node: Node) -> Tensor:
    refuse_features(node, ["is_packed_batching"])
    if node.attr("scale", 1) != 1:
        raise ValueError("ipusim does not support its attribute 'scale'")
    source, positions, cos, sin = node.inputs
    x = split_heads(b, source, node.attr("num_heads") or source.shape[-1] // (2 * cos.shape[-1]))
    if positions.rank < 2:
        # A lone number is the position of the first token.
        positions = b.add(b.flatten(positions_along(b, x, 2), 1), positions)
    pairs = node.attr("rotary_embedding_dim", 0) // 2 or None
    cos, sin = (b.slice(table, 1, 0, pairs) for table in (cos, sin))
    result = rotated(b, x, cos, sin, positions, node.attr("interleaved", 0))
    return result if source.rank == 4 else merge_heads(b, result)
