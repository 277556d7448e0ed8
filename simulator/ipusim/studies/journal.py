"""A file that takes each point of a sweep as it finishes, so that an interrupted sweep can go on."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ipucompiler.errors import Error
from ipusim import files
from ipusim.studies.measures import RESULTS, Row

_HEADER = json.dumps({"format": "ipusim sweep journal", "format_version": 1})


class Journal:
    """JSON lines. A point's key covers the model, the device and the options, so a stale result is never found."""

    def __init__(self, path: Path) -> None:
        files.check_writable(path)
        self.path = path

    def read(self) -> dict[str, Row]:
        try:
            header, *lines = self.path.read_text(errors="replace").splitlines() or [_HEADER]
        except FileNotFoundError:
            return {}
        except OSError as failure:
            raise Error(f"cannot read {self.path}: {failure.strerror}.") from None
        if header != _HEADER:
            raise Error(f"{self.path} is not a sweep journal that this release reads. Move it, or name another file.")
        rows = {}
        for line in lines:
            # A line that was cut short, as by a power failure, is a point still to run.
            with suppress(ValueError, LookupError, TypeError):
                key, row = json.loads(line)
                rows[key] = {name: row[name] for name in RESULTS}
        return rows

    def add(self, rows: Mapping[str, Row]) -> None:
        """Failures are left out: their cause may have gone by the next try."""
        lines = "".join(f"\n{json.dumps(entry)}" for entry in rows.items() if entry[1]["error"] is None)
        try:
            with self.path.open("a") as stream:
                stream.write(lines if stream.tell() else _HEADER + lines)
        except OSError as failure:
            raise Error(f"cannot write {self.path}: {failure.strerror}.") from None
