"""Writes the manual's page of options: `python -m popart.options_page > docs/popart-options.md`."""

from popart.options import Effect, option_effects
from popart.patterns import PATTERNS_OF_PASS
from popart.session_model import ANNOTATIONS_WITHOUT_EFFECT

_INTRODUCTION = """\
# PopART's options in ipusim

ipusim is an independent model of the IPU. It is not Graphcore's software.

Each field of `popart.SessionOptions` is modelled, has no effect on a simulator, or is refused.
`python -m popart.options_page` generates this page from the code.
"""
_SECTIONS = {
    "modelled": ("Modelled", "These change the compilation or the run.", "What it does"),
    "without effect": (
        "Without effect",
        "These are accepted. The profile's notes list those that a script set.",
        "Why",
    ),
    "refused": ("Refused", "A session raises `popart_exception` unless these are at their defaults.", "It needs"),
}


def _table(heading: tuple[str, str], rows: dict[str, list[str]]) -> str:
    lines = [f"| {', '.join(f'`{name}`' for name in names)} | {text} |" for text, names in rows.items()]
    return "\n".join([f"| {heading[0]} | {heading[1]} |", "|---|---|", *lines, ""])


def _section(kind: str, effects: dict[str, Effect]) -> str:
    title, sentence, column = _SECTIONS[kind]
    rows: dict[str, list[str]] = {}
    for name, effect in effects.items():
        if effect.kind == kind:
            rows.setdefault(effect.note, []).append(name)
    return f"## {title}\n\n{sentence}\n\n{_table(('Options', column), rows)}"


def options_page() -> str:
    passes = {f"`{name}`": list(patterns) for name, patterns in PATTERNS_OF_PASS.items()}
    patterns = (
        "## Patterns\n\nA pass of the compiler runs if any of its patterns is on. `FusePatterns` and `FoldBatchNorm` "
        "are ipusim's own.\nPopART's other patterns are accepted, and have no effect.\n\n"
        f"{_table(('Patterns', 'Pass'), passes)}"
    )
    methods = ", ".join(f"`{method}`" for method in ANNOTATIONS_WITHOUT_EFFECT.values())
    annotations = f"## Builder annotations without effect\n\nThe profile's notes list these too: {methods}.\n"
    return "\n".join([_INTRODUCTION, *(_section(kind, option_effects()) for kind in _SECTIONS), patterns, annotations])


if __name__ == "__main__":
    print(options_page(), end="")
