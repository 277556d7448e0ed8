"""A simulator of a tiled, IPU-like device: does a model fit, how fast does it run, why, and what does it compute?"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ipucompiler.errors import Error
    from ipucompiler.target import Device
    from ipusim.accuracy.comparison import validate
    from ipusim.executable import DoesNotFitWarning, Executable, compile
    from ipusim.profile import Profile
    from ipusim.studies.settings import Setup
    from ipusim.studies.sweep import sweep
    from ipusim.studies.tune import tune

__all__ = [
    "Device",
    "DoesNotFitWarning",
    "Error",
    "Executable",
    "Profile",
    "Setup",
    "compile",
    "sweep",
    "tune",
    "validate",
]

_HOMES = {
    "Device": "ipucompiler.target",
    "DoesNotFitWarning": "ipusim.executable",
    "Error": "ipucompiler.errors",
    "Executable": "ipusim.executable",
    "Profile": "ipusim.profile",
    "Setup": "ipusim.studies.settings",
    "compile": "ipusim.executable",
    "sweep": "ipusim.studies.sweep",
    "tune": "ipusim.studies.tune",
    "validate": "ipusim.accuracy.comparison",
}


def __getattr__(name: str) -> Any:
    """Names are imported on use, so that `ipusim --help` does not wait for NumPy and ONNX."""
    if name not in _HOMES:
        raise AttributeError(f"module 'ipusim' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
