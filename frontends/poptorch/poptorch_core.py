"""The names that scripts take from Graphcore's compiled extension of this name."""

from poptorch._hardware import ipuHardwareVersion
from poptorch._logging import setLogLevel, setPopartLogLevel
from poptorch.errors import Error, RecoverableError, UnrecoverableError

__all__ = [
    "Error",
    "RecoverableError",
    "UnrecoverableError",
    "ipuHardwareVersion",
    "setLogLevel",
    "setPopartLogLevel",
]
