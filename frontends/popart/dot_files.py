"""PopART's DOT checkpoints: pictures of the compiler's graph between passes."""

import os
from collections.abc import Callable
from pathlib import Path

from ipucompiler.graph import Graph
from popart.exceptions import popart_exception
from popart.model_files import write_whole
from popart.options import SessionOptions

_CHECKPOINTS_AFTER_PASS = {
    "import": ["Fwd0"],
    "remove_dead_code": ["Fwd1"],
    "differentiate": ["Bwd0"],
    "expand_composites": ["PreAlias", "MainLoops"],
    "in_place": ["Final"],
}


def dot_writer(options: SessionOptions) -> Callable[[str, Graph], None] | None:
    """The compiler's `on_pass` callback, if any checkpoint is wanted."""
    wanted = {
        name.upper() for name in (*options.dotChecks, *os.environ.get("POPART_DOT_CHECKS", "").split(":")) if name
    }
    if not wanted:
        return None
    ops = range(max(options.firstDotOp, 0), options.finalDotOp)
    if not ops:
        raise popart_exception(
            f"Invalid dot range [{options.firstDotOp}, {options.finalDotOp}): it holds no op. Raise finalDotOp."
        )

    def write(pass_name: str, graph: Graph) -> None:
        from ipucompiler.graph_export import to_dot

        for checkpoint in _CHECKPOINTS_AFTER_PASS.get(pass_name, []):
            exists = checkpoint != "MainLoops" or options.enableExplicitMainLoops
            if exists and not wanted.isdisjoint({"ALL", checkpoint.upper()}):
                path = Path(options.logDir, f"{checkpoint}_{'r' if options.separateCallOpPdfs else 'all'}.dot")
                write_whole(path, to_dot(graph, ops=ops, names=options.dotOpNames).encode())

    return write
