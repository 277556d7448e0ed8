"""Runs the `ipusim` command in this process."""

import contextlib
import io
from typing import NamedTuple
from unittest import mock

from ipusim.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def ipusim_command(*words):
    out, err, status = io.StringIO(), io.StringIO(), 0
    with (
        mock.patch("sys.argv", ["ipusim", *map(str, words)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as stop:
            status = stop.code
    return Outcome(status, out.getvalue(), err.getvalue())
