"""PopTorch's exceptions, and the bridge from the layers beneath."""

from collections.abc import Iterator
from contextlib import contextmanager

import ipusim
from popart.exceptions import popart_exception


class Error(Exception):
    """A model, an option or an input that PopTorch does not accept."""

    def __init__(self, message: str = "", type: str = "poptorch_py_error") -> None:
        super().__init__(message)
        self.message = message
        self.type = type
        self.location = ""


class RecoverableError(Error):
    """A failure of the device that a reset would clear. A simulated device has none."""

    recovery_action = "IPU_RESET"


class UnrecoverableError(Error):
    """A failure of the device that no reset would clear. A simulated device has none."""


class UsageError(Error, AssertionError, ValueError):
    """A bad argument. Graphcore's library asserts in some places and raises ValueError in others."""


class ArgumentTypeError(UsageError, TypeError):
    """An argument of the wrong type."""


class ForwardError(Error, RuntimeError):
    """torch refused an op in `forward`, as it would have on the CPU."""


class OptimizerStateError(Error, RuntimeError):
    """A state that an optimiser cannot load."""


class FrozenOptionsError(Error, AttributeError):
    """A change to options that a model or a data loader already uses."""


class ConfigFileError(Error):
    """A line of an options file that cannot be applied."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UsageError(message)


def not_supported(name: str, needs: str) -> Error:
    return Error(f"{name} is not supported: it needs {needs}, which this simulator does not model.")


@contextmanager
def as_poptorch_errors() -> Iterator[None]:
    try:
        yield
    except popart_exception as error:
        raise Error(str(error), "popart_exception") from error
    except ipusim.Error as error:
        raise Error(str(error)) from error
