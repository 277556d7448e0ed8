"""Ops that only renumber elements. They cost nothing until a consumer needs another layout."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from ipucompiler.builder import Builder, resized
from ipucompiler.costs.vertices import copy_cycles
from ipucompiler.graph import Op, Tensor
from ipucompiler.lowering import Lowering
from ipucompiler.ops.elementwise import Rates, lower_elementwise, sum_to_shape
from ipucompiler.ops.registry import OpDefinition, Results, definition, like_input, register
from ipucompiler.program import Placed
from ipucompiler.tiles import mapping, views
from ipucompiler.tiles.layout import Layout
from ipucompiler.tiles.traffic import Need

view = partial(OpDefinition, is_view=True, is_exact=True)


def _view(lowering: Lowering, op: Op, sources: Sequence[Placed], layout: Layout, minor: int | None) -> Placed:
    kernel = definition(op).kernel
    assert kernel
    return lowering.view(sources, layout, partial(kernel, op), minor)


def stored(lowering: Lowering, tensor: Tensor) -> Placed:
    """A view needs memory to look at, which a scalar inside the vertices does not have."""
    source = lowering.place(tensor)
    if not source.immediate:
        return source
    layout, cycles = source.layout, copy_cycles(source.layout.elements, source.element_bytes)
    return lowering.compute("Copy", lambda _, piece: piece, [source], layout, source.dtype, cycles)


def _lower_identity(lowering: Lowering, op: Op) -> Placed:
    source = stored(lowering, op.inputs[0])
    return _view(lowering, op, [source], source.layout, source.minor)


identity_view = partial(view, like_input, lambda op, x: x, _lower_identity, pull_back=lambda op, layout: layout)
register("Identity", identity_view(gradient=lambda builder, op, gradient, _: gradient))
register("Detach", identity_view(gradient=lambda *_: None))


def _infer_reshape(op: Op) -> Results:
    if math.prod(op.attrs["shape"]) != op.inputs[0].size:
        raise ValueError(f"they do not fill the shape {list(op.attrs['shape'])}.")
    return [(op.attrs["shape"], op.inputs[0].dtype)]


def _lower_reshape(lowering: Lowering, op: Op) -> Placed:
    source, shape = stored(lowering, op.inputs[0]), op.output.shape
    layout = views.reshaped(source.layout, shape)
    if layout is None:
        # A linear layout is the same in every shape.
        source = lowering.move(source, mapping.linear(source.shape, source.element_bytes, lowering.num_tiles))
        layout = mapping.linear(shape, source.element_bytes, lowering.num_tiles)
    minor = None if source.minor is None else views.reshaped_axis(source.shape, shape, source.minor)
    return _view(lowering, op, [source], layout, minor)


register(
    "Reshape",
    view(
        _infer_reshape,
        lambda op, x: x.reshape(op.output.shape),
        _lower_reshape,
        gradient=lambda builder, op, gradient, _: builder.reshape(gradient, op.inputs[0].shape),
        pull_back=lambda op, layout: views.reshaped(layout, op.inputs[0].shape),
    ),
)


def _infer_transpose(op: Op) -> Results:
    x, perm = op.inputs[0], op.attrs["perm"]
    if sorted(perm) != list(range(x.rank)):
        raise ValueError(f"{list(perm)} is not a permutation of their axes.")
    return [(tuple(x.shape[axis] for axis in perm), x.dtype)]


def _lower_transpose(lowering: Lowering, op: Op) -> Placed:
    source, perm = stored(lowering, op.inputs[0]), op.attrs["perm"]
    minor = None if source.minor is None else perm.index(source.minor)
    return _view(lowering, op, [source], views.transposed(source.layout, perm), minor)


def _inverse(op: Op) -> tuple[int, ...]:
    return tuple(np.argsort(op.attrs["perm"]).tolist())


register(
    "Transpose",
    view(
        _infer_transpose,
        lambda op, x: x.transpose(op.attrs["perm"]),
        _lower_transpose,
        gradient=lambda builder, op, gradient, _: builder.transpose(gradient, _inverse(op)),
        pull_back=lambda op, layout: views.transposed(layout, _inverse(op)),
    ),
)


def _slice(op: Op, x: np.ndarray) -> np.ndarray:
    return x[tuple(slice(kept.start, kept.stop if kept.stop >= 0 else None, kept.step) for kept in op.attrs["ranges"])]


def _lower_slice(lowering: Lowering, op: Op) -> Placed:
    source = stored(lowering, op.inputs[0])
    return _view(lowering, op, [source], views.sliced(source.layout, op.attrs["ranges"]), source.minor)


def _slice_gradient(builder: Builder, op: Op, gradient: Tensor, _: int) -> Tensor:
    """Zeros go between the kept elements, and around them."""
    for axis, (kept, size) in enumerate(zip(op.attrs["ranges"], op.inputs[0].shape, strict=True)):
        if kept.step < 0:
            gradient, kept = builder.slice(gradient, axis, None, None, -1), kept[::-1]
        if kept.step > 1 and len(kept) > 1:
            shape = gradient.shape
            column = builder.reshape(gradient, (*shape[: axis + 1], 1, *shape[axis + 1 :]))
            spaced = builder.reshape(
                builder.pad(column, axis + 1, 0, kept.step - 1), resized(shape, axis, len(kept) * kept.step)
            )
            gradient = builder.slice(spaced, axis, 0, kept[-1] - kept[0] + 1)
        gradient = builder.pad(gradient, axis, kept[0], size - kept[-1] - 1)
    return gradient


register(
    "Slice",
    view(
        lambda op: [(tuple(map(len, op.attrs["ranges"])), op.inputs[0].dtype)],
        _slice,
        _lower_slice,
        gradient=_slice_gradient,
    ),
)


def _infer_concat(op: Op) -> Results:
    first, axis = op.inputs[0], op.attrs["axis"]
    if any(x.rank != first.rank or resized(x.shape, axis, 0) != resized(first.shape, axis, 0) for x in op.inputs):
        raise ValueError(f"they differ on an axis other than {axis}.")
    return [(resized(first.shape, axis, sum(x.shape[axis] for x in op.inputs)), first.dtype)]


def _lower_concat(lowering: Lowering, op: Op) -> Placed:
    sources, axis = [stored(lowering, x) for x in op.inputs], op.attrs["axis"]
    layout = views.concatenated(tuple(source.layout for source in sources), axis)
    if layout is None:
        # Too many fragments: copy each part into its place in an even grid.
        layout = mapping.even_grid(op.output.shape, lowering.num_tiles)
        moves, start = [], 0
        for source in sources:
            ranges = [range(size) for size in layout.shape]
            ranges[axis] = range(start, start := start + source.shape[axis])
            moves.append((source, Need.exactly(views.sliced(layout, tuple(ranges)))))
        sources = lowering.fetch(*moves)
    return _view(lowering, op, sources, layout, next((x.minor for x in sources if x.minor is not None), None))


def _concat_gradient(builder: Builder, op: Op, gradient: Tensor, index: int) -> Tensor:
    axis = op.attrs["axis"]
    start = sum(x.shape[axis] for x in op.inputs[:index])
    return builder.slice(gradient, axis, start, start + op.inputs[index].shape[axis])


register(
    "Concat",
    view(
        _infer_concat,
        lambda op, *parts: np.concatenate(parts, op.attrs["axis"]),
        _lower_concat,
        gradient=_concat_gradient,
    ),
)

# Every element has one home, so a broadcast that is not absorbed by its consumer is a real copy.
register(
    "Expand",
    OpDefinition(
        lambda op: [(np.broadcast_shapes(op.inputs[0].shape, op.attrs["shape"]), op.inputs[0].dtype)],
        lambda op, x: np.broadcast_to(x, op.output.shape),
        partial(lower_elementwise, rates=Rates(0.5, 0.25, 0.5), kernel=lambda op, piece: piece),
        gradient=lambda builder, op, gradient, _: sum_to_shape(builder, gradient, op.inputs[0].shape),
        is_exact=True,
    ),
)
