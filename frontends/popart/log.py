"""PopART's loggers, on top of `logging`. They write to standard error."""

import logging
import os
import sys

from popart.exceptions import popart_exception

_LEVELS = {
    "TRACE": 5,
    "DEBUG": logging.DEBUG,
    "INFO": logging.INFO,
    "WARN": logging.WARNING,
    "WARNING": logging.WARNING,
    "ERR": logging.ERROR,
    "ERROR": logging.ERROR,
    "CRITICAL": logging.CRITICAL,
    "OFF": logging.CRITICAL + 1,
}


class _StandardError(logging.Handler):
    """Looks `sys.stderr` up for each record, so that it follows redirection."""

    def emit(self, record: logging.LogRecord) -> None:
        print(f"{record.name.replace('.', ':')} {record.levelname[0]}: {record.getMessage()}", file=sys.stderr)


class Logger:
    """The logger of one module, such as "session" or "devicex"; "all" is the parent of the others."""

    def __init__(self, name: str = "all") -> None:
        self._logger = logging.getLogger("popart" if name == "all" else f"popart.{name}")

    def setLevel(self, level: str) -> None:
        if level.upper() not in _LEVELS:
            raise popart_exception(f"Unknown log level '{level}'. Choose from {', '.join(_LEVELS)}.")
        self._logger.setLevel(_LEVELS[level.upper()])

    def debug(self, message: str) -> None:
        self._logger.debug(message)

    def info(self, message: str) -> None:
        self._logger.info(message)

    def warn(self, message: str) -> None:
        self._logger.warning(message)

    def error(self, message: str) -> None:
        self._logger.error(message)

    def critical(self, message: str) -> None:
        self._logger.critical(message)


def getLogger(name: str = "all") -> Logger:
    return Logger(name)


logging.getLogger("popart").addHandler(_StandardError())
logging.getLogger("popart").propagate = False
getLogger().setLevel(os.environ.get("POPART_LOG_LEVEL") or "WARN")
