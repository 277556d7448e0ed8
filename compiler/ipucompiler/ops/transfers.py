"""Ops that only move a tensor: to another IPU, through a stash, or to and from streaming memory."""

from dataclasses import replace
from functools import partial

import numpy as np

from ipucompiler.costs.vertices import dynamic_slice_cycles
from ipucompiler.graph import Op
from ipucompiler.lowering import Lowering
from ipucompiler.ops.registry import OpDefinition, like_input, register
from ipucompiler.program import LinkCopy, Placed, RemoteCopy

_transfer = partial(OpDefinition, like_input, lambda op, x, *_: x, is_exact=True)


def _same(whole: np.ndarray) -> np.ndarray:
    return whole


def _lower_ipu_copy(lowering: Lowering, op: Op) -> Placed:
    source = lowering.place(op.inputs[0])
    copy = lowering.allocate(source.dtype, source.layout, source.minor)
    # In a pipeline it arrives at the end of one trip, for the next.
    copy.buffers[0].outlives_trip = op.attrs["pipelined"]
    lowering.ipu = op.attrs["destination"]
    lowering.steps.append(
        LinkCopy.of([copy], op=op, reads=[source], writes=[copy], kernel=_same, source=op.ipu, destination=lowering.ipu)
    )
    return copy


def _lower_slot_copy(lowering: Lowering, op: Op) -> Placed:
    source = lowering.place(op.inputs[0])
    cycles = dynamic_slice_cycles(source.layout.elements, source.element_bytes)
    return lowering.compute(
        op.type, lambda _, piece: piece, [source], source.layout, source.dtype, cycles, source.minor
    )


def _lower_stash(lowering: Lowering, op: Op) -> Placed:
    slot = _lower_slot_copy(lowering, op)
    [buffer] = slot.buffers
    buffer.elements, buffer.outlives_trip = buffer.elements * op.attrs["depth"], True
    return slot


def _lower_load(lowering: Lowering, op: Op) -> Placed:
    stored = lowering.place(op.inputs[0])
    loaded = lowering.allocate(stored.dtype, stored.layout, stored.minor)
    lowering.steps.append(RemoteCopy.of([loaded], op=op, reads=[stored], writes=[loaded], kernel=_same, is_load=True))
    return loaded


def _lower_store(lowering: Lowering, op: Op) -> Placed:
    """Streaming memory is always read and written by the same tiles."""
    value = lowering.place(op.inputs[0])
    home = Placed(value.dtype, value.layout, (), value.minor)
    if op.inputs[1:]:
        home = lowering.place(op.inputs[1], lambda: value.layout, value.minor)
    value, stored = lowering.move(lowering.regroup(value, home.minor), home.layout), replace(home)
    lowering.steps.append(RemoteCopy.of([value], op=op, reads=[value], writes=[stored], kernel=_same, is_load=False))
    return stored


# IpuCopy(x) runs on x's IPU, and its result lies on the IPU `destination`.
register("IpuCopy", _transfer(_lower_ipu_copy))
# Stash(x) keeps the x of the last `depth` micro-batches, and Restore(stash) takes out the oldest.
register("Stash", _transfer(_lower_stash))
register("Restore", _transfer(_lower_slot_copy))
# RemoteLoad(weight) waits, as a view does, to learn which layout its reader wants.
register("RemoteLoad", _transfer(_lower_load, pull_back=lambda op, layout: layout))
# RemoteStore(value, variable) gives what an Assign of that variable then takes for free.
# Without a variable, it gives a tensor in streaming memory, for a later RemoteLoad.
register("RemoteStore", _transfer(_lower_store))
