"""Gives each op its IPU and pipeline stage, and inserts the copies between IPUs."""

from ipucompiler.errors import Error
from ipucompiler.graph import Graph
from ipucompiler.options import Options
from ipucompiler.passes.dead_code import remove_dead_code
from ipucompiler.sharding.annotations import annotated_split, is_manual
from ipucompiler.sharding.copies import Copier
from ipucompiler.sharding.placement import Split, pinned_split, place
from ipucompiler.target import Device


def partition(graph: Graph, device: Device, options: Options) -> None:
    available = device.num_ipus // options.replicas
    split = _choose_split(graph, device, options, available)
    if (used := len(set(split.ipus))) < available:
        graph.note(f"The model uses {used} of the {available} IPUs that a replica has.")
    if options.pipeline:
        _check_depth(graph, options, len(split.ipus))
    apply_split(graph, split, options)


def apply_split(graph: Graph, split: Split, options: Options) -> None:
    if len(split.ipus) > 1 or any(split.ipus):
        stage_ipus = place(graph, split, options.pipeline)
        Copier(graph, stage_ipus if options.pipeline else None).run()
        if "remove_dead_code" not in options.disable_passes:
            remove_dead_code(graph)


def _choose_split(graph: Graph, device: Device, options: Options, available: int) -> Split:
    if options.cuts is not None:
        if options.sharding == "off":
            raise Error("cuts were given, but sharding is off. Leave out one or the other.")
        return pinned_split(graph, options.cuts, available)
    if is_manual(graph, options):
        return annotated_split(graph, options, available)
    if options.sharding == "off" or available == 1:
        return Split({}, [0])
    # The search compiles trial splits, and so needs the passes that import this one.
    from ipucompiler.sharding.search import automatic_split

    return automatic_split(graph, device, options, available)


def _check_depth(graph: Graph, options: Options, parts: int) -> None:
    """Every stage must have a micro-batch to work on before the first one leaves."""
    stages, depth, flag = 2 * parts - 1 if graph.training else parts, options.iterations, "--iterations"
    if graph.training and (graph.defers_update or depth < stages):
        depth, flag = options.accumulate, "--accumulate"
    if depth < stages:
        raise Error(
            f"a pipeline of {stages} stages needs at least {stages} micro-batches"
            f"{' for each weight update' if graph.training else ''}, but has {depth}. Pass {flag} {stages} or more."
        )
    if parts == 1:
        graph.note("The pipeline has one stage, so nothing overlaps.")
    elif graph.training and not graph.defers_update:
        if graph.training.settings.all_clips or graph.training.settings.automatic_scaling:
            raise Error(
                "clipping and automatic loss scaling need every stage's gradients, so the pipeline must drain before"
                f" each update. Accumulate {stages} or more micro-batches."
            )
        graph.note("Without accumulation, hardware computes on weights some updates old. The values here do not.")
