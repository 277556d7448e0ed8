"""The compiler from end to end: import, passes, lowering, scheduling, liveness."""

from ipucompiler import memory
from ipucompiler.errors import Error
from ipucompiler.graph import Graph
from ipucompiler.lowering import lower
from ipucompiler.ops.collectives import check_collectives
from ipucompiler.options import Options
from ipucompiler.passes.order import run_passes
from ipucompiler.program import Program
from ipucompiler.schedule import schedule
from ipucompiler.sharding.annotations import check_annotations
from ipucompiler.sharding.placement import sort_by_stage
from ipucompiler.target import Device


def compile_graph(graph: Graph, device: Device, options: Options) -> Program:
    """The passes rewrite `graph` in place."""
    _check_system(device, options)
    options.check_scopes(graph, device.num_ipus // options.replicas)
    check_annotations(graph, options)
    check_collectives(graph, options.replicas)
    _note_micro_batches(graph, options)
    if options.io_tiles:
        device = device.model_copy(update={"tiles_per_ipu": device.tiles_per_ipu - options.io_tiles})
    run_passes(graph, device, options)
    return build_program(graph, device, options)


def build_program(graph: Graph, device: Device, options: Options) -> Program:
    """From a graph that has been through the passes."""
    sort_by_stage(graph)
    lowered = lower(graph, device, options)
    trees = schedule(graph, lowered, options)
    memories = [memory.analyse(tree, ipu, lowered, device, options.io_tiles) for ipu, tree in enumerate(trees)]
    return Program(device, options, graph, lowered, trees, memories)


def _check_system(device: Device, options: Options) -> None:
    if device.num_ipus % options.replicas:
        enough = -(-device.num_ipus // options.replicas) * options.replicas
        raise Error(
            f"{options.replicas} replicas do not divide the device's {device.num_ipus} IPU(s)."
            f" Change --replicas, or take a device with {enough} IPUs (--num-ipus {enough})."
        )
    if options.io_tiles >= device.tiles_per_ipu:
        raise Error(f"{options.io_tiles} I/O tiles leave none of an IPU's {device.tiles_per_ipu} tiles to compute.")


def _note_micro_batches(graph: Graph, options: Options) -> None:
    if options.accumulate > 1 and not options.train:
        graph.note(f"Without training there are no gradients, so accumulate={options.accumulate} has no effect.")
    if 1 < options.iterations < options.micro_batches:
        graph.note(
            f"A run makes whole weight updates of {options.accumulate} micro-batches, so it takes"
            f" {options.micro_batches} and not {options.iterations}."
        )
