"""Reads the node attributes by which a model places itself: its IPU, pipeline stage and execution phase."""

from ipucompiler.errors import Error
from ipucompiler.graph import Graph, Kind, Origin, Phase
from ipucompiler.options import Options
from ipucompiler.sharding.placement import Split, flowing_nodes

IPU, STAGE, EXECUTION_PHASE = "__ipu_number", "__pipeline_stage", "__execution_phase"


def annotation(origin: Origin, key: str) -> int | None:
    value = origin.annotations.get(key)
    if value is not None and not (isinstance(value, int) and value >= 0):
        raise Error(f"{origin} has {key} = {value!r}, which must be a whole number from 0 up.")
    return value


def _ipu(origin: Origin, options: Options, num_ipus: int) -> int | None:
    if (ipu := annotation(origin, IPU)) is not None:
        return ipu
    if options.phased and (phase := annotation(origin, EXECUTION_PHASE)) is not None:
        return phase % num_ipus
    return annotation(origin, STAGE) if options.pipeline else None


def is_manual(graph: Graph, options: Options) -> bool:
    if options.sharding or options.cuts is not None:
        return options.sharding == "manual" and options.cuts is None
    return any(_ipu(op.origin, options, 1) is not None for op in graph.ops)


def check_annotations(graph: Graph, options: Options) -> None:
    """Runs before the passes, which add nodes of their own and remove some of the model's."""
    if not is_manual(graph, options):
        return
    nodes = flowing_nodes(graph)
    if bare := [node for node in nodes if _ipu(node, options, 1) is None]:
        raise Error(
            f"{len(bare)} of {len(nodes)} nodes have no IPU, such as {bare[0]}. Manual sharding needs {IPU} on every"
            " node: annotate them, or pass --sharding auto."
        )


def annotated_split(graph: Graph, options: Options, num_ipus: int) -> Split:
    origins = dict.fromkeys(op.origin for op in graph.ops if op.phase is Phase.FORWARD)
    ipus = {origin: ipu for origin in origins if (ipu := _ipu(origin, options, num_ipus)) is not None}
    needed = max(ipus.values(), default=0) + 1
    if needed > num_ipus:
        raise Error(
            f"{max(ipus, key=ipus.__getitem__)} is placed on IPU {needed - 1}, so a replica needs {needed} IPUs, but it"
            f" has {num_ipus}. Pass --num-ipus {needed * options.replicas}, or --sharding off."
        )
    if not (options.pipeline and ipus):
        return Split(ipus, range(needed))
    stages = {origin: ipu if (stage := annotation(origin, STAGE)) is None else stage for origin, ipu in ipus.items()}
    _check_flow(graph, stages)
    return Split(stages, _stage_ipus(stages, ipus))


def _stage_ipus(stages: dict[Origin, int], ipus: dict[Origin, int]) -> list[int]:
    first: dict[int, Origin] = {}
    for origin, stage in stages.items():
        if ipus[other := first.setdefault(stage, origin)] != ipus[origin]:
            raise Error(
                f"pipeline stage {stage} has {other} on IPU {ipus[other]} and {origin} on IPU {ipus[origin]}."
                " A stage must lie on one IPU."
            )
    for gap in (stage for stage in range(len(first)) if stage not in first):
        raise Error(
            f"the pipeline has stages {sorted(first)}, and no node that computes anything is in stage {gap}."
            " Number the stages from 0 without gaps."
        )
    return [ipus[first[stage]] for stage in range(len(first))]


def _check_flow(graph: Graph, stages: dict[Origin, int]) -> None:
    for op in (op for op in graph.ops if op.phase is Phase.FORWARD and op.origin in stages):
        for source in (x.producer.origin for x in op.inputs if x.producer and x.kind is Kind.INTERMEDIATE):
            if stages.get(source, 0) > stages[op.origin]:
                raise Error(
                    f"{op.origin} in pipeline stage {stages[op.origin]} reads from {source} in stage {stages[source]}."
                    f" Data can only flow to later stages: to return to an IPU, give it a further {STAGE}."
                )
