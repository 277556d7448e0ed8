"""Reads a few ops as a formula, so that a pattern need not list every order in which it can be written."""

from dataclasses import dataclass, field
from functools import cache

import numpy as np

from ipucompiler.graph import Graph, Op, Tensor
from ipucompiler.passes.rewriting import beneath, produced_by, scalar_value

_DEEPEST = 8
"""No pattern nests deeper, and looking further would make long chains slow."""


@dataclass
class Product:
    """`coefficient` times the tensors above, divided by those below."""

    coefficient: float = 1
    above: list[Tensor] = field(default_factory=list)
    below: list[Tensor] = field(default_factory=list)


def plain(tensor: Tensor) -> Tensor:
    """The same value under its first name, before any Identity or Reshape that leaves the shape as it was."""
    source = beneath(tensor, "Identity", "Reshape")
    return source if source.shape == tensor.shape else beneath(tensor, "Identity")


def made_by(tensor: Tensor, *op_types: str) -> Op | None:
    return produced_by(plain(tensor), *op_types)


class Algebra:
    def __init__(self, graph: Graph) -> None:
        self.readers = graph.consumers()
        self.scalar = cache(scalar_value)

    def product(self, tensor: Tensor) -> Product:
        """Multiplies out a tensor. A factor that something else reads too is left whole."""
        product, pending = Product(), [(plain(tensor), False, 0)]
        while pending:
            factor, is_below, depth = pending.pop()
            may_open = not depth or (len(self.readers[factor]) == 1 and depth < _DEEPEST)
            if may_open and (op := produced_by(factor, "Mul", "Div", "Reciprocal", "Identity")):
                divides = {"Div": (False, True), "Reciprocal": (True,)}.get(op.type, (False, False))
                pending += [(x, is_below != flips, depth + 1) for x, flips in zip(op.inputs, divides, strict=False)]
            elif value := self.scalar(factor):
                product.coefficient *= 1 / value if is_below else value
            else:
                (product.below if is_below else product.above).append(plain(factor))
        return product

    def polynomial(self, tensor: Tensor, x: Tensor, depth: int = 0) -> np.ndarray | None:
        """The coefficients of a tensor as a polynomial in `x`, with the highest power first."""
        if plain(tensor) is x:
            return np.array([1.0, 0.0])
        op = made_by(tensor, "Add", "Mul", "Div")
        if not op or depth == _DEEPEST:
            return None if (value := self.scalar(tensor)) is None else np.array([value])
        left, right = (self.polynomial(operand, x, depth + 1) for operand in op.inputs)
        if left is None or right is None:
            return None
        if op.type == "Div":
            return left / right if len(right) == 1 and right[0] else None
        return np.polyadd(left, right) if op.type == "Add" else np.convolve(left, right)

    def private_ops(self, root: Op, leaves: list[Tensor]) -> set[Op] | None:
        """The ops from the leaves to the root; None if anything outside reads a result other than the root's."""
        ops, pending = {root}, list(root.inputs)
        while pending:
            tensor = pending.pop()
            is_leaf = tensor.load or tensor in leaves or plain(tensor) in leaves
            if not is_leaf and (op := tensor.producer) and op not in ops:
                ops.add(op)
                pending += op.inputs
        is_private = all(self.readers[op.output] and ops.issuperset(self.readers[op.output]) for op in ops - {root})
        return ops if is_private else None
