"""Trades cycles for memory: the backward pass computes activations again, from a few that were kept."""

from collections import defaultdict
from dataclasses import replace

from ipucompiler.graph import Graph, Op, Phase, Tensor
from ipucompiler.options import Options
from ipucompiler.passes.aliases import Storage
from ipucompiler.passes.dead_code import has_effect, remove_dead_code
from ipucompiler.target import Device
from ipucompiler.training.autodiff import copy_op
from ipucompiler.training.marks import asks_for_recomputation
from ipucompiler.training.segments import best_cuts


def recompute(graph: Graph, device: Device, options: Options) -> None:
    if not graph.training:
        return
    forward = [op for op in graph.ops if op.phase is Phase.FORWARD]
    chosen = {op for op in forward if asks_for_recomputation(op)}
    by_segments = options.recompute or graph.training.settings.checkpoints
    if not (by_segments or chosen):
        return
    storage, kept = Storage(graph), set(graph.training.checkpoints)
    saved = {root for op in graph.ops if op.phase is Phase.BACKWARD for x in op.inputs for root in storage[x]}
    stages = defaultdict(list)
    for op in forward:
        stages[op.stage, op.ipu].append(op)
    for stage, ops in stages.items() if by_segments else ():
        given = [at + 1 for at, op in enumerate(ops) if not kept.isdisjoint(op.outputs)]
        if options.pipeline and stage != max(stages):
            # Whatever is kept here is stashed several deep, so the stage starts again from its inputs.
            chosen.update(ops)
        elif given:
            chosen.update(ops[: given[-1]])
        elif options.recompute:
            last_cut, crossing = best_cuts(ops, saved, storage)
            chosen.update(ops[:last_cut])
            kept |= crossing
    again = {x for op in chosen if _can_repeat(op) for x in op.outputs if x not in kept}
    _compute_when_needed(graph, again)
    remove_dead_code(graph)


def _can_repeat(op: Op) -> bool:
    """What came from another IPU stays, and is not fetched again."""
    return not has_effect(op) and op.type != "IpuCopy"


def _compute_when_needed(graph: Graph, again: set[Tensor]) -> None:
    """Copy each tensor's op to just before the first backward op that needs it. Deep graphs rule out recursion."""
    copies: dict[Tensor, Tensor] = {}

    def missing(op: Op) -> list[Op]:
        producers = (x.producer for x in op.inputs if x in again and x not in copies)
        return [producer for producer in producers if producer and producer.ipu == op.ipu]

    ops, graph.ops = graph.ops, []
    for reader in ops:
        if reader.phase is Phase.BACKWARD:
            stack = [reader]
            while (needed := missing(stack[-1])) or len(stack) > 1:
                if needed:
                    stack.append(needed[0])
                else:
                    graph.ops.append(copy_op(replace(stack.pop(), phase=reader.phase, stage=reader.stage), copies))
            reader.inputs = [copies.get(x, x) for x in reader.inputs]
        graph.ops.append(reader)
