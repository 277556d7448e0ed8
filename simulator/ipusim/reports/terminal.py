"""The one-screen report."""

import io
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from rich.columns import Columns
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.table import Table
from rich.text import Text

from ipucompiler.errors import printable
from ipusim.reports import words
from ipusim.reports.system_facts import system_facts

_BAR_CELLS = 40
_DEAREST_OPS = 5
# Each part has its own character as well as its colour, so the bars also read in a log file.
_MARKS = [("#", "blue"), ("=", "yellow"), ("+", "magenta"), ("o", "cyan"), ("~", "green"), ("-", "white")]


def report(profile: dict[str, Any]) -> RenderableType:
    facts = Table.grid(padding=(0, 2))
    facts.add_column(style="bold", no_wrap=True)
    facts.add_column()
    for label, value in _facts(profile):
        facts.add_row(label, Text(value) if isinstance(value, str) else value)
    notes = [Text(f"Note: {note}", style="yellow") for note in words.notes(profile)]
    return Group(_verdict(profile), facts, Text(), _DearestOps(profile["ops"]), *notes)


def plain_text(profile: dict[str, Any]) -> str:
    text = io.StringIO()
    Console(file=text, width=110, color_system=None, force_jupyter=False).print(report(profile))
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _verdict(profile: dict[str, Any]) -> Text:
    device = profile["device"]
    chips = f"{device['num_ipus']} x " * (device["num_ipus"] > 1)
    plural = "s" * (device["tiles_per_ipu"] > 1)
    return Text.assemble(
        printable(f"{profile['model']} on {device['name']} "),
        f"({chips}{device['tiles_per_ipu']:,} tile{plural} at {device['clock_hz'] / 1e9:g} GHz): ",
        ("fits", "bold green") if profile["memory"]["fits"] else ("does not fit", "bold red"),
    )


def _facts(profile: dict[str, Any]) -> Iterator[tuple[str, RenderableType]]:
    cycles, memory, capacity = dict(profile["cycles"]), profile["memory"], profile["device"]["tile_bytes"]
    total, worst = cycles.pop("total"), memory["worst_tile"]
    count = profile["micro_batches"] * profile["replicas"]
    yield (
        "Time",
        f"{words.duration(profile['seconds'])} ({total:,} cycles) for {count:,} micro-batch{'es' * (count > 1)}",
    )
    yield (
        "Throughput",
        f"{words.rate(profile['micro_batches_per_second'])} micro-batches/s,"
        f" {profile['flops_per_second'] / 1e12:.3g} TFLOP/s, {profile['share_of_peak']:.0%} of peak",
    )
    yield "Cycles", _bar(cycles, total)
    yield "", _legend({name: f"{spent / total:.0%}" if spent else "" for name, spent in cycles.items()})
    by_phase = Counter[str]()
    for op in profile["ops"]:
        by_phase[op["phase"]] += op["cycles"]
    if by_phase["backward"]:
        yield "Training", ", ".join(f"{phase} {spent / by_phase.total():.0%}" for phase, spent in by_phase.items())
    yield from system_facts(profile)
    used = memory["max_tile_bytes"]
    yield "Memory", _bar(worst["bytes_by_kind"], max(capacity, used)) + f" {words.size(used)} of {words.size(capacity)}"
    yield "", _legend({name: words.size(size) for name, size in worst["bytes_by_kind"].items()})
    yield "Worst tile", f"tile {worst['tile']} of IPU {worst['ipu']}, at {printable(worst['peak_op'])}"
    if worst["largest"]:
        yield "Largest", ", ".join(f"{printable(x['name'])} {words.size(x['bytes'])}" for x in worst["largest"][:3])
    if advice := words.advice(profile):
        yield "Advice", advice


def _bar(parts: Mapping[str, float], whole: float) -> Text:
    bar, filled = Text("["), 0.0
    for amount, (mark, colour) in zip(parts.values(), _MARKS, strict=False):
        start, filled = filled, filled + _BAR_CELLS * amount / max(whole, 1)
        bar.append(mark * (round(filled) - round(start)), colour)
    return bar + "." * (_BAR_CELLS - round(filled)) + "]"


def _legend(parts: Mapping[str, str]) -> Columns:
    entries = zip(parts.items(), _MARKS, strict=False)
    return Columns(
        [Text.assemble(mark, f" {words.kind(name)} {amount}") for (name, amount), mark in entries if amount], (0, 2)
    )


@dataclass
class _DearestOps:
    """Ops that are alike share a row. Plans stand beside the figures if there is room, and beneath them if not."""

    ops: list[dict[str, Any]]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        alike = defaultdict(list)
        for op in sorted(self.ops, key=lambda op: -op["cycles"]):
            alike[op["type"], f"{op['cycles']:,}", words.size(op["temp_bytes"]), words.plan(op)].append(op["name"])
        rows: list[tuple[str, ...]] = [("Dearest ops", "type", "cycles", "temporary", "")]
        for (op_type, *figures), (name, *others) in islice(alike.items(), _DEAREST_OPS):
            more = f" and {len(others):,} alike" if others else ""
            rows.append((_shortened(name, 42 - len(more)) + more, _shortened(op_type, 20), *figures))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        is_roomy = sum(widths) + 8 <= options.max_width
        for name, op_type, cycles, temporary, plan in rows:
            line = f"{name:{widths[0]}}  {op_type:{widths[1]}}  {cycles:>{widths[2]}}  {temporary:>{widths[3]}}"
            yield Text(f"{line}  {plan}".rstrip() if is_roomy else line, "bold" if cycles == "cycles" else "")
            if plan and not is_roomy:
                yield Text(f"  {plan}", "dim")


def _shortened(name: str, width: int) -> str:
    """Exporters write names as paths, whose ends say the most."""
    name = printable(name)
    return name if len(name) <= width else "..." + name[3 - width :]
