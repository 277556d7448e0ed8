"""A simulator of a tiled, IPU-like device: does a model fit, how fast does it run, why, and what does it compute?"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ipucompiler.errors import Error as Error
    from ipucompiler.importer.custom import register_op as register_op
    from ipucompiler.target import Device as Device
    from ipusim.accuracy.comparison import validate as validate
    from ipusim.executable import DoesNotFitWarning as DoesNotFitWarning
    from ipusim.executable import Executable as Executable
    from ipusim.executable import compile as compile
    from ipusim.profile import Profile as Profile
    from ipusim.studies.settings import Setup as Setup
    from ipusim.studies.sweep import sweep as sweep
    from ipusim.studies.tune import tune as tune
    from ipusim.values.float_check import check_against_float as check_against_float
    from ipusim.watch.recording import record as record

_HOMES = {
    "Device": "ipucompiler.target",
    "DoesNotFitWarning": "ipusim.executable",
    "Error": "ipucompiler.errors",
    "Executable": "ipusim.executable",
    "Profile": "ipusim.profile",
    "Setup": "ipusim.studies.settings",
    "check_against_float": "ipusim.values.float_check",
    "compile": "ipusim.executable",
    "record": "ipusim.watch.recording",
    "register_op": "ipucompiler.importer.custom",
    "sweep": "ipusim.studies.sweep",
    "tune": "ipusim.studies.tune",
    "validate": "ipusim.accuracy.comparison",
}
_SUBMODULES = ("backend", "models", "tiles")

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    """Names are imported on use, so that `ipusim --help` does not wait for NumPy and ONNX."""
    if name in _SUBMODULES:
        return importlib.import_module(f"ipusim.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'ipusim' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*_HOMES, *_SUBMODULES]
