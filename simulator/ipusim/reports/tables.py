"""Terminal tables whose cells are always plain text."""

from collections.abc import Iterable, Sequence

from rich.table import Table
from rich.text import Text

from ipucompiler.errors import printable


def text(words: str, style: str = "") -> Text:
    return Text(printable(words), style)


def table(headings: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> Table:
    """A heading that starts with ">" marks a column of figures."""
    result = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        figures = heading.startswith(">")
        title = text(heading.removeprefix(">"))
        result.add_column(title, justify="right" if figures else "left", no_wrap=figures, overflow="fold")
    for row in rows:
        result.add_row(*(cell if isinstance(cell, Text) else text(cell) for cell in row))
    return result


def verdict(fits: bool) -> Text:
    return Text("yes", "green") if fits else Text("no", "red")
