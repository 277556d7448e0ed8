"""The ops of tile programs that are written by hand. Each updates in place the tensors that it is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ipucompiler.costs.vertices import copy_cycles
from ipucompiler.errors import Error
from ipucompiler.graph import Op, Shape
from ipucompiler.lowering import Lowering
from ipucompiler.ops import nested_steps
from ipucompiler.ops.control_flow import LOOP, conclude
from ipucompiler.ops.registry import OpDefinition, Results, like_input, register
from ipucompiler.program import Placed, Repeat, WholeCompute
from ipucompiler.tiles import views
from ipucompiler.tiles.layout import Layout
from ipucompiler.tiles.traffic import broadcast_need, overlap


@dataclass(frozen=True)
class Part:
    """Some elements of one of an op's inputs."""

    input: int
    ranges: tuple[range, ...]
    shape: Shape
    """Without the axes that were indexed by a number."""

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(kept.start, kept.stop if kept.stop >= 0 else None, kept.step) for kept in self.ranges)

    def of(self, array: np.ndarray) -> np.ndarray:
        """A view, which can be written to."""
        index: tuple[Any, ...] = (*self.slices, ...)
        return array[index].reshape(self.shape)

    def within(self, home: Layout) -> Layout:
        layout = views.reshaped(views.sliced(home, self.ranges), self.shape)
        assert layout is not None, "dropping axes of size 1 always works"
        return layout


@dataclass(frozen=True)
class Vertex:
    name: str
    tile: int
    function: Callable[..., object]
    reads: Sequence[Part]
    writes: Sequence[Part]
    cycles: float


def _written(op: Op) -> Results:
    """The tensors that an op writes are the first of its inputs."""
    return [(x.shape, x.dtype) for x in op.inputs[: op.attrs["written"]]]


def _update(lowering: Lowering, op: Op, reads: Sequence[Placed], codelet: str, cycles: np.ndarray) -> list[Placed]:
    results = [replace(home) for home in reads[: len(op.outputs)]]
    lowering.steps.append(WholeCompute(op=op, reads=reads, writes=results, codelet=codelet, tile_cycles=cycles))
    return results


def _lower_map(lowering: Lowering, op: Op) -> Placed:
    home = lowering.place(op.inputs[0], lambda: op.attrs["home"])
    home.buffers[0].use = op.attrs["use"]
    return home


def _execute(op: Op, *arrays: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each vertex gets copies of its own regions, and nothing else."""
    results = tuple(np.array(array) for array in arrays[: len(op.outputs)])
    for vertex in op.attrs["vertices"]:
        returned = vertex.function(*(np.array(part.of(arrays[part.input])) for part in vertex.reads))
        given = returned if isinstance(returned, tuple) else (returned,)
        if returned is None or len(given) != len(vertex.writes):
            count = 0 if returned is None else len(given)
            raise Error(f"{vertex.name} has {len(vertex.writes)} output(s), but its function returned {count}.")
        for part, value in zip(vertex.writes, map(np.asarray, given), strict=True):
            target = part.of(results[part.input])
            if np.squeeze(value).shape not in ((), np.squeeze(target).shape):
                raise Error(
                    f"{vertex.name} returned the shape {list(value.shape)} for an output of {list(part.shape)}."
                )
            if value.dtype.kind not in ("biuf" if target.dtype.kind == "f" else "biu"):
                raise Error(f"{vertex.name} returned {value.dtype} for an output of {op.inputs[part.input].dtype}.")
            target[...] = value.reshape(part.shape if value.size == target.size else ())
    return results


def _lower_execute(lowering: Lowering, op: Op) -> list[Placed]:
    vertices = op.attrs["vertices"]
    cycles = np.bincount([v.tile for v in vertices], [v.cycles for v in vertices], lowering.num_tiles)
    return _update(lowering, op, [lowering.place(x) for x in op.inputs], op.name, cycles)


def _lower_part(lowering: Lowering, op: Op) -> Placed:
    home, part = lowering.place(op.inputs[0]), op.attrs["part"]
    return lowering.view([home], part.within(home.layout), part.of, None)


def _copy(op: Op, *arrays: np.ndarray) -> tuple[np.ndarray, ...]:
    results = tuple(np.array(array) for array in arrays[: len(op.outputs)])
    for destination, source in zip(op.attrs["destinations"], arrays[len(results) :], strict=True):
        destination.of(results[destination.input])[...] = source
    return results


def _lower_copy(lowering: Lowering, op: Op) -> list[Placed]:
    """One exchange writes straight into all the destinations. Only what stays on its tile needs a vertex."""
    placed = [lowering.place(x) for x in op.inputs]
    homes, sources, parts = placed[: len(op.outputs)], placed[len(op.outputs) :], op.attrs["destinations"]
    needs = [
        broadcast_need(part.within(homes[part.input].layout), x.shape) for part, x in zip(parts, sources, strict=True)
    ]
    arrived = lowering.fetch(*zip(sources, needs, strict=True))
    local_bytes = np.zeros(lowering.num_tiles)
    for part, source, need, copy in zip(parts, sources, needs, arrived, strict=True):
        local_bytes += overlap(source.layout, need.layout) * source.element_bytes
        if copy.buffers != source.buffers:
            copy.buffers = homes[part.input].buffers
    return _update(lowering, op, [*homes, *arrived], "Copy", copy_cycles(local_bytes, 1) * (local_bytes > 0))


def _lower_repeat(lowering: Lowering, op: Op) -> list[Placed]:
    [body], homes = op.bodies, [lowering.place(x) for x in op.inputs]
    steps = nested_steps.lower_body(lowering, body, dict(zip(body.inputs.values(), op.inputs, strict=True)), {})
    lowering.steps.append(Repeat(op=op, count=op.attrs["trips"], body=steps, reads=homes))
    return conclude(lowering, homes, [replace(home) for home in homes])


# Map(tensor) gives it its `home`. Part(tensor) is a view of its `part`.
register("Map", OpDefinition(like_input, lambda op, x: x, _lower_map, is_view=True, is_exact=True, has_effect=True))
register(
    "Part",
    OpDefinition(
        lambda op: [(op.attrs["part"].shape, op.inputs[0].dtype)],
        lambda op, x: op.attrs["part"].of(x),
        _lower_part,
        is_view=True,
        is_exact=True,
    ),
)
# Execute(written..., read...) runs its `vertices`. Copy(written..., sources...) fills its `destinations`.
register("Execute", OpDefinition(_written, _execute, _lower_execute, has_effect=True))
register("Copy", OpDefinition(_written, _copy, _lower_copy, is_exact=True, has_effect=True))
# Repeat is a Loop whose state is all that its body touches, and stays where it is.
register("Repeat", replace(LOOP, lower=_lower_repeat, gradients=None))
