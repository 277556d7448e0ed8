"""`ipusim validate`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from ipusim import files
from ipusim.cli.flags import working

if TYPE_CHECKING:
    from ipusim.accuracy.comparison import Validation


def validate(
    measurements: Annotated[Path | None, Argument(help="Your own CSV file. Default: the published figures.")] = None,
    summary: Annotated[bool, Option("--summary", help="Leave out the single rows.")] = False,
    json: Annotated[
        str | None, Option(help="Write the results as JSON; with -, to standard output.", metavar="FILE")
    ] = None,
) -> None:
    """Simulate published experiments, and print predicted against measured."""
    import dataclasses
    from json import dumps

    from rich.console import Console

    from ipusim.accuracy import comparison
    from ipusim.reports import tables

    files.check_destinations([None if json == "-" else json], [measurements])
    with working("Simulating the experiments"):
        result = comparison.validate(measurements or comparison.PUBLISHED)
    text = dumps(dataclasses.asdict(result) | {"summaries": list(map(dataclasses.asdict, result.summaries))})
    if json == "-":
        print(text)
        return
    if json:
        files.write_text(json, text + "\n")
    console = Console()
    if not summary:
        console.print(tables.table(["experiment", "metric", ">predicted", ">measured", ">error"], _rows(result)), "")
    console.print(tables.table(["set", "kind", "metric", ">rows", ">median", ">90th pct"], _summaries(result)))
    for line in result.skipped:
        console.print(tables.text(f"Skipped {line}.", "yellow"))


def _rows(result: "Validation") -> list[list[str]]:
    rows = []
    for one in result.comparisons:
        figures = [f"{value:,.0f}" if value >= 1000 else f"{value:.4g}" for value in (one.predicted, one.measured)]
        error = f"{one.error:+.1%}" if one.metric != "fits" else "wrong" if one.error else "right"
        rows.append([f"{one.device} {one.experiment}", one.metric, *figures, error])
    return rows


def _summaries(result: "Validation") -> list[list[str]]:
    rows = []
    for one in result.summaries:
        errors = [f"{error:.1%}" for error in (one.median_error, one.p90_error)]
        verdicts = None if one.wrong_verdicts is None else [f"{one.wrong_verdicts} wrong", ""]
        rows.append([one.set, one.kind, one.metric, str(one.rows), *(verdicts or errors)])
    return rows
