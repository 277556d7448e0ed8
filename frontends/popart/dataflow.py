"""Which tensors come back from a run, and from which of its micro-batches."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from popart.enums import AnchorReturnTypeId, ExchangeStrategy, TileSet
from popart.exceptions import popart_exception

_RETURN_TYPES = {kind.name.upper(): kind for kind in AnchorReturnTypeId}


class AnchorReturnType:
    """`AnchorReturnType(kind[, returnPeriod][, tileSet, exchangeStrategy])`."""

    def __init__(
        self,
        anchorReturnTypeId: str = "All",
        *args: Any,
        returnPeriod: int | None = None,
        tileSet: TileSet = TileSet.Compute,
        exchangeStrategy: ExchangeStrategy = ExchangeStrategy.JustInTime,
    ) -> None:
        for value in args:
            if isinstance(value, TileSet):
                tileSet = value
            elif isinstance(value, ExchangeStrategy):
                exchangeStrategy = value
            else:
                returnPeriod = int(value)
        if anchorReturnTypeId.upper() not in _RETURN_TYPES:
            raise popart_exception(
                f"Invalid anchor return type ID supplied: {anchorReturnTypeId}. Choose from All, Final, Sum and EveryN."
            )
        self._id = _RETURN_TYPES[anchorReturnTypeId.upper()]
        if self._id is not AnchorReturnTypeId.EveryN:
            if returnPeriod is not None:
                raise popart_exception("A return period should not be supplied for this anchor return type")
        elif returnPeriod is None:
            raise popart_exception("Must specify return period with option 'EVERYN'")
        elif returnPeriod <= 0:
            raise popart_exception("Anchor return period must be greater than zero")
        self._period = returnPeriod or 1
        self._tile_set = tileSet
        self._exchange_strategy = exchangeStrategy

    def id(self) -> AnchorReturnTypeId:
        return self._id

    def rp(self) -> int:
        if self._id is not AnchorReturnTypeId.EveryN:
            raise popart_exception("A return period should not be supplied for this anchor return type")
        return self._period

    def tileSet(self) -> TileSet:
        return self._tile_set

    def exchangeStrategy(self) -> ExchangeStrategy:
        return self._exchange_strategy

    def returned_axes(self, batches: int, accumulation: int, replicas: int) -> tuple[int, ...]:
        """How the values that one run returns are laid out."""
        if self._id in (AnchorReturnTypeId.Final, AnchorReturnTypeId.Sum):
            return (replicas,)
        return batches // self._period, accumulation, replicas

    def select(self, values: np.ndarray) -> np.ndarray:
        """The values that a run returns, from all of them as [batch, accumulation, replica, ...]."""
        if self._id is AnchorReturnTypeId.Final:
            return values[-1, -1]
        if self._id is AnchorReturnTypeId.Sum:
            return values.sum(axis=(0, 1), dtype=values.dtype)
        return values[self._period - 1 :: self._period]


class DataFlow:
    def __init__(
        self,
        batchesPerStep: int = 1,
        anchorTensors: Mapping[str, AnchorReturnType] | Iterable[str] = (),
        anchorReturnType: AnchorReturnType | None = None,
        *,
        anchorIds: Iterable[str] = (),
    ) -> None:
        if isinstance(anchorTensors, str):
            raise popart_exception(f"DataFlow takes a list or a dict of anchors: write ['{anchorTensors}'].")
        if isinstance(anchorTensors, Mapping):
            self._anchors = dict(anchorTensors)
        else:
            self._anchors = dict.fromkeys([*anchorTensors, *anchorIds], anchorReturnType or AnchorReturnType("All"))
        for name, kind in self._anchors.items():
            if not isinstance(name, str) or not isinstance(kind, AnchorReturnType):
                raise popart_exception(f"DataFlow maps tensor ids to AnchorReturnTypes, but got {name!r}: {kind!r}.")
        self.setBatchesPerStep(batchesPerStep)

    def setBatchesPerStep(self, batchesPerStep: int) -> None:
        if batchesPerStep <= 0:
            raise popart_exception("'Batches per step' must be greater than zero")
        for kind in self._anchors.values():
            if kind.id() is not AnchorReturnTypeId.EveryN:
                continue
            if kind.rp() > batchesPerStep:
                raise popart_exception("Return period must be <= to the number of batches per step")
            if batchesPerStep % kind.rp():
                raise popart_exception("Return period must be a factor of the number of batches per step")
        self._batches_per_step = int(batchesPerStep)

    def batchesPerStep(self) -> int:
        return self._batches_per_step

    def anchors(self) -> list[str]:
        return list(self._anchors)

    def nAnchors(self) -> int:
        return len(self._anchors)

    def isAnchored(self, id: str) -> bool:
        return id in self._anchors

    def art(self, id: str) -> AnchorReturnType:
        if id not in self._anchors:
            raise popart_exception(f"Tensor '{id}' is not an anchor")
        return self._anchors[id]
