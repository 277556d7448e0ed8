"""PopART's matmul serialisation: one product as several smaller ones in turn, which need less temporary memory."""

from collections.abc import Callable
from functools import reduce

from ipucompiler.builder import Builder
from ipucompiler.formats import widened
from ipucompiler.graph import Tensor
from ipucompiler.importer.nodes import Node

SERIALISATION_MODE = "__serialize_matmul_mode"

_SPLIT_AXES = {"input_channels": (-2, None), "reducing_dim": (-1, -2), "output_channels": (None, -1)}


def serialised_matmul(b: Builder, node: Node, matmul: Callable[[Builder, Tensor, Tensor], Tensor]) -> Tensor:
    (x, w), factor = node.inputs, node.attr("__serialize_matmul_factor", 1)
    x_axis, w_axis = _SPLIT_AXES[node.attrs[SERIALISATION_MODE]]
    if min(x.rank, w.rank) < 2:
        raise ValueError("only a product of matrices can be serialised")
    size = x.shape[x_axis] if x_axis else w.shape[-1]
    if factor < 1 or size % factor:
        raise ValueError(f"Invalid serialisation factor {factor} for a dimension of {size}: it must divide it")

    def part(tensor: Tensor, axis: int | None, index: int) -> Tensor:
        return b.slice(tensor, axis, index * size // factor, (index + 1) * size // factor) if axis else tensor

    # A generator, so that each partial product is added, and freed, before the next is made.
    products = (matmul(b, part(x, x_axis, index), part(w, w_axis, index)) for index in range(factor))
    if not (x_axis and w_axis):
        return b.concat(list(products), x_axis or -1)
    sum_type = widened(x.dtype) if node.attr("__serialize_matmul_precision") else x.dtype
    return b.cast(reduce(b.add, (b.cast(product, sum_type) for product in products)), x.dtype)
