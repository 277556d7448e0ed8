"""Writes docs/poptorch-options.md: `python -m poptorch._options_page > docs/poptorch-options.md`."""

from poptorch.options import Options

_INTRODUCTION = """\
# PopTorch options

ipusim is an independent model, not Graphcore's software. Each setter of `poptorch.Options` is **modelled**, or is
**without effect** on a simulator, and then the report lists it if a script changes it.
[PopTorch scripts](poptorch.md) describes the front end.

This page is generated: `python -m poptorch._options_page > docs/poptorch-options.md`.
"""
_SECTIONS = {
    "modelled": ("Modelled", "what it does"),
    "without effect": ("Without effect", "why"),
}


def page() -> str:
    effects = {
        f"{prefix}{name}": setter.effect
        for prefix, group in Options().groups().items()
        for name, setter in group.setters().items()
    }
    lines = [_INTRODUCTION]
    for kind, (title, column) in _SECTIONS.items():
        rows = (f"| `{name}` | {effect.note} |" for name, effect in effects.items() if effect.kind == kind)
        lines += [f"## {title}", "", f"| setter | {column} |", "|---|---|", *rows, ""]
    return "\n".join(lines)


if __name__ == "__main__":
    print(page(), end="")
