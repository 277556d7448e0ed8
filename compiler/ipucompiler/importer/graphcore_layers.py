"""Converters for PopART's own layers: norms, its LSTM and spline convolutions."""

import numpy as np

from ipucompiler.builder import Builder
from ipucompiler.formats import FLOAT, INDEX
from ipucompiler.graph import Tensor
from ipucompiler.importer.graphcore import graphcore
from ipucompiler.importer.nodes import Node, as_onnx
from ipucompiler.importer.reductions import group_normalize
from ipucompiler.importer.shapes import take, take_known

_GATES_IN_ONNX_ORDER = np.array([1, 3, 0, 2])
"""PopLibs stores the forget, input, candidate and output gates; ONNX the input, output, forget and candidate."""

# The pieces of the uniform B-spline of each degree, as polynomials with the highest power first.
_SPLINE_PIECES = {
    1: np.array([[-1, 1], [1, 0]]),
    2: np.array([[1, -2, 1], [-2, 2, 1], [1, 0, 0]]) / 2,
    3: np.array([[-1, 3, -3, 1], [3, -6, 0, 4], [-3, 3, 3, 1], [1, 0, 0, 0]]) / 6,
}


@graphcore("GroupNormalization")
def group_norm(b: Builder, node: Node) -> list[Tensor]:
    """Gives the result, then the mean and the inverse standard deviation of each sample's groups."""
    (x, scale, shift), groups = node.inputs, node.attrs["num_groups"]
    channels, is_strided = x.shape[1], node.attr("strided_channels")
    if groups < 1 or channels % groups:
        raise ValueError(f"{groups} groups do not divide {channels} channels")

    def interleaved(tensor: Tensor, axis: int, columns: int) -> Tensor:
        grid = b.reshape(tensor, (*tensor.shape[:axis], channels // columns, columns, *tensor.shape[axis + 1 :]))
        return b.reshape(b.move_axis(grid, axis, axis + 1), tensor.shape)

    if is_strided:
        x, scale, shift = interleaved(x, 1, groups), interleaved(scale, 0, groups), interleaved(shift, 0, groups)
    result, mean, _, inverse_deviation = group_normalize(b, x, groups, scale, shift, node.attr("epsilon", 1e-5))
    statistics = [b.cast(b.reshape(statistic, (statistic.size,)), x.dtype) for statistic in (mean, inverse_deviation)]
    return [interleaved(result, 1, channels // groups) if is_strided else result, *statistics]


@graphcore("BatchNormalization")
def unbiased_batch_norm(b: Builder, node: Node) -> list[Tensor]:
    """As ONNX's, but the running variance takes the unbiased estimate, as in torch."""
    settings = {"epsilon": node.attr("epsilon", 1e-5), "momentum": node.attr("momentum", 0.9)}
    results = as_onnx(b, node, "BatchNormalization", *node.inputs, outputs=len(node.proto.output), **settings)
    if len(results) > 1:
        samples = node.inputs[0].size // results[4].size
        results[2] = b.add(results[2], b.mul(results[4], (1 - settings["momentum"]) / max(samples - 1, 1)))
    return results


@graphcore("NormalizeImage")
def normalize_image(b: Builder, node: Node) -> Tensor:
    """Three channels, on the last axis, are padded to the four that fill a vector."""
    image, offsets, scales = node.inputs
    if image.shape[-1] != 3:
        raise ValueError(f"the image must have 3 channels on its last axis, not {image.shape[-1]}")
    centred = b.sub(b.scale(b.cast(image, offsets.dtype), node.attr("scale", 1)), offsets)
    return b.pad(b.mul(centred, scales), image.rank - 1, 0, 1)


@graphcore("LSTM")
def lstm(b: Builder, node: Node) -> list[Tensor]:
    """Weights: [gate, input + hidden, hidden]. Biases: [gate, hidden]. State: [output or cell, batch, hidden]."""
    x, weights, biases, state, lengths = node.inputs[0], node.inputs[1], node.input(2), node.input(3), node.input(4)
    (steps, batch, width), hidden = x.shape, weights.shape[2]
    gates = b.transpose(take_known(b, weights, 0, _GATES_IN_ONNX_ORDER), (0, 2, 1))
    rows = b.reshape(gates, (1, 4 * hidden, width + hidden))
    if biases:
        biases = b.pad(b.reshape(take_known(b, biases, 0, _GATES_IN_ONNX_ORDER), (1, 4 * hidden)), 1, 0, 4 * hidden)
    initial = [b.slice(state, 0, part, part + 1) for part in range(2)] if state else []
    operands = [x, b.slice(rows, 2, 0, width), b.slice(rows, 2, width, None), biases, lengths, *initial]
    sequence, last, cell = as_onnx(b, node, "LSTM", *operands, outputs=3, hidden_size=hidden)
    last, cell = b.reshape(last, (batch, hidden)), b.reshape(cell, (batch, hidden))
    return [b.reshape(sequence, (steps, batch, hidden)) if node.attr("outputFullSequence", 1) else last, cell]


@graphcore("SplineBasis")
def spline_basis(b: Builder, node: Node) -> list[Tensor]:
    """For each edge, the weight and the index of every control point around it (Fey et al., 2018)."""
    (edges, rank), degree = node.inputs[0].shape, node.attr("degree", 1)
    if degree not in _SPLINE_PIECES:
        raise ValueError(f"the degree must be 1, 2 or 3, not {degree}")
    sizes, is_open = (b.cast(tensor, INDEX) for tensor in node.inputs[1:])
    pieces = np.indices([degree + 1] * rank).reshape(rank, -1).T[:, ::-1]
    spans = b.cast(b.sub(sizes, b.mul(is_open, degree)), FLOAT)
    position = b.reshape(b.mul(b.cast(node.inputs[0], FLOAT), spans), (edges, 1, rank))
    knot = b.op("Floor", position)
    fraction = b.sub(position, knot)
    factors, *coefficients = (b.constant(column[pieces], FLOAT) for column in _SPLINE_PIECES[degree].T)
    for coefficient in coefficients:
        factors = b.add(b.mul(factors, fraction), coefficient)
    is_earlier = b.constant(np.tri(rank, k=-1, dtype=bool))
    strides = b.reshape(b.reduce("ReduceProd", b.op("Where", is_earlier, sizes, 1), [1]), (rank,))
    offsets = b.mul(b.op("Mod", b.add(b.cast(knot, INDEX), b.constant(pieces, INDEX)), sizes), strides)
    basis = b.reduce("ReduceProd", factors, [2], node.inputs[0].dtype)
    index = b.reduce("ReduceSum", offsets, [2], np.dtype(np.int32))
    return [b.reshape(tensor, (edges, len(pieces))) for tensor in (basis, index)]


@graphcore("SplineWeighting")
def spline_weighting(b: Builder, node: Node) -> Tensor:
    x, weights, basis, index = node.inputs
    (edges, points), (_, width, columns) = basis.shape, weights.shape
    chosen = b.reshape(take(b, weights, 0, b.reshape(index, (index.size,))), (edges, points * width, columns))
    weighted = b.mul(b.reshape(basis, (edges, points, 1)), b.reshape(x, (edges, 1, width)))
    return b.reshape(b.op("MatMul", b.reshape(weighted, (edges, 1, points * width)), chosen), (edges, columns))
