"""`ipusim sweep`"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from ipucompiler.errors import Error, printable
from ipusim import files
from ipusim.cli.alternatives import Both, varied
from ipusim.cli.flags import CompileFlags, ModelName, with_compile_flags

if TYPE_CHECKING:
    from ipusim.studies.sweep import Sweep

INTERRUPTED = 130


@with_compile_flags
def sweep(
    model: ModelName,
    flags: CompileFlags,
    both: Both = None,
    csv: Annotated[
        str | None, Option(help="Write one row a point; with -, to standard output.", metavar="FILE")
    ] = None,
    html: Annotated[Path | None, Option(help="Draw the sweep on an interactive page.", metavar="FILE")] = None,
    plot: Annotated[Path | None, Option(help="Draw the sweep as .png, .svg or .pdf.", metavar="FILE")] = None,
    workers: Annotated[int | None, Option(help="Local processes. Default: one for each core.", metavar="N")] = None,
    scheduler: Annotated[str | None, Option(help="Run on this Dask cluster.", metavar="ADDRESS")] = None,
) -> None:
    """Profile a grid of settings, and mark the best point that fits.

    Any setting takes a list (--dim batch=1,2,4) or an inclusive range (--memory-proportion 0.1:0.9:0.1).
    After an interruption, the same command goes on where it stopped.
    """
    from rich.console import Console

    from ipusim.reports import sweep as reports
    from ipusim.studies.sweep import Sweep

    outputs = [Path(path) for path in (None if csv == "-" else csv, html, plot) if path is not None]
    files.check_destinations(outputs, (model, flags.settings, flags.device))
    if plot:
        reports.check_plottable(plot)
    study = Sweep(model, varied(flags, both), flags.stored())
    journal = _journal_path(study, outputs)
    try:
        with _progress() as progress:
            resumed = study.run(workers, scheduler, journal, progress)
    except KeyboardInterrupt:
        kept = f" They are kept in {printable(str(journal))}, and the same command resumes." if journal else ""
        print(f"Interrupted after {len(study.rows()):,} of {len(study.points):,} points.{kept}", file=sys.stderr)
        raise typer.Exit(INTERRUPTED) from None
    if resumed:
        print(f"Resumed: {resumed:,} of {len(study.points):,} points were already done.", file=sys.stderr)

    rows = study.rows()
    if csv == "-":
        print(reports.to_csv(rows), end="")
    else:
        if csv:
            files.write_text(csv, reports.to_csv(rows))
        Console().print(reports.report(rows))
    if html:
        from ipusim.reports.html.pages import sweep_page

        files.write_text(html, sweep_page(rows, study.model.name, study.tile_bytes))
    if plot:
        reports.save_plot(rows, study.model.name, study.tile_bytes, plot)
    if journal:
        journal.unlink(missing_ok=True)
    if all(row["error"] for row in rows):
        raise Error(f"every point failed. The first: {rows[0]['error']}")


def _journal_path(study: "Sweep", outputs: list[Path]) -> Path | None:
    """Beside the results, or else in the current folder; named for the sweep, so that two never share one."""
    folders = [*(path.parent for path in outputs if path.is_file() or not path.exists()), Path()]
    folder = next((folder for folder in folders if os.access(folder, os.W_OK)), None)
    return folder / f"ipusim-sweep-{study.fingerprint[:8]}.partial" if folder else None


@contextmanager
def _progress() -> Iterator[Callable[[int, int], None]]:
    """A bar on a terminal. In a log, a line now and then."""
    import time

    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console, shown_at = Console(stderr=True), time.monotonic()
    # No refresh thread: workers are forked from this process.
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    bar = Progress(*columns, console=console, transient=True, auto_refresh=False, disable=not console.is_terminal)
    task = bar.add_task("Sweeping")

    def show(done: int, total: int) -> None:
        nonlocal shown_at
        bar.update(task, completed=done, total=total, refresh=True)
        if bar.disable and time.monotonic() - shown_at > 5:
            shown_at = time.monotonic()
            print(f"{done:,} of {total:,} points", file=sys.stderr)

    with bar:
        yield show
