"""Faults in how a script uses its IPUs, in PopART's words, which scripts match. The compiler reports all others."""

import onnx

from popart import model_files
from popart.annotations import IPU, STAGE
from popart.enums import VirtualGraphMode
from popart.exceptions import popart_exception
from popart.options import SessionOptions
from popart.session_model import stream_inputs


def check_system(graph: onnx.GraphProto, options: SessionOptions, num_ipus: int, batches: int, trains: bool) -> None:
    replicas, mode = options.getGlobalReplicationFactor(), options.virtualGraphMode
    if options.getAccumulationFactor() > 1 and not trains:
        raise popart_exception("Gradient Accumulation only available when training.")
    if replicas < 1 or num_ipus % replicas:
        raise popart_exception(
            f"The number of IPUs ({num_ipus}) must be a multiple of replicatedGraphCount ({replicas})."
        )
    if options.enablePipelining and mode is VirtualGraphMode.Off:
        raise popart_exception("Pipelining requires the 'virtualGraphMode' session option to not be Off.")
    available, nodes = num_ipus // replicas, _nodes_that_run(graph)
    stages = available
    if mode is VirtualGraphMode.Manual:
        ipus = _annotated_ipus(nodes, available)
        stages = len({_stage(node) for node in nodes})
        available = len(ipus)
        if options.enablePipelining:
            _check_flow(nodes)
    elif mode is VirtualGraphMode.ExecutionPhases:
        _check_range(nodes, available)
    elif mode is VirtualGraphMode.Auto and len(graph.node) < available:
        raise popart_exception(
            f"[AutoVirtualGraph] Couldn't find enough splits for {available} IPUs. The model has {len(graph.node)} ops."
        )
    if options.enablePipelining:
        _check_pipeline(options, available, 2 * stages - 1 if trains else stages, batches)


def _nodes_that_run(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Those that depend on an input or have been placed. The compiler finds an IPU for the rest."""
    flowing, nodes = {value.name for value in stream_inputs(graph)}, []
    for node in graph.node:
        flows = node.op_type != "Shape" and not flowing.isdisjoint(node.input)
        flowing.update(node.output if flows else ())
        if flows or (node.op_type != "Constant" and _annotation(node, IPU) is not None):
            nodes.append(node)
    return nodes


def _annotation(node: onnx.NodeProto, name: str, default: int | None = None) -> int | None:
    """A call may leave the placing to the nodes of its callee."""
    inner = (each for subgraph in model_files.subgraphs(node) for each in model_files.all_nodes(subgraph))
    return next((found.i for each in (node, *inner) for found in each.attribute if found.name == name), default)


def _stage(node: onnx.NodeProto) -> int:
    return _annotation(node, STAGE, _annotation(node, IPU)) or 0


def _check_flow(nodes: list[onnx.NodeProto]) -> None:
    made_in = {name: _stage(node) for node in nodes for name in node.output}
    backwards = ((node, name) for node in nodes for name in node.input if made_in.get(name, 0) > _stage(node))
    for node, name in backwards:
        raise popart_exception(
            f"Tensor {name} is consumed in an earlier pipeline stage than it is produced: in stage {_stage(node)} by "
            f"{_described(node)}, from stage {made_in[name]}. To return to an IPU, use builder.pipelineStage."
        )


def _annotated_ipus(nodes: list[onnx.NodeProto], available: int) -> set[int]:
    placed = {ipu for node in nodes if (ipu := _annotation(node, IPU)) is not None}
    if bare := [node for node in nodes if _annotation(node, IPU) is None]:
        if not placed:
            raise popart_exception(
                "SessionOptions flag virtualGraphMode is VirtualGraphMode::Manual, but no Ops have been annotated with "
                "virtual graph information. Use builder.virtualGraph, or VirtualGraphMode.Auto."
            )
        raise popart_exception(
            "Either all Ops in the main graph must have their virtual graph ids set, or none must. "
            f"{len(bare)} of {len(nodes)} have none, such as {_described(bare[0])}."
        )
    _check_range(nodes, available)
    return placed


def _check_range(nodes: list[onnx.NodeProto], available: int) -> None:
    for node in nodes:
        if not 0 <= (ipu := _annotation(node, IPU) or 0) < available:
            raise popart_exception(
                f"{_described(node)} has been assigned to an invalid virtual graph {ipu}. numIPUs = {available} "
                "for each replica."
            )


def _described(node: onnx.NodeProto) -> str:
    return f"{node.op_type} with outputs [{', '.join(node.output)}]"


def _check_pipeline(options: SessionOptions, ipus: int, stages: int, batches: int) -> None:
    if ipus < 2 and not options.enableExplicitMainLoops:
        raise popart_exception(f"Pipelining requires more than 1 IPU, and a replica uses {ipus}.")
    name, depth = "batchesPerStep", batches
    if options.accumulationFactor > 1:
        name, depth = "gradient accumulation factor", options.accumulationFactor
    if depth < stages:
        raise popart_exception(
            f"For pipelining, depth ({name}) must be at least the number of pipeline stages ({stages}), but is {depth}."
        )
