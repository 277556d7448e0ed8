"""Automatic loss scaling: a factor on `loss_scaling` that doubles until gradients come near overflow, then halves."""

from collections.abc import Sequence

import numpy as np

from ipucompiler.builder import Builder
from ipucompiler.formats import FLOAT, HALF, is_float
from ipucompiler.graph import Op, Origin, Phase, Tensor
from ipucompiler.ops.registry import definition
from ipucompiler.training.settings import AutomaticScaling
from ipucompiler.training.step import TrainingStep
from ipucompiler.training.weight_update import new_variable

SCALE_FACTOR, UPDATES_AT_SCALE, LARGE_GRADIENTS = "LossScaleFactor___", "UpdatesAtScale___", "LargeGradients___"

_LARGEST_SCALE_IN_HALF, _LARGEST_SCALE, _SMALLEST_SCALE = 2.0**15, 2.0**32, 2.0**-14


def tracked_gradients(ops: Sequence[Op], settings: AutomaticScaling) -> list[Tensor]:
    backward = (op for op in ops if op.phase is Phase.BACKWARD and not definition(op).is_view)
    chosen = (op for op in backward if settings.tracked == "all" or op.type in ("MatMul", "Conv"))
    return [tensor for op in chosen for tensor in op.outputs if is_float(tensor.dtype) and tensor.size]


def adjust_scale(
    b: Builder, training: TrainingStep, gradients: Sequence[Tensor], origin: Origin, replicas: int
) -> None:
    """Counts the large elements of every micro-batch's gradients, and acts on the count every `period` updates."""
    settings = training.settings.automatic_scaling
    assert settings
    excess = b.constant(-settings.threshold * sum(gradient.size for gradient in gradients), FLOAT)
    for gradient in gradients:
        b.follow(gradient.producer or b.graph.ops[-1]).phase = Phase.BACKWARD
        edge = settings.edge * float(np.finfo(HALF if gradient.dtype == HALF else FLOAT).max)
        # Asking "not below" counts NaN too.
        is_large = b.op("Not", b.op("Less", b.op("Abs", gradient), edge))
        excess = b.add(excess, b.reduce("ReduceSum", b.flatten(b.cast(is_large, FLOAT)), [0]))

    b.origin, b.phase = origin, Phase.BACKWARD
    held = new_variable(b, LARGE_GRADIENTS, (1,), FLOAT)
    total = b.add(held, excess)
    if b.graph.defers_update:
        b.op("Assign", held, total)
        total = held

    b.phase = Phase.UPDATE
    counter, factor = new_variable(b, UPDATES_AT_SCALE, (), FLOAT), b.graph.variables[SCALE_FACTOR]
    count = b.op("Fmod", b.add(counter, 1), settings.period)
    is_due = b.op("Equal", count, 0)
    of_all = b.op("AllReduce", total, operator="sum", replicas=replicas) if replicas > 1 else total
    changed = b.op("Where", b.op("Greater", b.reshape(of_all, ()), 0), b.mul(factor, 0.5), b.mul(factor, 2))
    largest = _LARGEST_SCALE_IN_HALF if training.has_half_loss else _LARGEST_SCALE
    lowest = training.coefficient(None, lambda h: _SMALLEST_SCALE / h.loss_scaling)
    bounded = b.op("Clip", changed, lowest, training.coefficient(None, lambda h: largest / h.loss_scaling))
    b.op("Assign", factor, b.op("Where", is_due, bounded, factor))
    b.op("Assign", held, b.op("Where", is_due, 0, total))
    b.op("Assign", counter, count)
