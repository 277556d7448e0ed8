"""Einsum, as a chain of planned matrix products."""

import math
import re
from collections.abc import Container, Sequence
from itertools import combinations
from typing import NamedTuple

from ipucompiler.builder import Builder
from ipucompiler.graph import Tensor
from ipucompiler.importer.nodes import Node, converter


class _Term(NamedTuple):
    tensor: Tensor
    labels: str
    """One character for each axis."""


def _broadcast_labels(count: int) -> str:
    """Labels for the axes that an ellipsis stands for. They are counted from the right, and are not letters."""
    return "".join(chr(0x100 + place) for place in reversed(range(count)))


def _parse(equation: str, tensors: Sequence[Tensor]) -> tuple[list[_Term], str]:
    inputs, arrow, output = "".join(equation.split()).partition("->")
    parts = inputs.split(",")
    if len(parts) != len(tensors) or not all(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", x) for x in (*parts, output)):
        raise ValueError(f"{equation!r} is not an equation for {len(tensors)} input(s)")
    spans = [x.rank - len(part) + 3 if "..." in part else 0 for x, part in zip(tensors, parts, strict=True)]
    terms = [
        _Term(x, part.replace("...", _broadcast_labels(span)))
        for x, part, span in zip(tensors, parts, spans, strict=True)
    ]
    if not arrow:
        output = "..." + "".join(sorted(label for label in inputs if label.isalpha() and inputs.count(label) == 1))
    output = output.replace("...", _broadcast_labels(max(spans)))
    is_known = set(output) <= {label for term in terms for label in term.labels} and len(set(output)) == len(output)
    if not is_known or any(len(term.labels) != term.tensor.rank for term in terms):
        raise ValueError(f"{equation!r} does not match the dimensions of its inputs")
    return terms, output


def _arranged(b: Builder, term: _Term, *groups: str) -> Tensor:
    """One axis for each group of labels."""
    sizes = dict(zip(term.labels, term.tensor.shape, strict=True))
    moved = b.transpose(term.tensor, [term.labels.index(label) for label in "".join(groups)])
    return b.reshape(moved, [math.prod(sizes[label] for label in group) for group in groups])


def _without_repeats(b: Builder, term: _Term) -> _Term:
    """Axes of size 1 go, which settles broadcasting. A label that comes twice takes a diagonal, a strided slice."""
    axes = [axis for axis, size in enumerate(term.tensor.shape) if size != 1]
    x, labels = b.reshape(term.tensor, [term.tensor.shape[axis] for axis in axes]), [term.labels[axis] for axis in axes]
    while label := next((label for label in labels if labels.count(label) > 1), None):
        pair = [axis for axis, other in enumerate(labels) if other == label][:2]
        rest, size = [axis for axis in range(x.rank) if axis not in pair], x.shape[pair[0]]
        square = b.reshape(b.transpose(x, rest + pair), (*(x.shape[axis] for axis in rest), size * size))
        x, labels = b.slice(square, -1, None, None, size + 1), [*(labels[axis] for axis in rest), label]
    return _Term(x, "".join(labels))


def _summed(b: Builder, term: _Term, needed: Container[str]) -> _Term:
    x, axes = term.tensor, [axis for axis, label in enumerate(term.labels) if label not in needed]
    if not axes:
        return term
    total = b.reshape(b.reduce("ReduceSum", x, axes), [n for axis, n in enumerate(x.shape) if axis not in axes])
    return _Term(total, "".join(label for label in term.labels if label in needed))


def _contracted(b: Builder, left: _Term, right: _Term, needed: str, sizes: dict[str, int]) -> _Term:
    left, right = _summed(b, left, needed + right.labels), _summed(b, right, needed + left.labels)
    shared = [label for label in left.labels if label in right.labels]
    groups, inner = ("".join(label for label in shared if (label in needed) == kept) for kept in (True, False))
    rows, columns = ("".join(label for label in term.labels if label not in shared) for term in (left, right))
    x, w = _arranged(b, left, groups, rows, inner), _arranged(b, right, groups, inner, columns)
    labels = groups + rows + columns
    return _Term(b.reshape(b.op("MatMul" if inner else "Mul", x, w), [sizes[label] for label in labels]), labels)


@converter("Einsum")
def einsum(b: Builder, node: Node) -> Tensor:
    terms, output = _parse(node.attrs["equation"], node.inputs)
    sizes: dict[str, int] = {}
    for term in terms:
        for label, size in zip(term.labels, term.tensor.shape, strict=True):
            if size != 1 and sizes.setdefault(label, size) != size:
                raise ValueError(f"one of its labels has both the sizes {sizes[label]} and {size}")
    terms = [_without_repeats(b, term) for term in terms]

    def needed_after(pair: tuple[int, int]) -> str:
        return output + "".join(term.labels for at, term in enumerate(terms) if at not in pair)

    def result_size(pair: tuple[int, int]) -> int:
        return math.prod(sizes[x] for x in set(terms[pair[0]].labels + terms[pair[1]].labels) & set(needed_after(pair)))

    while len(terms) > 1:
        # The pair with the smallest result goes first.
        first, second = pair = min(combinations(range(len(terms)), 2), key=result_size)
        terms[first] = _contracted(b, terms[first], terms[second], needed_after(pair), sizes)
        del terms[second]
    return _arranged(b, _summed(b, terms[0], output), *(label if label in sizes else "" for label in output))
