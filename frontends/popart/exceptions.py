"""PopART's exceptions, and the bridge from the simulator's errors to them."""

from collections.abc import Iterator
from contextlib import contextmanager

import ipusim


class popart_exception(Exception):
    """A model, an option or an input that PopART does not accept."""


class popart_internal_exception(popart_exception):
    """A broken invariant inside the library."""


class popart_runtime_error(popart_exception):
    """A failure after compilation, such as a bad input to `run`."""


class UnknownOptionError(popart_exception, AttributeError):
    """Also an AttributeError, which is what scripts that probe for an option catch."""


class OptionTypeError(popart_exception, TypeError):
    """Also a TypeError, which is what Graphcore's bindings raise for a value of the wrong type."""


class OutOfMemoryException(popart_exception):
    """The model does not fit in the tiles of a hardware-like device."""

    def __init__(self, message: str, summary_report: str = "", profile_path: str = "") -> None:
        super().__init__(message)
        self._summary_report = summary_report
        self._profile_path = profile_path

    def getSummaryReport(self) -> str:
        return self._summary_report

    def getProfilePath(self) -> str:
        return self._profile_path


class poplar_exception(Exception):
    """A failure that Poplar, the layer under PopART, would report."""


class poplibs_exception(Exception):
    """A failure that Poplar's libraries would report."""


class poplar_runtime_error(poplar_exception):
    """A failure on the device."""


class poplar_application_runtime_error(poplar_runtime_error):
    """A failure on the device that the program caused, such as a trapped overflow."""


class poplar_system_runtime_error(poplar_runtime_error):
    """A failure of the device itself."""


class poplar_recoverable_runtime_error(poplar_system_runtime_error):
    """A failure of the device that a reset would clear."""


class poplar_unrecoverable_runtime_error(poplar_system_runtime_error):
    """A failure of the device that no reset would clear."""


class poplar_unknown_runtime_error(poplar_system_runtime_error):
    """A failure of the device with no known cause."""


class DeviceFault(popart_runtime_error, poplar_application_runtime_error):
    """A run that the device stopped: an abort, a trapped overflow or an index out of range."""


@contextmanager
def errors_as(exception: type[Exception] = popart_exception) -> Iterator[None]:
    """Raises the simulator's errors as the exception that a script expects at this call."""
    try:
        yield
    except ipusim.Error as error:
        raise exception(str(error)) from error


def with_advice(message: str, advice: str) -> popart_exception:
    """For messages that scripts compare whole: the next step is a note, which tracebacks show below the message."""
    error = popart_exception(message)
    error.add_note(advice)
    return error


def not_supported(name: str, needs: str) -> popart_exception:
    return popart_exception(f"{name} is not supported: it needs {needs}, which this simulator does not model.")
