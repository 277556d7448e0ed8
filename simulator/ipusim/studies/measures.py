"""The few figures by which studies compare one compilation with another."""

from collections.abc import Mapping
from typing import Any

from ipusim.executable import Executable
from ipusim.profile import Profile

Row = dict[str, Any]

RESULTS = ("cycles", "seconds", "micro_batches_per_second", "samples_per_second", "max_tile_bytes", "fits", "error")


def bound_dims(executable: Executable) -> Mapping[str, int]:
    return {**executable.model.default_dims, **executable.options.dims}


def batch_size(executable: Executable) -> int:
    """A bound dimension with "batch" in its name, or else the first axis of the first input."""
    named = (size for name, size in bound_dims(executable).items() if "batch" in name.lower())
    leading = (tensor.shape[0] for tensor in executable.inputs.values() if tensor.shape)
    return next(named, None) or next(leading, 1)


def samples_per_second(executable: Executable) -> float:
    return executable.profile().micro_batches_per_second * batch_size(executable)


def excess_bytes(profile: Profile) -> int:
    """What the worst tile lacks. At least 1 for a model that does not fit, as when streaming memory is what it lacks."""
    return max(profile.max_tile_bytes - profile.data["device"]["tile_bytes"], int(not profile.fits))


def results(executable: Executable) -> Row:
    profile = executable.profile()
    return {
        "cycles": profile.cycles,
        "seconds": profile.seconds,
        "micro_batches_per_second": profile.micro_batches_per_second,
        "samples_per_second": samples_per_second(executable),
        "max_tile_bytes": profile.max_tile_bytes,
        "fits": profile.fits,
        "error": None,
    }


def failure(message: str) -> Row:
    return dict.fromkeys(RESULTS) | {"fits": False, "error": message}


def best(rows: list[Row]) -> Row | None:
    """The row with the most samples a second among those that fit; of equals, the one that needs the least memory."""
    fitting = (row for row in rows if row["fits"])
    return max(fitting, key=lambda row: (row["samples_per_second"], -row["max_tile_bytes"]), default=None)
