"""`ipusim explain`"""

from typing import Annotated

from typer import Option

from ipusim.cli.flags import CompileFlags, ModelName, with_compile_flags, working


@with_compile_flags
def explain(
    model: ModelName,
    flags: CompileFlags,
    op: Annotated[
        str | None, Option(help="The op to explain. Default: the one that matters most.", metavar="NAME")
    ] = None,
) -> None:
    """Show how an op trades temporary memory for cycles, and what would make a model fit."""
    from rich.console import Console

    from ipusim.reports import explanation

    with working("Simulating"):
        report = explanation.explain(flags.compile(model), op)
    Console(highlight=False).print(report)
