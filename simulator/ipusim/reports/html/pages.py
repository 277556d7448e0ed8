"""Fills the templates in assets/."""

from collections.abc import Hashable, Iterator
from functools import cache
from importlib.resources import files
from typing import Any

import jinja2

from ipucompiler.errors import Error
from ipucompiler.options import DEFAULT_PROPORTION
from ipusim.profile import Profile
from ipusim.reports import sweep, words
from ipusim.reports.html.views import Views
from ipusim.studies.liveness import step_count
from ipusim.studies.measures import RESULTS, Row, best, results
from ipusim.studies.plans import effect_of
from ipusim.studies.remedies import remedies
from ipusim.studies.settings import Setup

SLIDER_STOPS = (1.0, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1, 0.05)

_SWEEP_COLUMNS = ("cycles", "samples_per_second", "max_tile_bytes", "fits", "error")
_SLIDER_BYTES = 8 * 10**6
_SLIDER_STEPS = 400_000
"""Past either, the slider goes without its lowest stops, whose programs are the longest."""


def profile_page(profile: Profile) -> str:
    if profile.program is None:
        raise Error("a stored profile cannot be drawn. Compile the model again, with --html FILE.")
    options, views = profile.program.options, Views()
    compiled_at = options.memory_proportion.get("default", DEFAULT_PROPORTION)
    stops = list(_stops(profile, compiled_at, views))
    data = {
        "device": profile.data["device"],
        "compiledAt": compiled_at,
        "stops": sorted(stops, key=lambda stop: stop["proportion"]),
        "views": views.packed,
        "names": list(views.names),
        "frontiers": views.frontiers,
    }
    return _render(
        "profile.html",
        data,
        profile=profile.data,
        remedies=[x for x in remedies(profile) if x.fits] if profile.model and not profile.fits else [],
        compiled_at=compiled_at,
        best=best(sorted(stops, key=lambda stop: abs(stop["proportion"] - compiled_at))),
        has_exceptions=bool(options.memory_proportion.keys() - {"default"}),
    )


def _stops(profile: Profile, compiled_at: float, views: Views) -> Iterator[Row]:
    """The slider moves the default proportion. Stops that lead to the same plans share one compilation.

    A hand-written tile program has no model to compile again, and so has one stop.
    """
    program, model = profile.program, profile.model
    assert program
    by_effect: dict[Hashable, Row] = {}
    steps = 0
    for proportion in dict.fromkeys((compiled_at, *SLIDER_STOPS)) if model else [compiled_at]:
        if (effect := effect_of(proportion, program)) not in by_effect:
            if sum(map(len, views.packed)) > _SLIDER_BYTES or steps > _SLIDER_STEPS:
                return
            setup = Setup.of(program).updated(Setup(options={"memory_proportion": {"default": proportion}}))
            shown = setup.compile(model).profile() if model and proportion != compiled_at else profile
            by_effect[effect] = results(shown) | {"view": views.add(shown)}
            steps += step_count(shown.program or program)
        yield {"proportion": proportion, **by_effect[effect]}


def sweep_page(rows: list[Row], model_name: str, tile_bytes: int | None) -> str:
    labels, winner = sweep.varied_labels(rows), best(rows)
    data = {
        "rows": [[row[label] for label in labels] + [row[name] for name in _SWEEP_COLUMNS] for row in rows],
        "labels": labels,
        "results": _SWEEP_COLUMNS,
        "x": sweep.Curves.of(rows).x_label,
        "best": next((at for at, row in enumerate(rows) if row is winner), None),
        "tileBytes": tile_bytes,
    }
    fixed = [label for label in rows[0] if label not in (*labels, *RESULTS)]
    return _render(
        "sweep.html", data, model=model_name, conclusion=sweep.conclusion(rows), fixed=sweep.describe(rows[0], fixed)
    )


def _render(template: str, data: dict[str, Any], **values: Any) -> str:
    return _environment().get_template(template).render(data=data, **values)


@cache
def _environment() -> jinja2.Environment:
    loader = jinja2.PackageLoader(__package__, "assets")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"size": words.size, "rate": words.rate}
    environment.globals["plotly"] = (files("plotly") / "package_data" / "plotly.min.js").read_text(encoding="utf-8")
    return environment
