"""Writes files whole or not at all."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from ipucompiler.errors import Error


@contextmanager
def replacing(destination: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """The destination keeps its old contents until the block has finished."""
    path = Path(destination)
    try:
        if path.exists() and not path.is_file():
            # A pipe or a device such as /dev/stdout must be written to, not replaced.
            with path.open("wb") as stream:
                yield stream
            return
        path = path.resolve()
        draft = path.with_name(f".{path.name[:40]}.{os.getpid()}.part")
        try:
            with draft.open("wb") as stream:
                if path.exists():
                    shutil.copymode(path, draft)
                yield stream
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as failure:
        raise Error(f"cannot write {destination}: {failure.strerror}.") from None


def write_text(destination: str | os.PathLike[str], text: str) -> None:
    with replacing(destination) as stream:
        stream.write(text.encode(errors="backslashreplace"))


def check_writable(destination: str | os.PathLike[str]) -> None:
    """Lets a command refuse a bad destination before it does any work."""
    path = Path(destination)
    try:
        if path.is_dir():
            raise Error(f"cannot write {destination}: it is a folder.")
        if not path.parent.is_dir():
            raise Error(f"cannot write {destination}: the folder {path.parent} does not exist.")
    except OSError as failure:
        raise Error(f"cannot write {destination}: {failure.strerror}.") from None


def check_destinations(
    destinations: Iterable[str | os.PathLike[str] | None], sources: Iterable[str | os.PathLike[str] | None]
) -> None:
    """As `check_writable`, for all that a command writes. None of it may replace a source or another result."""
    roles = {os.path.realpath(source): "reads" for source in sources if source and os.path.isfile(source)}  # noqa: PTH113
    for destination in (path for path in destinations if path is not None):
        if str(destination) == "-":
            raise Error("only --json and --csv take - for standard output. Name a file.")
        check_writable(destination)
        if role := roles.get(real := os.path.realpath(destination)):
            raise Error(f"cannot write {destination}: the command also {role} that file. Name another.")
        if Path(real).is_file() or not Path(real).exists():
            roles[real] = "writes another result to"
