"""Converter for ipusim.CustomGradient(results..., sources...), whose graph `backward` gives the sources' gradients."""

from ipucompiler.builder import Builder
from ipucompiler.graph import Tensor
from ipucompiler.importer.nodes import Node, converter
from ipucompiler.ops.custom_gradient import with_gradient


@converter("CustomGradient", domain="ipusim")
def custom_gradient(b: Builder, node: Node) -> list[Tensor]:
    backward = node.attrs["backward"]
    results, sources = node.inputs[: len(backward.input)], node.inputs[len(backward.input) :]
    if not node.importer.options.train:
        return results
    return with_gradient(b, results, sources, lambda gradients: node.importer.inline(backward, gradients, node.scope))
