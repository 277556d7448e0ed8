"""The names that scripts take from Graphcore's compiled extension of this name."""

import enum
from collections.abc import Mapping
from typing import Any

from poptorch._captured import Placement
from poptorch._hardware import ipuHardwareVersion
from poptorch._logging import setLogLevel, setPopartLogLevel
from poptorch._session_options import session_options
from poptorch.errors import Error, RecoverableError, UnrecoverableError, as_poptorch_errors
from poptorch.options import Options

__all__ = [
    "Error",
    "RecoverableError",
    "TestErrorType",
    "UnrecoverableError",
    "ipuHardwareVersion",
    "setLogLevel",
    "setPopartLogLevel",
]


def _validateOptions(values: Mapping[str, Any]) -> None:
    """Checks the result of `Options.toDict`. The setters have checked all but PopART's own options."""
    options = Options()
    for key in sorted(values.keys() - options.toDict().keys()):
        options._Popart.set(key, values[key])
    with as_poptorch_errors():
        session_options(options, Placement(), training=False)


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
