"""Fills the templates in assets/."""

import base64
import gzip
import json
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
from ipusim.studies.remedies import remedies
from ipusim.studies.settings import Setup

SLIDER_STOPS = (1.0, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1, 0.05)

_SWEEP_COLUMNS = ("cycles", "samples_per_second", "max_tile_bytes", "fits", "error")
_SLIDER_BYTES = 8 * 10**6
_SLIDER_STEPS = 400_000
"""Past either, the slider goes without its lowest stops, whose programs are the longest."""


def profile_page(profile: Profile) -> str:
    if profile.program is None or profile.model is None:
        raise Error("a stored profile cannot be drawn. Compile the model again, with --html FILE.")
    options, setup, views = profile.program.options, Setup.of(profile.program), Views()
    compiled_at = options.memory_proportion.get("default", DEFAULT_PROPORTION)
    stops, size, steps, cures = [], 0, 0, []
    for proportion in dict.fromkeys((compiled_at, *SLIDER_STOPS)):
        if size > _SLIDER_BYTES or steps > _SLIDER_STEPS:
            break
        scopes = options.memory_proportion | {"default": proportion}
        executable = setup.with_options(memory_proportion=scopes).compile(profile.model)
        view = _packed(views.of(executable.profile()))
        stops.append({"proportion": proportion, **results(executable), "view": view})
        size, steps = size + len(view), steps + step_count(executable.program)
        if proportion == compiled_at and not profile.fits:
            cures = [remedy for remedy in remedies(executable) if remedy.fits]
    data = {
        "device": profile.data["device"],
        "compiledAt": compiled_at,
        "stops": sorted(stops, key=lambda stop: stop["proportion"]),
        "names": list(views.names),
        "frontiers": views.frontiers,
    }
    return _render(
        "profile.html",
        data,
        profile=profile.data,
        remedies=cures,
        compiled_at=compiled_at,
        best=best(sorted(stops, key=lambda stop: abs(stop["proportion"] - compiled_at))),
        has_exceptions=bool(options.memory_proportion.keys() - {"default"}),
    )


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


def _packed(view: dict[str, Any]) -> str:
    text = json.dumps(view, separators=(",", ":"))
    return base64.b64encode(gzip.compress(text.encode(), compresslevel=4, mtime=0)).decode()


def _render(template: str, data: dict[str, Any], **values: Any) -> str:
    return _environment().get_template(template).render(data=data, **values)


@cache
def _environment() -> jinja2.Environment:
    loader = jinja2.PackageLoader(__package__, "assets")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"size": words.size, "rate": words.rate}
    environment.globals["plotly"] = (files("plotly") / "package_data" / "plotly.min.js").read_text(encoding="utf-8")
    return environment
