"""A sweep's rows as a terminal table, as CSV and as a picture."""

import csv
import io
import os
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import Group, RenderableType

from ipucompiler.errors import Error, printable
from ipusim import files
from ipusim.reports import words
from ipusim.reports.tables import table, text, verdict
from ipusim.studies.measures import RESULTS, Row, best

PLOT_FORMATS = (".png", ".svg", ".pdf")

_ROWS_SHOWN = 500
_LINES_NAMED = 16


def varied_labels(rows: list[Row]) -> list[str]:
    return [label for label in rows[0] if label not in RESULTS and len({row[label] for row in rows}) > 1]


def describe(row: Row, labels: list[str]) -> str:
    return ", ".join(f"{label}={row[label]}" for label in labels)


def conclusion(rows: list[Row]) -> str:
    winner, failed = best(rows), sum(row["error"] is not None for row in rows)
    counts = f"{sum(row['fits'] for row in rows):,} of {len(rows):,} points fit" + f"; {failed:,} failed" * bool(failed)
    if not winner:
        return f"{counts}. `ipusim explain` lists what would make the model fit."
    where = describe(winner, varied_labels(rows)) or "the only setting"
    return f"Best: {where}, at {words.rate(winner['samples_per_second'])} samples/s. {counts}."


def report(rows: list[Row]) -> RenderableType:
    labels, winner = varied_labels(rows), best(rows)
    shown = [row for at, row in enumerate(rows) if at < _ROWS_SHOWN or row is winner]

    def cells(row: Row) -> list[Any]:
        settings = [str(row[label]) for label in labels]
        if row["error"]:
            return [*settings, "", "", "", text("error", "red")]
        fits = verdict(row["fits"]) + text("  * best" * (row is winner), "bold")
        rate, size = words.rate(row["samples_per_second"]), words.size(row["max_tile_bytes"])
        return [*settings, f"{row['cycles']:,}", rate, size, fits]

    headings = [*(label.removeprefix("memory_") for label in labels), ">cycles", ">samples/s", ">worst tile", "fits"]
    notes = [text(f"{describe(row, labels)}: {row['error']}", "red") for row in shown if row["error"]]
    if len(shown) < len(rows):
        notes.append(text(f"{len(rows) - len(shown):,} more rows are not shown. --csv FILE writes them all."))
    return Group(table(headings, map(cells, shown)), *notes, text(conclusion(rows), "bold"))


def to_csv(rows: list[Row]) -> str:
    stream = io.StringIO()
    lines = [list(rows[0]), *(row.values() for row in rows)]
    csv.writer(stream, lineterminator="\n").writerows(map(_inert, line) for line in lines)
    return stream.getvalue()


def _inert(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula, but not after an apostrophe."""
    if not isinstance(cell, str):
        return cell
    return "'" * cell.lstrip().startswith(("=", "+", "-", "@")) + printable(cell)


@dataclass(frozen=True)
class Curves:
    """One setting runs along the x axis, and each combination of the others is a line."""

    x_label: str
    lines: dict[str, list[Row]]

    @classmethod
    def of(cls, rows: list[Row]) -> "Curves":
        labels = varied_labels(rows)
        by_length = sorted(labels, key=lambda label: len({row[label] for row in rows}))
        x_label = "memory_proportion" if "memory_proportion" in labels else by_length[-1] if labels else "cycles"
        lines = defaultdict(list)
        for row in rows:
            if not row["error"]:
                lines[describe(row, [label for label in labels if label != x_label])].append(row)
        for line in lines.values():
            if not any(isinstance(row[x_label], str) for row in line):
                line.sort(key=lambda row: row[x_label] or 0)
        return cls(x_label, dict(lines))


def check_plottable(path: Path) -> None:
    from importlib.util import find_spec

    if path.suffix.lower() not in PLOT_FORMATS:
        raise Error(f"cannot plot to {path}: its name must end in one of {', '.join(PLOT_FORMATS)}.")
    if not find_spec("matplotlib"):
        raise Error("--plot needs matplotlib. Install ipusim with its `plot` extra, or use --html.")


def save_plot(rows: list[Row], title: str, capacity: int | None, path: str | os.PathLike[str]) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    curves, winner = Curves.of(rows), best(rows)
    panels = {"samples_per_second": ("throughput (samples/s)", 1), "max_tile_bytes": ("worst tile (KiB)", 1024)}
    with matplotlib.rc_context({"text.parse_math": False}):
        figure = Figure(figsize=(11, 4.5), layout="constrained")
        figure.suptitle(printable(f"{title}. Crosses do not fit" + "; the star is the best." * bool(winner)))
        for axes, (column, (label, unit)) in zip(figure.subplots(1, 2), panels.items(), strict=True):
            axes.set(xlabel=printable(words.kind(curves.x_label)), ylabel=label)
            axes.grid(alpha=0.3)
            for at, (name, line) in enumerate(curves.lines.items()):
                colour = matplotlib.colormaps["viridis"](0.78 * at / max(len(curves.lines) - 1, 1))
                xs, ys = [row[curves.x_label] for row in line], [row[column] / unit for row in line]
                axes.plot(xs, ys, color=colour, label=printable(name) if unit == 1 else None)
                for fits, marker in (True, "o"), (False, "x"):
                    marked = [at for at, row in enumerate(line) if row["fits"] == fits]
                    axes.plot(xs, ys, marker, color=colour, markevery=marked, markersize=5)
            if winner:
                axes.plot(winner[curves.x_label], winner[column] / unit, "*", color="#D55E00", markersize=16)
            if capacity and unit > 1:
                axes.axhline(capacity / unit, color="black", linestyle="--", label="tile memory")
            axes.set_ylim(0, 1.04 * axes.get_ylim()[1])
        if len(curves.lines) <= _LINES_NAMED and (capacity or len(curves.lines) > 1):
            figure.legend(loc="outside right center", frameon=False)
        with files.replacing(path) as stream:
            figure.savefig(stream, format=Path(path).suffix[1:].lower(), dpi=130)
