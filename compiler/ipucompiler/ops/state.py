"""Ops that touch what outlives a micro-batch: variables and the random seed."""

from functools import lru_cache

import numpy as np

from ipucompiler.costs.vertices import copy_cycles
from ipucompiler.formats import native
from ipucompiler.graph import Op, Shape
from ipucompiler.lowering import Lowering
from ipucompiler.ops.registry import OpDefinition, Results, register
from ipucompiler.program import Placed


def _infer_assign(op: Op) -> Results:
    variable, value = op.inputs
    if (variable.shape, variable.dtype) != (value.shape, value.dtype):
        raise ValueError(
            f"the variable {variable.name!r} ({variable.dtype}) cannot take {value.name!r} ({value.dtype})."
        )
    return [(variable.shape, variable.dtype)]


def _lower_assign(lowering: Lowering, op: Op) -> Placed:
    """Free if the value was computed in the variable's own memory."""
    value = lowering.place(op.inputs[1])
    variable = lowering.place(op.inputs[0], lambda: value.layout, value.minor)
    if (value.buffers, value.layout) == (variable.buffers, variable.layout):
        return lowering.view([value], value.layout, lambda whole: whole, value.minor)
    value = lowering.move(lowering.regroup(value, variable.minor), variable.layout)
    cycles = copy_cycles(variable.layout.elements, variable.element_bytes)
    return lowering.compute(
        "Copy", lambda _, piece: piece, [value], variable.layout, variable.dtype, cycles, variable.minor, variable
    )


# Assign(variable, value). Ops see the new value from the next micro-batch or update on, so an Assign must come
# after every read of its variable.
register(
    "Assign",
    OpDefinition(_infer_assign, lambda op, variable, value: value, _lower_assign, is_exact=True, has_effect=True),
)


@lru_cache(maxsize=1)
def _draw(distribution: str, shape: Shape, entropy: tuple[int, ...]) -> np.ndarray:
    generator = np.random.default_rng(entropy)
    return (generator.standard_normal if distribution == "normal" else generator.random)(shape, np.float32)


def _random(op: Op, seed: np.ndarray) -> np.ndarray:
    return _draw(op.attrs["distribution"], op.output.shape, (op.attrs["salt"], *seed.tolist()))


def _lower_random(lowering: Lowering, op: Op) -> Placed:
    """Each tile has a hardware generator, which gives a vector a cycle."""
    layout = lowering.linear(op.output)
    cycles = 200 + layout.elements * (1 if native(op.output.dtype) == "float" else 0.5)

    def vertex(box: int, seed: np.ndarray) -> np.ndarray:
        return _random(op, seed)[layout.region(box)]

    return lowering.compute("Random", vertex, [lowering.place(op.inputs[0])], layout, op.output.dtype, cycles)


# Random(SEED) draws from the standard "normal" or "uniform" distribution. Ops with the same `salt` draw the same.
register("Random", OpDefinition(lambda op: [(op.attrs["shape"], op.attrs["to"])], _random, _lower_random))
