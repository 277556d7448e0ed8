"""Converters for PopART's losses, and for the decoder that goes with CTC."""

import numpy as np

from ipucompiler.builder import Builder
from ipucompiler.formats import FLOAT, HALF, INDEX, widened
from ipucompiler.graph import Tensor
from ipucompiler.importer.graphcore import graphcore
from ipucompiler.importer.model_files import dtype_of
from ipucompiler.importer.nodes import Node, as_onnx
from ipucompiler.importer.reductions import log_sum_exp, positions_along
from ipucompiler.passes.rewriting import produced_by
from ipucompiler.training.marks import GRADIENT_PREFIX

_IMPOSSIBLE = -1e30
"""The logarithm of zero, kept finite so that no gradient becomes NaN."""


def _total(b: Builder, x: Tensor) -> Tensor:
    return b.reshape(b.reduce("ReduceSum", x, range(x.rank), widened(x.dtype)), ())


def _reduced(b: Builder, node: Node, losses: Tensor, count: Tensor | None = None) -> Tensor:
    reduction = node.attr("reduction", "Mean")
    if reduction not in ("Sum", "Mean", "None"):
        raise ValueError(f"the reduction {reduction!r} is none of Sum, Mean and None")
    if reduction == "None":
        return losses
    total = _total(b, losses)
    return b.cast(b.div(total, count or losses.size) if reduction == "Mean" else total, losses.dtype)


@graphcore("IdentityLoss")
def identity_loss(b: Builder, node: Node) -> Tensor:
    return _reduced(b, node, node.inputs[0])


@graphcore("L1")
def l1_loss(b: Builder, node: Node) -> Tensor:
    return b.scale(_reduced(b, node, b.op("Abs", node.inputs[0])), node.attrs["lambda"])


def _logarithms(b: Builder, node: Node, probabilities: Tensor) -> Tensor | None:
    """In training, those of a softmax come from its input: a probability that has underflowed has no gradient."""
    options, source, skipped = node.importer.options, probabilities, {probabilities.name}
    while view := produced_by(source, "Reshape", "Identity"):
        source = view.inputs[0]
        skipped.add(source.name)
    softmax, wanted = produced_by(source, "Softmax"), options.outputs or ()
    if not (options.train and softmax) or any(GRADIENT_PREFIX + name in wanted for name in skipped):
        return None
    if softmax.origin.annotations != b.origin.annotations:
        return None
    return b.reshape(b.op("LogSoftmax", *softmax.inputs, **softmax.attrs), probabilities.shape)


@graphcore("Nll")
def negative_log_likelihood(b: Builder, node: Node) -> Tensor:
    """The classes lie along the last axis."""
    scores, labels = node.inputs
    if labels.dtype.kind not in "iu":
        raise ValueError(f"Expected the label tensor to hold integers, not {labels.dtype}")
    if labels.shape != scores.shape[:-1]:
        raise ValueError(
            f"The label tensor must have shape {list(scores.shape[:-1])} to match all but the final dimension of the "
            f"probabilities tensor, not {list(labels.shape)}"
        )
    labels = b.cast(labels, INDEX)
    logarithms = scores if node.attr("inputIsLogProbability") else _logarithms(b, node, scores)
    is_label = b.op("Equal", b.reshape(labels, (*labels.shape, 1)), positions_along(b, scores, scores.rank - 1))
    picked = b.reshape(b.reduce("ReduceSum", b.op("Where", is_label, logarithms or scores, 0), [-1]), labels.shape)
    if not logarithms:
        floor = b.op("Max", picked, float(np.finfo(HALF).tiny) if scores.dtype == HALF else 1e-7)
        # The floor keeps the loss finite, and must not stop its gradient.
        picked = b.op(
            "Log", b.add(picked, b.op("Detach", b.sub(floor, picked))) if node.importer.options.train else floor
        )
    losses = b.op("Neg", picked)
    if "ignoreIndex" not in node.attrs:
        return _reduced(b, node, losses)
    counted = b.op("Not", b.op("Equal", labels, node.attrs["ignoreIndex"]))
    count = b.op("Max", _total(b, b.cast(counted, FLOAT)), 1)
    return _reduced(b, node, b.op("Where", counted, losses, 0), count)


@graphcore("Ctc")
def connectionist_temporal_classification(b: Builder, node: Node) -> Tensor:
    """The forward algorithm (Graves et al., 2006), over states that are the labels with blanks around them."""
    scores, blank = b.cast(node.inputs[0], FLOAT), node.attr("blank", 0)
    (steps, batch, classes), targets = scores.shape, b.cast(node.inputs[1], INDEX)
    input_lengths, target_lengths = (b.reshape(b.cast(x, INDEX), (batch, 1)) for x in node.inputs[2:])
    pairs = b.pad(b.reshape(b.op("Clip", targets, 0, classes - 1), (*targets.shape, 1)), 2, 1, 0, blank)
    states = b.pad(b.reshape(pairs, (batch, 2 * targets.shape[1])), 1, 0, 1, blank)
    [emitted] = as_onnx(b, node, "GatherElements", scores, b.expand(states, (steps, *states.shape)), axis=2)

    def shifted(x: Tensor, by: int, fill: float) -> Tensor:
        return b.slice(b.pad(x, 1, by, 0, fill), 1, 0, x.shape[1])

    position = positions_along(b, states, 1)
    cannot_skip = b.op("Equal", states, shifted(states, 2, blank))
    reached = b.op("Where", b.op("Equal", position, 0), 0, b.full(states.shape, _IMPOSSIBLE, FLOAT))
    for step in range(steps):
        routes = [reached, shifted(reached, 1, _IMPOSSIBLE)]
        routes.append(b.op("Where", cannot_skip, _IMPOSSIBLE, shifted(reached, 2, _IMPOSSIBLE)))
        merged = log_sum_exp(b, b.concat([b.reshape(route, (1, *states.shape)) for route in routes], 0), [0])
        advanced = b.reshape(b.add(merged, b.slice(emitted, 0, step, step + 1)), states.shape)
        reached = b.op("Where", b.op("Greater", input_lengths, step), advanced, reached)

    from_end = b.sub(b.mul(target_lengths, 2), position)
    is_final = b.op("Equal", from_end, b.op("Clip", from_end, 0, 1))
    losses = b.op("Neg", log_sum_exp(b, b.op("Where", is_final, reached, _IMPOSSIBLE), [1]))
    losses = b.op(
        "Where", b.op("Greater", losses, -_IMPOSSIBLE / 2), 0 if node.attr("zeroInfinity") else np.inf, losses
    )
    if node.attr("reduction", "Mean") == "Mean":
        losses = b.div(losses, b.cast(b.op("Max", target_lengths, 1), FLOAT))
    wanted = node.attr("outDataType")
    dtype = dtype_of(wanted, f"the result of {b.origin}") if wanted else node.inputs[0].dtype
    return b.cast(_reduced(b, node, b.reshape(losses, (batch,))), dtype)


@graphcore("CtcBeamSearchDecoder")
def beam_search(b: Builder, node: Node) -> list[Tensor]:
    defaults = {"blank": 0, "beam_width": 100, "top_paths": 1}
    return b.append("CtcBeamSearch", node.inputs, **{key: node.attr(key, defaults[key]) for key in defaults}).outputs
