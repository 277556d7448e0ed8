"""Figures and verdicts in words, shared by every report."""

from typing import Any

from ipucompiler.errors import printable

MEMORY_ERROR = 0.2
"""How far the memory model is typically off; see docs/accuracy.md."""


def size(count: float) -> str:
    for unit, scale in ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10):
        if abs(count) >= scale:
            return f"{count / scale:,.1f} {unit}"
    return f"{count:,.0f} B"


def duration(seconds: float) -> str:
    for unit, scale in ("s", 1), ("ms", 1e-3):
        if seconds >= scale:
            return f"{seconds / scale:,.3f} {unit}"
    return f"{seconds * 1e6:,.2f} us"


def rate(per_second: float) -> str:
    return f"{per_second:,.0f}" if per_second >= 100 else f"{per_second:.3g}"


def kind(name: str) -> str:
    return name.replace("_", " ")


def plan(op: dict[str, Any]) -> str:
    if not op["plan"]:
        return "estimated" if op["estimated"] else ""
    return op["plan"]["words"] + ("; bound relaxed" if op["plan"]["budget_relaxed"] else "")


def diagnosis(profile: dict[str, Any]) -> str:
    memory, capacity = profile["memory"], profile["device"]["tile_bytes"]
    worst = memory["worst_tile"]
    kinds = ", ".join(f"{kind(name)} {size(count)}" for name, count in worst["bytes_by_kind"].items())
    largest = ", ".join(f"{printable(entry['name'])} {size(entry['bytes'])}" for entry in worst["largest"][:3])
    return (
        f"The model {'fits' if memory['fits'] else 'does not fit'}: tile {worst['tile']} of IPU {worst['ipu']} needs"
        f" {memory['max_tile_bytes']:,} bytes and has {capacity:,}. Its peak is at {printable(worst['peak_op'])}:"
        f" {kinds}. The largest live then: {largest or 'none'}. {advice(profile)}"
    ).strip()


def advice(profile: dict[str, Any]) -> str:
    """What to try first, judged by what fills the worst tile."""
    memory = profile["memory"]
    if memory["fits"]:
        return ""
    by_kind, excess = memory["worst_tile"]["bytes_by_kind"], memory["max_tile_bytes"] - profile["device"]["tile_bytes"]
    if by_kind["temporaries"] > excess:
        return "Temporaries could make the room: try a lower --memory-proportion."
    if by_kind["temporaries"] + by_kind["activations"] > excess:
        return "Activations could make the room: try a smaller batch, or --precision fp16."
    return "Weights and code alone are too large: try --precision fp16, or more IPUs with --num-ipus."


def notes(profile: dict[str, Any]) -> list[str]:
    """What qualifies the figures."""
    ops, found = profile["ops"], [printable(note) for note in profile["notes"]]
    if abs(profile["memory"]["max_tile_bytes"] / profile["device"]["tile_bytes"] - 1) < MEMORY_ERROR:
        found.append(
            f"The worst tile is within {MEMORY_ERROR:.0%} of its capacity, so the verdict is within the model's error."
        )
    if relaxed := [op for op in ops if op["plan"] and op["plan"]["budget_relaxed"]]:
        found.append(
            f"No plan met the memory bound for {len(relaxed)} op(s), such as {printable(relaxed[0]['name'])},"
            " so it was relaxed until one did."
        )
    if estimated := [op for op in ops if op["estimated"]]:
        share = sum(op["cycles"] for op in estimated) / max(sum(op["cycles"] for op in ops), 1)
        types = ", ".join(sorted({printable(op["type"]) for op in estimated}))
        found.append(f"{share:.1%} of the ops' cycles are estimated, from a generic cost or an upper bound: {types}.")
    return found
