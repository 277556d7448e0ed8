"""What changed from one profile to another."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from ipusim.profile import Profile
from ipusim.studies.settings import dotted

_OP_FIELDS = ("ipu", "cycles", "temp_bytes")
_BOUND_FIELDS = ("memory_proportion", "budget_bytes", "relaxed_to_bytes")
"""A bound can move without the plan moving."""

Changes = dict[str, tuple[Any, Any]]
"""Before and after, by name. None stands for what one side lacks."""


@dataclass(frozen=True)
class OpChange:
    name: str
    before: dict[str, Any] | None
    after: dict[str, Any] | None

    @property
    def cycles(self) -> int:
        return (self.after or {}).get("cycles", 0) - (self.before or {}).get("cycles", 0)


@dataclass(frozen=True)
class Difference:
    settings: Changes
    time: Changes
    memory: Changes
    """The worst tile's, which need not be the same tile on both sides."""
    tiles_changed: int | None
    """None if the two have different numbers of tiles."""
    ops: list[OpChange]
    """The largest change in cycles first."""

    def __bool__(self) -> bool:
        return bool(self.settings or self.time or self.memory or self.tiles_changed or self.ops)


def diff(before: Profile, after: Profile) -> Difference:
    old, new = before.data, after.data
    old_tiles, new_tiles = (np.array(data["memory"]["tile_bytes"]) for data in (old, new))
    old_ops, new_ops = _by_name(old["ops"]), _by_name(new["ops"])
    ops = [
        OpChange(key[0], old_ops.get(key), new_ops.get(key))
        for key in old_ops | new_ops
        if _substance(old_ops.get(key)) != _substance(new_ops.get(key))
    ]
    return Difference(
        settings=_changes(_settings(old), _settings(new)),
        time=_changes(_time(old), _time(new)),
        memory=_changes(_memory(old), _memory(new)),
        tiles_changed=int((old_tiles != new_tiles).sum()) if old_tiles.shape == new_tiles.shape else None,
        ops=sorted(ops, key=lambda change: -abs(change.cycles)),
    )


def _changes(old: dict[str, Any], new: dict[str, Any]) -> Changes:
    return {name: (old.get(name), new.get(name)) for name in old | new if old.get(name) != new.get(name)}


def _settings(data: dict[str, Any]) -> dict[str, Any]:
    return dotted({key: data.get(key) for key in ("model", "device", "inputs", "micro_batches", "replicas")})


def _time(data: dict[str, Any]) -> dict[str, Any]:
    return {"seconds": data["seconds"], **data["cycles"]}


def _memory(data: dict[str, Any]) -> dict[str, Any]:
    memory, worst = data["memory"], data["memory"]["worst_tile"]
    place = {"worst_tile": f"tile {worst['tile']} of IPU {worst['ipu']}", "peak_at": worst["peak_op"]}
    return {"fits": memory["fits"], "max_tile_bytes": memory["max_tile_bytes"], **worst["bytes_by_kind"], **place}


def _by_name(ops: list[dict[str, Any]]) -> dict[tuple[str, int], dict[str, Any]]:
    """Ops that share a name are paired in order."""
    seen, keyed = Counter[str](), {}
    for op in ops:
        keyed[op["name"], seen[op["name"]]] = op
        seen[op["name"]] += 1
    return keyed


def _substance(op: dict[str, Any] | None) -> Any:
    if op is None:
        return None
    plan = {key: value for key, value in (op["plan"] or {}).items() if key not in _BOUND_FIELDS}
    return [op[field] for field in _OP_FIELDS], plan
