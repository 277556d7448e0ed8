"""Writes files whole or not at all."""

import os
from collections.abc import Iterator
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
        draft = path.with_name(f".{path.name}.{os.getpid()}.part")
        try:
            with draft.open("wb") as stream:
                yield stream
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as failure:
        raise Error(f"cannot write {destination}: {failure.strerror}.") from None


def write_text(destination: str | os.PathLike[str], text: str) -> None:
    with replacing(destination) as stream:
        stream.write(text.encode())


def check_writable(destination: str | os.PathLike[str]) -> None:
    """Lets a command refuse a bad destination before it does any work."""
    path = Path(destination)
    if path.is_dir():
        raise Error(f"cannot write {destination}: it is a folder.")
    if not path.parent.is_dir():
        raise Error(f"cannot write {destination}: the folder {path.parent} does not exist.")
