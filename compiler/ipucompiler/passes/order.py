"""The graph passes, in the order in which they run."""

from collections.abc import Callable

from ipucompiler.errors import Error, suggest
from ipucompiler.graph import Graph
from ipucompiler.options import Options
from ipucompiler.passes.assignments import order_assignments
from ipucompiler.passes.batch_norm import fold_batch_norm
from ipucompiler.passes.composites import expand_composites
from ipucompiler.passes.constants import fold_constants
from ipucompiler.passes.dead_code import remove_dead_code
from ipucompiler.passes.differentiate import differentiate
from ipucompiler.passes.identities import remove_identities
from ipucompiler.passes.in_place import in_place
from ipucompiler.passes.offloading import offload_activations
from ipucompiler.passes.partition import partition
from ipucompiler.passes.patterns import fuse_patterns
from ipucompiler.passes.precision import convert_precision
from ipucompiler.passes.recompute import recompute
from ipucompiler.passes.stashes import stash_activations
from ipucompiler.passes.streaming import stream_weights
from ipucompiler.passes.transposes import cancel_transposes
from ipucompiler.target import Device

Pass = Callable[[Graph, Device, Options], None]


def _everywhere(rewrite: Callable[[Graph], None]) -> Pass:
    """A pass that needs only the graph also runs on the bodies of loops and branches."""

    def run(graph: Graph, device: Device, options: Options) -> None:
        for op in graph.ops:
            for body in op.bodies:
                run(body, device, options)
        rewrite(graph)

    return run


PASSES: dict[str, Pass] = {
    "fold_constants": _everywhere(fold_constants),
    "fuse_patterns": _everywhere(fuse_patterns),
    "fold_batch_norm": _everywhere(fold_batch_norm),
    "cancel_transposes": _everywhere(cancel_transposes),
    "remove_identities": _everywhere(remove_identities),
    "remove_dead_code": _everywhere(remove_dead_code),
    "convert_precision": convert_precision,
    "differentiate": differentiate,
    "partition": partition,
    "recompute": recompute,
    "stash_activations": stash_activations,
    "offload_activations": offload_activations,
    "stream_weights": stream_weights,
    "expand_composites": _everywhere(expand_composites),
    "order_assignments": _everywhere(order_assignments),
    "in_place": _everywhere(in_place),
}
REQUIRED = (
    "convert_precision",
    "differentiate",
    "partition",
    "recompute",
    "stash_activations",
    "offload_activations",
    "stream_weights",
    "expand_composites",
    "order_assignments",
)


def run_passes(graph: Graph, device: Device, options: Options) -> None:
    optional = [name for name in PASSES if name not in REQUIRED]
    for name in options.disable_passes:
        if name not in optional:
            raise Error(f"there is no pass {name!r} that can be switched off. {suggest(name, optional)}")
    observe = options.on_pass or (lambda name, graph: None)
    observe("import", graph)
    for name, run in PASSES.items():
        if name not in options.disable_passes:
            run(graph, device, options)
        observe(name, graph)
