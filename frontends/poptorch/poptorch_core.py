"""The names that scripts take from Graphcore's compiled extension of this name."""

import enum

from poptorch._hardware import ipuHardwareVersion
from poptorch._logging import setLogLevel, setPopartLogLevel
from poptorch.errors import Error, RecoverableError, UnrecoverableError

__all__ = [
    "Error",
    "RecoverableError",
    "TestErrorType",
    "UnrecoverableError",
    "ipuHardwareVersion",
    "setLogLevel",
    "setPopartLogLevel",
]


class TestErrorType(enum.Enum):
    """The layers of Graphcore's stack that an error can come from."""

    Poptorch = 0
    Popart = 1
    PopartInternal = 2
    Poplibs = 3
    PoplarUnrecoverable = 4
    PoplarUnknown = 5
    PoplarRecoverableFullReset = 6
    PoplarLinkError = 7
