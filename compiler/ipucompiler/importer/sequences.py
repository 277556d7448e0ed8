"""Converters for sequences and optionals. Their structure is known at compile time, so they cost nothing."""

from itertools import accumulate, pairwise

import numpy as np

from ipucompiler import limits
from ipucompiler.builder import Builder
from ipucompiler.formats import BOOL, INDEX
from ipucompiler.graph import Tensor
from ipucompiler.importer.nodes import TAKE_LISTS, Node, TensorList, converter

TAKE_LISTS |= {"SequenceAt", "SequenceInsert", "SequenceErase", "SequenceLength", "SequenceMap", "ConcatFromSequence"}
TAKE_LISTS |= {"Optional", "OptionalHasElement", "OptionalGetElement"}


class _Optional(TensorList):
    pass


def _items(node: Node) -> list[Tensor]:
    sequence = node.inputs[0]
    if not isinstance(sequence, TensorList):
        raise ValueError("its first input is not a sequence")
    return list(sequence.items)


def _position(node: Node, index: int, default: int, may_be_end: bool = False) -> int:
    position, length = np.asarray(node.setting("position", index, default)).item(), len(_items(node))
    if not -length <= position < length + may_be_end:
        raise ValueError(f"the position {position} is outside a sequence of {length}")
    return position


@converter("SequenceEmpty", "SequenceConstruct")
def construct(b: Builder, node: Node) -> Tensor:
    return TensorList(items=node.inputs)


@converter("SequenceAt")
def item_at(b: Builder, node: Node) -> Tensor:
    return _items(node)[_position(node, 1, 0)]


@converter("SequenceInsert")
def insert(b: Builder, node: Node) -> Tensor:
    items = _items(node)
    items.insert(_position(node, 2, len(items), may_be_end=True), node.inputs[1])
    return TensorList(items=items)


@converter("SequenceErase")
def erase(b: Builder, node: Node) -> Tensor:
    items = _items(node)
    del items[_position(node, 1, -1)]
    return TensorList(items=items)


@converter("SequenceLength")
def length(b: Builder, node: Node) -> Tensor:
    return b.constant(len(_items(node)), INDEX)


@converter("SequenceMap")
def map_items(b: Builder, node: Node) -> list[Tensor]:
    count = len(_items(node))
    columns = [x.items if isinstance(x, TensorList) else [x] * count for x in node.inputs]
    rows = [node.importer.inline(node.attrs["body"], row, node.scope) for row in zip(*columns, strict=True)]
    return [TensorList(items=[row[at] for row in rows]) for at in range(len(node.proto.output))]


@converter("SplitToSequence")
def split_to_sequence(b: Builder, node: Node) -> Tensor:
    x, axis, sizes = node.inputs[0], node.axis(0), node.setting("split", 1, 1)
    if not isinstance(sizes, list) and x.shape[axis] > sizes * limits.OPS > 0:
        raise ValueError(f"its parts would be past the limit of {limits.OPS:,} ops")
    edges = [0, *accumulate(sizes)] if isinstance(sizes, list) else [*range(0, x.shape[axis], sizes), x.shape[axis]]
    if edges[-1] != x.shape[axis] or edges != sorted(edges) or edges[0]:
        raise ValueError(f"the sizes {sizes} do not divide up {x.shape[axis]}")
    parts = [b.slice(x, axis, start, stop) for start, stop in pairwise(edges)]
    if not (node.input(1) or node.attr("keepdims", 1)):
        parts = [b.reshape(part, x.shape[:axis] + x.shape[axis + 1 :]) for part in parts]
    return TensorList(items=parts)


@converter("ConcatFromSequence")
def concat_items(b: Builder, node: Node) -> Tensor:
    parts, is_stack = _items(node), node.attr("new_axis", 0)
    if not parts:
        raise ValueError("its sequence is empty")
    axis = node.axis(0, parts[0].rank + is_stack)
    return b.concat([b.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) if is_stack else x for x in parts], axis)


@converter("Optional")
def optional(b: Builder, node: Node) -> Tensor:
    return _Optional(items=node.inputs)


def _contents(node: Node) -> list[Tensor]:
    """A plain tensor or sequence counts as an optional that is filled."""
    return _items(node) if isinstance(node.input(0), _Optional) else node.inputs


@converter("OptionalHasElement")
def has_element(b: Builder, node: Node) -> Tensor:
    return b.constant(bool(_contents(node)), BOOL)


@converter("OptionalGetElement")
def get_element(b: Builder, node: Node) -> Tensor:
    if not _contents(node):
        raise ValueError("its optional is empty")
    return _contents(node)[0]
