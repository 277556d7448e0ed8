"""Reads the node attributes by which a model places itself: its IPU, pipeline stage and execution phase."""

from ipucompiler import limits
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


def _stage(origin: Origin, options: Options) -> int | None:
    stage = annotation(origin, STAGE)
    return _ipu(origin, options, limits.IPUS) if stage is None else stage


def is_manual(graph: Graph, options: Options) -> bool:
    if options.sharding or options.cuts is not None:
        return options.sharding == "manual" and options.cuts is None
    return any(_ipu(op.origin, options, 1) is not None for op in graph.ops)


def check_annotations(graph: Graph, options: Options) -> None:
    """Runs before the passes, which add nodes of their own and remove some of the model's."""
    if not is_manual(graph, options):
        return
    nodes = flowing_nodes(graph)
    bare = [node for node in nodes if _ipu(node, options, 1) is None]
    # Phases may be named for only some nodes. The others then join their inputs.
    if bare and (options.sharding or not options.phased):
        raise Error(
            f"{len(bare)} of {len(nodes)} nodes have no IPU, such as {bare[0]}. Manual sharding needs {IPU} on every"
            " node: annotate them, or pass --sharding auto."
        )
    if options.pipeline:
        stages = sorted({stage for op in graph.ops if (stage := _stage(op.origin, options)) is not None})
        for gap in (number for number, stage in enumerate(stages) if number != stage):
            raise Error(f"the pipeline has stages {stages}, but no stage {gap}. Number them from 0 without gaps.")


def annotated_split(graph: Graph, options: Options, num_ipus: int) -> Split:
    origins = dict.fromkeys(op.origin for op in graph.ops)
    ipus = {origin: ipu for origin in origins if (ipu := _ipu(origin, options, num_ipus)) is not None}
    needed = max(ipus.values(), default=0) + 1
    if needed > num_ipus:
        raise Error(
            f"{max(ipus, key=ipus.__getitem__)} is placed on IPU {needed - 1}, so a replica needs {needed} IPUs, but it"
            f" has {num_ipus}. Pass --num-ipus {needed * options.replicas}, or --sharding off."
        )
    if not (options.pipeline and ipus):
        return Split(ipus, range(needed))
    stages = {origin: _stage(origin, options) or 0 for origin in ipus}
    _check_flow(graph, stages)
    # The passes may have emptied a stage, such as one that held only a dropout.
    left = sorted(set(stages.values()))
    return Split({origin: left.index(stage) for origin, stage in stages.items()}, _stage_ipus(stages, ipus))


def _stage_ipus(stages: dict[Origin, int], ipus: dict[Origin, int]) -> list[int]:
    first: dict[int, Origin] = {}
    for origin, stage in stages.items():
        if ipus[other := first.setdefault(stage, origin)] != ipus[origin]:
            raise Error(
                f"pipeline stage {stage} has {other} on IPU {ipus[other]} and {origin} on IPU {ipus[origin]}."
                " A stage must lie on one IPU."
            )
    return [ipus[first[stage]] for stage in sorted(first)]


def _check_flow(graph: Graph, stages: dict[Origin, int]) -> None:
    for op in (op for op in graph.ops if op.phase is Phase.FORWARD and op.origin in stages):
        for source in (x.producer.origin for x in op.inputs if x.producer and x.kind is Kind.INTERMEDIATE):
            if stages.get(source, 0) > stages[op.origin]:
                raise Error(
                    f"{op.origin} in pipeline stage {stages[op.origin]} reads from {source} in stage {stages[source]}."
                    f" Data can only flow to later stages: to return to an IPU, give it a further {STAGE}."
                )
