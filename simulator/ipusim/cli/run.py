"""`ipusim run`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from ipucompiler.errors import Error, suggest
from ipusim import files
from ipusim.cli.flags import CompileFlags, ModelName, with_compile_flags, working

if TYPE_CHECKING:
    from ipucompiler.graph import Graph

DOES_NOT_FIT = 3


def _file(help: str) -> typer.models.OptionInfo:
    return Option(help=help, metavar="FILE", show_default=False)


@with_compile_flags
def run(
    model: ModelName,
    flags: CompileFlags,
    inputs: Annotated[Path | None, _file("Compute the outputs for the arrays in this .npz file.")] = None,
    outputs: Annotated[Path | None, _file("Write the outputs to this .npz file.")] = None,
    checkpoint: Annotated[
        Path | None, _file("With --train: resume from this file if it exists, and save to it.")
    ] = None,
    tile_exact: Annotated[bool, Option("--tile-exact", help="Compute tile by tile, checking the plans.")] = False,
    check: Annotated[
        bool, Option("--check", help="Compare with a float run, and name where the error starts.")
    ] = False,
    watch: Annotated[Path | None, _file("Write a page that steps through a tile-exact run, on up to 64 tiles.")] = None,
    json: Annotated[str | None, _file("Write the profile as JSON; with -, to standard output.")] = None,
    html: Annotated[Path | None, _file("Write the interactive report, one page that works offline.")] = None,
    trace: Annotated[Path | None, _file("Write the timeline as a Chrome trace, for Perfetto.")] = None,
    dump_graph: Annotated[
        list[str] | None, Option(help="Write the graph after a pass, as .dot or .json.", metavar="PASS=FILE")
    ] = None,
) -> None:
    """Say whether a model fits, how fast it runs and why; on request, compute its outputs.

    Exit status: 0 done, 2 bad input, 3 does not fit (every report is still written).
    """
    from rich.console import Console

    from ipusim.cli.computing import ValueFiles
    from ipusim.reports.terminal import report

    dumps = GraphDumps(dump_graph or [])
    reports = html, trace, None if json == "-" else json, *(path for _, path in dumps.wanted)
    files.check_destinations((outputs, checkpoint, watch, *reports), (model, inputs, flags.settings, flags.device))
    values = ValueFiles(inputs, outputs, checkpoint, watch, tile_exact, check)

    with working("Compiling"):
        executable = flags.compile(model, on_pass=dumps.observe)
    # Values come first: where shapes depend on them, it is the run that settles the profile.
    with working("Computing values"):
        findings = values.compute(executable)

    profile = executable.profile()
    if html:
        with working("Drawing the report"):
            profile.save_html(html)
    dumps.write()
    if trace:
        profile.save_trace(trace)
    if json == "-":
        print(profile.to_json())
    else:
        if json:
            profile.save(json)
        Console().print(report(profile.data))
    if findings:
        typer.echo(findings, err=json == "-")
    if not profile.fits:
        raise typer.Exit(DOES_NOT_FIT)


class GraphDumps:
    """Keeps the text of the graph after the passes that the user named, until the compilation has succeeded."""

    def __init__(self, requests: list[str]) -> None:
        from ipucompiler.passes.order import PASSES

        self.wanted = [(name, path) for name, _, path in (text.partition("=") for text in requests)]
        self.texts: dict[str, str] = {}
        for text, (name, path) in zip(requests, self.wanted, strict=True):
            if not path.endswith((".dot", ".gv", ".json")):
                raise Error(f"--dump-graph takes PASS=FILE.dot or PASS=FILE.json, not {text!r}.")
            if name not in ("import", *PASSES):
                raise Error(f"there is no pass {name!r}. {suggest(name, ['import', *PASSES])}")

    def observe(self, name: str, graph: "Graph") -> None:
        from ipucompiler.graph_export import to_dot, to_json

        for path in (path for wanted, path in self.wanted if wanted == name):
            self.texts[path] = to_json(graph) if path.endswith(".json") else to_dot(graph)

    def write(self) -> None:
        for path, text in self.texts.items():
            files.write_text(path, text)
