"""The few figures by which studies compare one compilation with another."""

from collections.abc import Mapping
from typing import Any

from ipusim.profile import Profile

Row = dict[str, Any]

RESULTS = ("cycles", "seconds", "micro_batches_per_second", "samples_per_second", "max_tile_bytes", "fits", "error")


def bound_dims(profile: Profile) -> Mapping[str, int]:
    return {**profile.model.default_dims, **profile.program.options.dims} if profile.model and profile.program else {}


def samples_per_second(profile: Profile) -> float:
    """The batch size is a bound dimension with "batch" in its name, or else the first axis of the first input."""
    named = (size for name, size in bound_dims(profile).items() if "batch" in name.lower())
    leading = (shape[0] for shape in profile.data["inputs"].values() if shape)
    return profile.micro_batches_per_second * (next(named, None) or next(leading, 1))


def excess_bytes(profile: Profile) -> int:
    """What the worst tile lacks. At least 1 if the model does not fit, as when it overflows streaming memory."""
    return max(profile.max_tile_bytes - profile.data["device"]["tile_bytes"], int(not profile.fits))


def results(profile: Profile) -> Row:
    return {
        "cycles": profile.cycles,
        "seconds": profile.seconds,
        "micro_batches_per_second": profile.micro_batches_per_second,
        "samples_per_second": samples_per_second(profile),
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
