"""The result of profiling: plain data that can be stored, and the reports that are made from it."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ipucompiler.errors import Error
from ipusim.files import write_text

if TYPE_CHECKING:
    from ipucompiler.importer.model_files import Model
    from ipucompiler.program import Program
    from ipusim.engine.timeline import Timing

SCHEMA_VERSION = 1


@dataclass(repr=False)
class Profile:
    data: dict[str, Any]
    """As docs/profile.md describes it. `to_dict` gives a copy that is safe to change."""
    program: Program | None = field(default=None, compare=False)
    timing: Timing | None = field(default=None, compare=False)
    model: Model | None = field(default=None, compare=False)
    """Like `program` and `timing`, missing from a profile that was loaded from a file."""

    @property
    def fits(self) -> bool:
        return self.data["memory"]["fits"]

    @property
    def max_tile_bytes(self) -> int:
        return self.data["memory"]["max_tile_bytes"]

    @property
    def cycles(self) -> int:
        return self.data["cycles"]["total"]

    @property
    def seconds(self) -> float:
        return self.data["seconds"]

    @property
    def micro_batches_per_second(self) -> float:
        return self.data["micro_batches_per_second"]

    def to_dict(self) -> dict[str, Any]:
        return json.loads(self.to_json())

    def to_json(self) -> str:
        return json.dumps(self.data)

    def save(self, path: str | PathLike[str]) -> None:
        write_text(path, self.to_json() + "\n")

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Profile:
        from ipusim import profile_schema

        try:
            data = json.loads(Path(path).read_bytes())
        except OSError as failure:
            raise Error(f"cannot read the profile {path}: {failure.strerror}.") from None
        except (ValueError, RecursionError) as failure:
            raise Error(f"{path} is not JSON: {failure}.") from None
        if not isinstance(data, dict) or not {"schema_version", "device", "cycles", "memory", "ops"} <= data.keys():
            raise Error(f"{path} is not an ipusim profile. Make one with `ipusim run MODEL --json FILE`.")
        if data["schema_version"] != SCHEMA_VERSION:
            raise Error(f"{path} has schema_version {data['schema_version']!r}; this release reads {SCHEMA_VERSION}.")
        profile_schema.check(data, str(path))
        return cls(data)

    def save_trace(self, path: str | PathLike[str]) -> None:
        """Write the timeline as Chrome trace JSON, which Perfetto opens."""
        from ipusim.reports.trace import chrome_trace

        if self.timing is None:
            raise Error("a stored profile has no timeline. Compile the model again to trace it.")
        write_text(path, json.dumps(chrome_trace(self.timing, self.data["device"]["clock_hz"])))

    def to_html(self) -> str:
        """The interactive report, as one page that works offline."""
        from ipusim.reports.html.pages import profile_page

        return profile_page(self)

    def save_html(self, path: str | PathLike[str]) -> None:
        write_text(path, self.to_html())

    def _repr_html_(self) -> str | None:
        """For notebooks. The frame keeps the page's styles and scripts apart from the notebook's."""
        from html import escape

        if self.program is None:
            return None
        frame = '<iframe title="ipusim report" sandbox="allow-scripts" style="width:100%;height:900px;border:0"'
        return f'{frame} srcdoc="{escape(self.to_html())}"></iframe>'

    def diagnosis(self) -> str:
        """The verdict on memory, with its cause."""
        from ipusim.reports.words import diagnosis

        return diagnosis(self.data)

    def __str__(self) -> str:
        from ipusim.reports.terminal import plain_text

        return plain_text(self.data)

    def __repr__(self) -> str:
        verdict = "fits" if self.fits else "does not fit"
        return f"<Profile of {self.data.get('model')!r}: {self.cycles:,} cycles, {verdict}>"
