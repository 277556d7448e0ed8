"""What a stored profile must hold for the reports to read it. Other keys pass unchecked."""

from typing import Annotated, Any

import pydantic
from pydantic import Field

from ipucompiler.errors import Error

Amount = Annotated[int, Field(ge=0, lt=2**63)]


class _Part(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True, allow_inf_nan=False)


class _Device(_Part):
    name: str
    num_ipus: Amount
    tiles_per_ipu: Amount
    tile_bytes: Amount
    clock_hz: float


class _WorstTile(_Part):
    ipu: Amount
    tile: Amount
    peak_op: str
    bytes_by_kind: dict[str, Amount]
    largest: list[dict[str, Any]]


class _Memory(_Part):
    fits: bool
    max_tile_bytes: Amount
    tile_bytes: list[list[Amount]]
    worst_tile: _WorstTile

    @pydantic.field_validator("tile_bytes")
    @classmethod
    def _rectangular(cls, by_ipu: list[list[int]]) -> list[list[int]]:
        if len(set(map(len, by_ipu))) != 1:
            raise ValueError("every IPU must have the same number of tiles")
        return by_ipu


class _Plan(_Part):
    words: str
    budget_relaxed: bool


class _Op(_Part):
    name: str
    type: str
    ipu: Amount
    cycles: int
    temp_bytes: Amount
    estimated: bool
    plan: _Plan | None


class _Profile(_Part):
    device: _Device
    cycles: dict[str, int]
    seconds: float
    micro_batches_per_second: float
    memory: _Memory
    ops: list[_Op]


def check(data: dict[str, Any], what: str) -> None:
    try:
        _Profile.model_validate(data)
    except pydantic.ValidationError as failure:
        problem = failure.errors()[0]
        where = ".".join(map(str, problem["loc"]))
        raise Error(f"{what} is damaged at {where}: {problem['msg']}. Make it again with `ipusim run`.") from None
