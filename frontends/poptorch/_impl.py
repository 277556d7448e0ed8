"""The names that scripts take from Graphcore's private module of this name."""

from poptorch._tracing import isRunningOnIpu
from poptorch.errors import Error as createPoptorchError

__all__ = ["createPoptorchError", "isDispatchTracing", "isRunningOnIpu"]

isDispatchTracing = isRunningOnIpu
