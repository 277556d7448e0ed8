"""What `ipusim explain` prints: frontiers, pictures of splits, and remedies."""

from collections import Counter
from collections.abc import Iterator
from itertools import zip_longest

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from ipucompiler.errors import Error, suggest
from ipucompiler.graph import Op
from ipucompiler.planner.plan import Choice, Plan
from ipucompiler.planner.search import frontier
from ipucompiler.target import Device
from ipusim.executable import Executable
from ipusim.profiler import row_name
from ipusim.reports import words
from ipusim.reports.tables import table, text
from ipusim.studies.plans import Cut, least_proportion, matrices, planned_ops
from ipusim.studies.remedies import Remedy, remedies

_SHAPES_SHOWN = 12
_CHART_COLUMNS, _CHART_ROWS = 60, 10
_GRID_COLUMNS, _GRID_ROWS = 7, 4


def explain(executable: Executable, op_name: str | None = None) -> RenderableType:
    """One op in depth. With no name: the verdict, any remedies, the planned ops, and the one that matters most."""
    if op_name is not None:
        return Group(*_named_op(executable, op_name))
    profile, by_name = executable.profile(), planned_ops(executable.graph)
    parts: list[RenderableType] = [text(profile.diagnosis()), ""]
    if not profile.fits:
        parts += [*_remedies(remedies(profile)), ""]
    if not by_name:
        return Group(*parts, "No op has a plan to choose, so the memory proportion has no effect on this model.")
    ops = [op for named in by_name.values() for op in named]
    at_peak = [op for op in ops if row_name(op) == profile.data["memory"]["worst_tile"]["peak_op"]]
    focus = max(at_peak or ops, key=lambda op: op.plan.plan.cycles)
    reason = "The op at the memory peak" if at_peak else "The dearest op"
    parts += [*_overview(ops, executable.program.device), "", f"{reason} follows; --op NAME shows any other.", ""]
    return Group(*parts, *_op(focus, executable.program.device))


def _named_op(executable: Executable, name: str) -> Iterator[RenderableType]:
    ops = [op for op in executable.graph.all_ops() if name in (op.name, row_name(op))]
    if not ops:
        names = {op.name for op in executable.graph.all_ops()}
        raise Error(f"the compiled model has no op {name!r}. {suggest(name, names)}")
    distinct = {(op.plan.plan, op.phase): op for op in ops if op.plan}
    if not distinct:
        cycles = sum(row["cycles"] for row in executable.profile().data["ops"] if row["name"] in map(row_name, ops))
        yield text(f"{name} ({ops[0].origin.type}) takes {cycles:,} cycles. It has no plan, so no proportion moves it.")
    for op in distinct.values():
        yield from _op(op, executable.program.device)
        yield ""


def _remedies(tried: list[Remedy]) -> Iterator[RenderableType]:
    def rows(fits: bool) -> list[list[str]]:
        return [
            [
                remedy.change,
                remedy.flags or "ipusim tune",
                words.size(remedy.row["max_tile_bytes"]),
                words.rate(remedy.row["samples_per_second"]),
            ]
            for remedy in tried
            if remedy.fits == fits
        ]

    if not rows(True):
        yield text("None of the changes that were simulated makes it fit.", "bold")
    for fits, heading in (True, "Fits with (simulated)"), (False, "Still too large with"):
        if rows(fits):
            yield table([heading, "how", ">worst tile", ">samples/s"], rows(fits))


def _overview(ops: list[Op], device: Device) -> Iterator[RenderableType]:
    counts = Counter(op.plan.plan for op in ops)
    first = {op.plan.plan: op for op in reversed(ops)}
    rows = []
    for plan in sorted(counts, key=lambda plan: -plan.cycles * counts[plan])[:_SHAPES_SHOWN]:
        fastest = frontier(plan.problem, device)[-1]
        needs = least_proportion(fastest.temp_bytes, device)
        figures = f"{plan.cycles:,}", words.size(plan.temp_bytes), f"{plan.cycles / fastest.cycles - 1:+.1%}"
        rows.append([row_name(first[plan]), str(counts[plan]), *figures, _proportion(needs)])
    yield table(["Planned ops", ">alike", ">cycles", ">temporary", ">vs fastest", ">fastest from"], rows)
    if len(counts) > len(rows):
        yield f"and {len(counts) - len(rows)} cheaper kinds."


def _proportion(value: float) -> str:
    return f"{value:.13f}".rstrip("0").ljust(8, "0") if value <= 1 else "never"


def _op(op: Op, device: Device) -> Iterator[RenderableType]:
    choice: Choice = op.plan
    chosen, plans = choice.plan, frontier(choice.plan.problem, device)
    sizes = ", ".join(f"{name} {size:,}" for name, size in chosen.to_dict()["sizes"].items())
    yield text(f"{row_name(op)} ({op.origin.type}): {sizes}", "bold")
    yield text(f"{_why(choice, plans, device)} {in_prose(chosen, device)}")
    yield ""
    yield _split_picture(chosen)
    yield ""
    if len(plans) > 1:
        yield _chart(plans, chosen)
        yield ""
    rows = [
        [
            "*" * (plan.temp_bytes == chosen.temp_bytes),
            _proportion(least_proportion(plan.temp_bytes, device)),
            f"{plan.temp_bytes:,}",
            f"{plan.cycles:,}",
            plan.in_words().removeprefix(f"{chosen.method.name} on "),
        ]
        for plan in plans
    ]
    yield table([">", ">proportion", ">temp bytes", ">cycles", f"plan ({chosen.method.name}, unless named)"], rows)
    yield (
        "Each plan holds from its proportion up to the next. Below the first, the bound is relaxed."
        " Cycles are the planner's estimates; the profile counts the exchange that the layouts really need."
    )


def _why(choice: Choice, plans: list[Plan], device: Device) -> str:
    plan, fastest = choice.plan, plans[-1]
    bound = f"A proportion of {choice.proportion:g} allows {words.size(choice.budget_bytes)} of temporaries on a tile."
    if choice.budget_relaxed:
        return (
            f"{bound} The leanest plan needs {words.size(plans[0].temp_bytes)}, so the bound was relaxed,"
            f" and this plan takes {words.size(plan.temp_bytes)}."
        )
    if plan.cycles == fastest.cycles:
        return f"{bound} The fastest plan needs only {words.size(plan.temp_bytes)}, so more would change nothing."
    return (
        f"{bound} This plan takes {words.size(plan.temp_bytes)}, and {plan.cycles / fastest.cycles - 1:.1%} more"
        f" cycles than the fastest, which needs {words.size(fastest.temp_bytes)}."
    )


def in_prose(plan: Plan, device: Device) -> str:
    splits = [f"{plan.dim_name(dim)} {parts:,} ways" for dim, parts in plan.splits.items() if parts > 1]
    sentences = [
        f"It uses {plan.tiles:,} of {device.tiles_per_ipu:,} tiles" + f", splitting {', '.join(splits)}" * bool(splits)
    ]
    if plan.depth > 1:
        sentences.append(f"Each result is summed from the partials of {plan.depth:,} tiles")
    if plan.serial.dim:
        sentences.append(f"To save memory it makes {plan.passes} passes over {plan.dim_name(plan.serial.dim)}")
    return ". ".join(sentences) + "."


def _split_picture(plan: Plan) -> RenderableType:
    picture, legend = Table.grid(padding=(0, 2)), dict[Cut, None]()
    grids = []
    for sign, (name, (rows, columns)) in zip(("x", "=", ""), matrices(plan).items(), strict=True):
        heading = f"{name}: {rows.parts:,} x {columns.parts:,} parts"
        grids += [Text("\n".join([heading, *_grid(rows, columns)]), no_wrap=True), Text(f"\n\n{sign}")]
        legend |= dict.fromkeys((rows, columns))
    picture.add_row(*grids)
    cuts = "; ".join(f"{cut.name} ({cut.size:,}) into {cut.parts:,}" for cut in legend)
    groups = plan.problem.groups
    per_group = f" The picture shows one of {groups:,} groups." * (groups > 1)
    return Group(picture, f"## is one tile's share. The cuts: {cuts}.{per_group}")


def _grid(rows: Cut, columns: Cut) -> Iterator[str]:
    """Dots stand for the parts that there is no room to draw."""
    across, down = min(columns.parts, _GRID_COLUMNS), min(rows.parts, _GRID_ROWS)
    rule = "+--" * across + "+"
    yield rule
    for row in range(down):
        cells = ["::" if row == down - 1 and rows.parts > down else "  "] * across
        if columns.parts > across:
            cells[-1] = ".."
        if row == 0:
            cells[0] = "##"
        yield f"|{'|'.join(cells)}|"
        yield rule


def _chart(plans: list[Plan], chosen: Plan) -> Text:
    """The staircase of cycles against temporary memory."""
    most_bytes, slowest, fastest = plans[-1].temp_bytes, plans[0].cycles, plans[-1].cycles

    def cell(plan: Plan) -> tuple[int, int]:
        row = round((slowest - plan.cycles) / max(slowest - fastest, 1) * (_CHART_ROWS - 1))
        return row, round(plan.temp_bytes / most_bytes * (_CHART_COLUMNS - 1))

    canvas = [[" "] * _CHART_COLUMNS for _ in range(_CHART_ROWS)]
    for plan, following in zip_longest(plans, plans[1:], fillvalue=plans[-1]):
        for column in range(cell(plan)[1], cell(following)[1]):
            canvas[cell(plan)[0]][column] = "-"
    for plan, mark in [*((plan, "o") for plan in plans), (chosen, "*")]:
        row, column = cell(plan)
        canvas[row][column] = mark
    labels = [f"{slowest:,}", *[""] * (_CHART_ROWS - 2), f"{fastest:,}"]
    margin = max(len(labels[0]), len("cycles"))
    lines = [f"{label:>{margin}} |{''.join(row)}" for label, row in zip(labels, canvas, strict=True)]
    axis = f"0{'temporary memory on a tile':^{_CHART_COLUMNS - 12}}{words.size(most_bytes):>11}"
    foot = [f"{'':{margin}} +{'-' * _CHART_COLUMNS}", f"{'':{margin}}  {axis}"]
    chart = Text("\n".join([f"{'cycles':>{margin}}  (* is the chosen plan)", *lines, *foot]), no_wrap=True)
    chart.highlight_regex(r"\*", "bold yellow")
    return chart
