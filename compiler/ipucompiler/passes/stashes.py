"""Keeps what one pipeline stage leaves for a later stage on the same IPU, once for each micro-batch in between."""

from collections import defaultdict

from ipucompiler.builder import Builder
from ipucompiler.graph import Graph, Kind, Op, Tensor
from ipucompiler.options import Options
from ipucompiler.sharding.copies import is_weight, view_beneath
from ipucompiler.sharding.placement import sort_by_stage, stage_of_result
from ipucompiler.target import Device


def stash_activations(graph: Graph, device: Device, options: Options) -> None:
    if not options.pipeline:
        return
    sort_by_stage(graph)
    (micro_batch, update), builder = graph.sections(), Builder(graph)
    first_reader = {x: op for op in reversed(micro_batch) for x in op.inputs}
    stashes_after: dict[Op, list[Op]] = defaultdict(list)
    restored: dict[tuple[Tensor, int], Tensor] = {}

    def in_stage(tensor: Tensor, reader: Op) -> Tensor:
        if tensor.kind is Kind.SEED or is_weight(tensor):
            return tensor
        maker = tensor.producer or first_reader[tensor]
        born = stage_of_result(maker) if tensor.producer else maker.stage
        if born < reader.stage and (tensor, reader.stage) not in restored:
            if view := view_beneath(tensor):
                # Several views of one tensor share its stash.
                source = in_stage(view.inputs[0], reader)
                restored[tensor, reader.stage] = builder.follow(reader).op(view.type, source, **view.attrs)
            else:
                restored[tensor, reader.stage] = through_stash(tensor, maker, born, reader)
        return restored.get((tensor, reader.stage), tensor)

    def through_stash(tensor: Tensor, maker: Op, born: int, reader: Op) -> Tensor:
        builder.follow(maker)
        builder.ipu, builder.stage = reader.ipu, born
        stash = builder.op("Stash", tensor, depth=reader.stage - born + 1)
        stash.name = f"{tensor.name} (stash)"
        stashes_after[maker].append(graph.ops.pop())
        return builder.follow(reader).op("Restore", stash)

    graph.ops = []
    for op in micro_batch:
        op.inputs = [in_stage(x, op) for x in op.inputs]
        graph.ops.append(op)
    graph.ops = [each for op in graph.ops for each in (op, *stashes_after.get(op, ()))] + update
    sort_by_stage(graph)
