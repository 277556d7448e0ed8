"""Two transposes that undo each other become an Identity, or a Reshape if one between them only adds or drops 1s."""

from ipucompiler.builder import Builder
from ipucompiler.graph import Graph, Op, Shape, Tensor
from ipucompiler.passes.rewriting import produced_by, rewrite


def cancel_transposes(graph: Graph) -> None:
    rewrite(graph, _cancel)


def _cancel(builder: Builder, second: Op) -> Tensor | None:
    if second.type != "Transpose":
        return None
    between = second.inputs[0]
    reshape = produced_by(between, "Reshape")
    first = produced_by(reshape.inputs[0] if reshape else between, "Transpose")
    if not first or _without_ones(first.output.shape) != _without_ones(between.shape):
        return None
    # Follow the axes longer than 1 through both transposes.
    source = first.inputs[0]
    arriving = iter(axis for axis in first.attrs["perm"] if source.shape[axis] != 1)
    origins = [None if size == 1 else next(arriving) for size in between.shape]
    order = [origin for axis in second.attrs["perm"] if (origin := origins[axis]) is not None]
    if order != sorted(order):
        return None
    if source.shape == second.output.shape:
        return builder.op("Identity", source)
    return builder.reshape(source, second.output.shape)


def _without_ones(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]
