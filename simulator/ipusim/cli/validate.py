"""`ipusim validate`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from ipucompiler.errors import printable
from ipusim import files
from ipusim.cli.flags import working

if TYPE_CHECKING:
    from rich.table import Table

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
    from rich.text import Text

    from ipusim.accuracy import comparison

    if json and json != "-":
        files.check_writable(json)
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
        console.print(_rows(result), "")
    console.print(_summaries(result))
    for line in result.skipped:
        console.print(Text(f"Skipped {printable(line)}.", "yellow"))


def _table(labels: list[str], figures: list[str], rows: list[list[str]]) -> "Table":
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(*labels, *(Column(name, justify="right", no_wrap=True) for name in figures), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    return table


def _rows(result: "Validation") -> "Table":
    rows = []
    for one in result.comparisons:
        figures = [f"{value:,.0f}" if value >= 1000 else f"{value:.4g}" for value in (one.predicted, one.measured)]
        error = f"{one.error:+.1%}" if one.metric != "fits" else "wrong" if one.error else "right"
        rows.append([f"{one.device} {one.experiment}", one.metric, *figures, error])
    return _table(["experiment", "metric"], ["predicted", "measured", "error"], rows)


def _summaries(result: "Validation") -> "Table":
    rows = []
    for one in result.summaries:
        errors = [f"{error:.1%}" for error in (one.median_error, one.p90_error)]
        verdicts = None if one.wrong_verdicts is None else [f"{one.wrong_verdicts} wrong", ""]
        rows.append([one.set, one.kind, one.metric, str(one.rows), *(verdicts or errors)])
    return _table(["set", "kind", "metric"], ["rows", "median", "90th pct"], rows)
