"""What `ipusim diff` prints."""

from collections.abc import Iterator
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from ipusim.reports import words
from ipusim.reports.tables import table, text
from ipusim.studies.diff import Changes, Difference, OpChange


def report(difference: Difference, most_ops: int) -> RenderableType:
    return Group(*_sections(difference, most_ops)) if difference else "The two profiles are the same."


def _sections(difference: Difference, most_ops: int) -> Iterator[RenderableType]:
    time = {("time" if name == "seconds" else f"{name} cycles"): pair for name, pair in difference.time.items()}
    for title, changes in ("Settings", difference.settings), ("Time", time), ("Memory (bytes)", difference.memory):
        if changes:
            yield table([title, "before", "after", ">change"], _rows(changes))
            yield ""
    if difference.tiles_changed is not None:
        yield f"Peak memory changed on {difference.tiles_changed:,} tile(s)."
    shown = difference.ops[:most_ops]
    yield f"{len(difference.ops):,} op(s) changed" + (
        f"; these {len(shown)} moved most, and --top N shows more." if len(shown) < len(difference.ops) else "."
    )
    if shown:
        yield table(["Op", ">cycles", ">change", "what else"], map(_op_row, shown))


def _rows(changes: Changes) -> Iterator[list[str]]:
    for name, (old, new) in changes.items():
        cells = [words.duration(value) if name == "time" else _value(value) for value in (old, new)]
        numbers = all(type(value) in (int, float) for value in (old, new))
        yield [words.kind(name), *cells, f"{new / old - 1:+.1%}" if numbers and old else ""]


def _value(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "-" if value is None else f"{value:,}" if isinstance(value, int | float) else str(value)


def _op_row(change: OpChange) -> list[Any]:
    old, new, notes = change.before, change.after, []
    if old and new:
        if old["ipu"] != new["ipu"]:
            notes.append(f"IPU {old['ipu']} -> {new['ipu']}")
        if old["temp_bytes"] != new["temp_bytes"]:
            notes.append(f"temporary {words.size(old['temp_bytes'])} -> {words.size(new['temp_bytes'])}")
        if words.plan(old) != words.plan(new):
            notes += [f"was {words.plan(old) or 'unplanned'}", f"now {words.plan(new) or 'unplanned'}"]
    else:
        notes.append("added" if new else "removed")
    cycles = f"{new['cycles']:,}" if new else "-"
    return [change.name, cycles, f"{change.cycles:+,}", Text("\n").join(map(text, notes))]
