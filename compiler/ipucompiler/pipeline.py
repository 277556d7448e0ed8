"""The compiler from end to end: import, passes, lowering, scheduling, liveness."""

from ipucompiler import memory
from ipucompiler.graph import Graph
from ipucompiler.lowering import lower
from ipucompiler.options import Options
from ipucompiler.passes import run_passes
from ipucompiler.program import Program, Use
from ipucompiler.schedule import schedule
from ipucompiler.target import Device


def compile_graph(graph: Graph, device: Device, options: Options) -> Program:
    """The passes rewrite `graph` in place."""
    options.check_scopes(graph, device.num_ipus)
    run_passes(graph, device, options)
    lowered = lower(graph, device, options)
    trees = schedule(graph, lowered, options)
    weights = [buffer for placed in lowered.placed.values() for buffer in placed.buffers if buffer.use is Use.WEIGHTS]
    return Program(device, options, graph, lowered, trees, [memory.analyse(tree, weights, device) for tree in trees])
