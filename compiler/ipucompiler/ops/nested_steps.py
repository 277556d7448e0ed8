"""The steps that join the body of a loop or branch to what lies around it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from ipucompiler.costs.vertices import copy_cycles, dynamic_slice_cycles
from ipucompiler.graph import Graph, Kind, Tensor
from ipucompiler.lowering import Lowering
from ipucompiler.program import Exchange, Phase, Placed, Step, Use, WholeCompute, walk
from ipucompiler.tiles import mapping, views
from ipucompiler.tiles.layout import Layout, PerTile, ceil_div, join
from ipucompiler.tiles.traffic import Need, broadcast_need

_SEQUENCE_SHARE_OF_TILE = 1 / 64
"""A sequence that would take more of a tile than this spreads over the tiles that its slices leave free."""


@contextmanager
def collected(lowering: Lowering) -> Iterator[list[Step]]:
    """The steps added inside the block go to a list of their own."""
    outside, lowering.steps = (lowering.op, lowering.steps), []
    yield lowering.steps
    lowering.op, lowering.steps = outside


def cycles(lowering: Lowering, steps: Sequence[Step]) -> int:
    sync = lowering.device.exchange.sync_cycles
    timed = ((step, times) for step, times in walk(steps) if isinstance(step, Phase))
    return sum(times * (step.cycles + sync * isinstance(step, Exchange)) for step, times in timed)


def lower_body(
    lowering: Lowering, body: Graph, captured: Mapping[Tensor, Tensor], lent: dict[Tensor, Placed]
) -> list[Step]:
    """`captured` maps parameters to the tensors outside, and `lent` gathers where the bodies find those tensors.

    The body reads them in place. One that has no place yet, such as a weight, gets the layout that the body wants.
    """
    for inner, outer in captured.items():
        if outer.kind is not Kind.SEED and (outer in lent or lowering.is_placed(outer)):
            lowering.define(inner, lent.setdefault(outer, lowering.place(outer)))
    for op in body.ops:
        op.ipu, op.stage, op.phase = lowering.op.ipu, lowering.op.stage, lowering.op.phase
    with collected(lowering):
        lowering.lower_graph(body)
    steps = [step for op in body.ops for step in lowering.result.steps[op]]
    for inner, outer in captured.items():
        if outer not in lent and lowering.is_placed(inner) and (wanted := lowering.place(inner)).buffers:
            lent[outer] = _arranged(lowering, outer, wanted.layout, wanted.minor)
            _redirect(wanted, lent[outer], steps)
    return steps


def _arranged(lowering: Lowering, tensor: Tensor, layout: Layout, minor: int | None) -> Placed:
    return lowering.move(lowering.regroup(lowering.place(tensor, lambda: layout, minor), minor), layout)


def _redirect(parameter: Placed, source: Placed, steps: Sequence[Step]) -> None:
    """The parameter, and every view of it, turns out to be the source's memory."""
    [stand_in] = parameter.buffers
    for placed in (parameter, *(x for step, _ in walk(steps) for x in (*step.reads, *step.writes))):
        if stand_in in placed.buffers:
            placed.buffers = (*(buffer for buffer in placed.buffers if buffer is not stand_in), *source.buffers)


def own(lowering: Lowering, parameter: Tensor) -> Placed:
    """A parameter that has memory of its own, for as long as the loop runs."""
    placed = lowering.place(parameter)
    placed.buffers[0].use = Use.ACTIVATIONS
    return placed


def copy_into(lowering: Lowering, tensor: Tensor, home: Placed) -> Placed:
    source = _arranged(lowering, tensor, home.layout, home.minor)
    spent = copy_cycles(home.layout.elements, home.element_bytes)
    return lowering.compute("Copy", lambda _, piece: piece, [source], home.layout, home.dtype, spent, home.minor, home)


def tell_every_tile(lowering: Lowering, condition: Placed) -> None:
    """Each tile runs its own copy of the program, so each must learn which way to go."""
    tiles = (lowering.num_tiles,)
    lowering.fetch((condition, broadcast_need(mapping.grid(tiles, tiles, lowering.num_tiles), ())))


def _sequence_layout(lowering: Lowering, one: Placed, length: int) -> Layout:
    """Each tile holds its part of every slice, so that taking a slice needs no exchange, unless that crowds it."""
    layout = one.layout.without_empty_boxes()
    used, rank = np.unique(layout.tile, return_inverse=True)
    crowded_bytes = lowering.device.tile_bytes * _SEQUENCE_SHARE_OF_TILE
    wanted = ceil_div(int(layout.elements.max()) * one.element_bytes * length, int(crowded_bytes) + 1)
    groups = max(1, min(wanted, length, lowering.num_tiles // max(len(used), 1)))
    tiles = np.concatenate([used, np.setdiff1d(np.arange(lowering.num_tiles), used)])
    shape = (length, *layout.shape)
    parts = [
        Layout.of(
            shape,
            lowering.num_tiles,
            tiles[rank + group * len(used)],
            [mapping.share(mapping.whole(length), group, groups), *layout.axes()],
        )
        for group in range(groups)
    ]
    return join(shape, parts).without_empty_boxes()


def _last_slice(sequence: Placed) -> Layout:
    """Where the last slice lies. It stands for them all: if any needs an exchange, it does."""
    length, *shape = sequence.shape
    last = views.sliced(sequence.layout, (range(length - 1, length), *map(range, shape)))
    return last.with_axes(shape, last.axes()[1:])


def _behind_first_axis(minor: int | None) -> int | None:
    return None if minor is None else minor + 1


def sliceable(lowering: Lowering, sequence: Tensor, slot: Placed) -> Placed:
    layout = _sequence_layout(lowering, slot, sequence.shape[0])
    return _arranged(lowering, sequence, layout, _behind_first_axis(slot.minor))


def stack_for(lowering: Lowering, result: Placed, trips: int) -> Placed:
    return lowering.allocate(result.dtype, _sequence_layout(lowering, result, trips), _behind_first_axis(result.minor))


def read_slices(lowering: Lowering, sequences: Sequence[Placed], slots: Sequence[Placed]) -> None:
    taken = [
        slot if (layout := _last_slice(sequence)) == slot.layout else lowering.allocate(slot.dtype, layout, slot.minor)
        for sequence, slot in zip(sequences, slots, strict=True)
    ]
    _charge(lowering, "DynamicSlice", sequences, taken, [_slice_cycles(x) for x in taken])
    hand_over(lowering, taken, slots)


def write_slices(lowering: Lowering, results: Sequence[Placed], stacks: Sequence[Placed]) -> None:
    wanted = [(result, Need.exactly(_last_slice(stack))) for result, stack in zip(results, stacks, strict=True)]
    arrived = lowering.fetch(*wanted)
    _charge(lowering, "DynamicUpdate", arrived, stacks, [_slice_cycles(x) for x in arrived])


def _slice_cycles(one: Placed) -> PerTile:
    return dynamic_slice_cycles(one.layout.elements, one.element_bytes) * (one.layout.boxes > 0)


def hand_over(lowering: Lowering, results: Sequence[Placed], homes: Sequence[Placed]) -> None:
    """Copy results to where the next trip, or whatever follows, expects them."""
    moves = [(result, home) for result, home in zip(results, homes, strict=True) if result is not home]
    arrived = lowering.fetch(*((lowering.regroup(x, home.minor), Need.exactly(home.layout)) for x, home in moves))
    homes = [home for _, home in moves]
    spent = [copy_cycles(x.layout.elements, x.element_bytes) * (x.layout.boxes > 0) for x in homes]
    _charge(lowering, "Copy", arrived, homes, spent)


def _charge(
    lowering: Lowering, codelet: str, reads: Sequence[Placed], writes: Sequence[Placed], spent: Sequence[PerTile]
) -> None:
    """One compute set for all the tensors. The values are moved by the kernel of the loop or branch."""
    if spent:
        total = np.sum(spent, axis=0)
        lowering.steps.append(
            WholeCompute(op=lowering.op, reads=reads, writes=writes, codelet=codelet, tile_cycles=total)
        )
