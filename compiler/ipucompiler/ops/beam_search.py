"""Decodes the outputs of a network trained with CTC, by a beam search over prefixes (Hannun et al., 2014)."""

import heapq
from collections import defaultdict

import numpy as np

from ipucompiler.graph import Op
from ipucompiler.lowering import Lowering
from ipucompiler.ops.registry import OpDefinition, Results, register
from ipucompiler.program import Placed
from ipucompiler.tiles.layout import ceil_div

_LABEL = np.dtype(np.uint32)
_CYCLES_PER_CANDIDATE = 100
"""A guess: a sum of logarithms, a comparison and a step of a sort."""

Beams = dict[tuple[int, ...], list[float]]
"""For each prefix, the log probabilities of the paths to it that end in a blank, and of those that do not."""


def _infer(op: Op) -> Results:
    (steps, batch, classes), paths = op.inputs[0].shape, op.attrs["top_paths"]
    if op.inputs[1].shape != (batch,) or op.attrs["blank"] >= classes or not 0 < paths <= op.attrs["beam_width"]:
        raise ValueError("it needs one length a sequence, a blank among the classes and top_paths within the beam.")
    return [((batch, paths), op.inputs[0].dtype), ((batch, paths), _LABEL), ((batch, paths, steps), _LABEL)]


def _advance(beams: Beams, scores: list[float], blank: int, width: int) -> Beams:
    candidates: Beams = defaultdict(lambda: [-np.inf, -np.inf])

    def add(prefix: tuple[int, ...], ending: int, log_probability: float) -> None:
        candidates[prefix][ending] = np.logaddexp(candidates[prefix][ending], log_probability)

    for prefix, (after_blank, after_label) in beams.items():
        either = np.logaddexp(after_blank, after_label)
        for label, score in enumerate(scores):
            if label == blank:
                add(prefix, 0, either + score)
            elif prefix[-1:] == (label,):
                # A repeated label counts twice only with a blank between.
                add(prefix, 1, after_label + score)
                add((*prefix, label), 1, after_blank + score)
            else:
                add((*prefix, label), 1, either + score)
    return dict(heapq.nlargest(width, candidates.items(), key=lambda beam: np.logaddexp.reduce(beam[1])))


def _decode(op: Op, scores: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, ...]:
    probabilities = np.full(op.output.shape, -np.inf)
    label_counts, labels = (np.zeros(tensor.shape, _LABEL) for tensor in op.outputs[1:])
    for sequence, length in enumerate(lengths):
        beams: Beams = {(): [0.0, -np.inf]}
        for step_scores in scores[:length, sequence].tolist():
            beams = _advance(beams, step_scores, op.attrs["blank"], op.attrs["beam_width"])
        for rank, prefix in enumerate(list(beams)[: op.attrs["top_paths"]]):
            probabilities[sequence, rank] = np.logaddexp.reduce(beams[prefix])
            label_counts[sequence, rank] = len(prefix)
            labels[sequence, rank, : len(prefix)] = prefix
    return probabilities, label_counts, labels


def _lower(lowering: Lowering, op: Op) -> list[Placed]:
    """The steps follow one another; the candidates of a step spread over the tiles."""
    op.estimated = True
    steps, batch, classes = op.inputs[0].shape
    cycles = steps * ceil_div(batch * classes * op.attrs["beam_width"], lowering.num_tiles) * _CYCLES_PER_CANDIDATE
    return lowering.compute_whole(op.type, [lowering.place(x) for x in op.inputs], cycles)


register("CtcBeamSearch", OpDefinition(_infer, _decode, _lower))
