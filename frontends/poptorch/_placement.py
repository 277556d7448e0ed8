"""Gives each node the IPU, and the stage or phase, of the block that it was called in."""

import logging

import onnx_ir as ir

from poptorch._annotations import VIEWS
from poptorch._captured import Placement
from poptorch._logging import logger
from poptorch._tracing import Trace, context_of
from poptorch.enums import ExecutionMode
from poptorch.errors import Error
from poptorch.strategies import Location

_NEED_NO_BLOCK = {*VIEWS, "Identity", "Detach"}


def place(graph: ir.Graph, trace: Trace) -> Placement:
    if not trace.blocks:
        return Placement()
    locations = _locations(graph, trace)
    num_ipus = 1 + max((location.ipu for location in locations.values()), default=0)
    mode = trace.strategy.mode
    if mode == ExecutionMode.Pipelined and num_ipus > 1:
        _check_stages({location.stage for location in (*trace.blocks.values(), *locations.values())})
    # A block may have left no op, as an idle dropout does.
    stages = sorted({location.stage for location in locations.values()})
    for node, location in locations.items():
        part = ("__pipeline_stage", stages.index(location.stage))
        if location.phase is not None:
            part = ("__execution_phase", location.phase)
        for name, number in (("__ipu_number", location.ipu), part):
            node.attributes.add(ir.AttrInt64(name, number))
    has_nothing_to_overlap = mode == ExecutionMode.Pipelined and num_ipus == 1
    return Placement(ExecutionMode.Sharded if has_nothing_to_overlap else mode, num_ipus, len(stages))


def _locations(graph: ir.Graph, trace: Trace) -> dict[ir.Node, Location]:
    locations, last = {}, Location()
    for node in graph:
        own = context_of(node, trace.contexts).location
        if own is None and node.op_type not in _NEED_NO_BLOCK:
            raise Error(f"No active Block for a {node.op_type} op: once a Block has ended, ops need a new one.")
        locations[node] = last = own or last
    return locations


def _check_stages(stages: set[int]) -> None:
    if gaps := sorted(set(range(max(stages))) - stages):
        raise Error(f"The blocks are in the pipeline stages {sorted(stages)}, and none is in stage {gaps[0]}.")


def log_places(graph: ir.Graph, trace: Trace) -> None:
    for node in graph if trace.blocks and logger.isEnabledFor(logging.DEBUG) else ():
        if (location := context_of(node, trace.contexts).location) and node.outputs:
            part = f"stage({location.stage})" if location.phase is None else f"phase({location.phase})"
            mode = trace.strategy.mode.name
            logger.debug("Placing %s with mode(%s), ipu(%d), %s", node.outputs[0].name, mode, location.ipu, part)
