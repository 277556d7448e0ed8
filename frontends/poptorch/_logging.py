"""PopTorch's logger. It writes to standard error."""

import functools
import logging
import os
import sys

from popart.log import getLogger
from poptorch.errors import UsageError, as_poptorch_errors

TRACE = 5
_LEVELS = {
    "TRACE": TRACE,
    "DEBUG": logging.DEBUG,
    "INFO": logging.INFO,
    "WARN": logging.WARNING,
    "ERR": logging.ERROR,
    "OFF": logging.CRITICAL + 1,
    "TRACE_ALL": TRACE,
    "DEBUG_IR": logging.DEBUG,
}


class _StandardError(logging.Handler):
    """Looks `sys.stderr` up for each record, so that it follows redirection."""

    def emit(self, record: logging.LogRecord) -> None:
        level = "trace" if record.levelno == TRACE else record.levelname.lower()
        print(f"[poptorch:python] [{level}] {record.getMessage()}", file=sys.stderr)


logger = logging.getLogger("poptorch::python")
logger.addHandler(_StandardError())
logger.propagate = False
logger.setLevel(logging.WARNING)


def setLogLevel(level: str | int) -> None:
    """Takes a level's name, or its number: 0 is TRACE and 4 is ERR."""
    name = dict(enumerate(_LEVELS)).get(level) if isinstance(level, int) else level
    if name not in _LEVELS:
        raise UsageError(f"Unknown log level: {level}. Valid values are {', '.join(_LEVELS)}.")
    logger.setLevel(_LEVELS[name])


def setPopartLogLevel(level: str) -> None:
    with as_poptorch_errors():
        getLogger().setLevel(level)


def follow_environment() -> None:
    _apply_variable(os.environ.get("POPTORCH_LOG_LEVEL"))


@functools.lru_cache(maxsize=1)
def _apply_variable(level: str | None) -> None:
    """Cached, so that the variable overrides `setLogLevel` only when it changes."""
    if level:
        setLogLevel(level.upper())


follow_environment()
