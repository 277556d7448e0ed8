"""The small records of settings that sessions and builders take."""

from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from popart import enums
from popart.exceptions import OptionTypeError, UnknownOptionError


class Settings(BaseModel):
    """A record that checks each assignment, and takes its fields by position too, as Graphcore's bindings do."""

    model_config = ConfigDict(validate_assignment=True, extra="forbid", coerce_numbers_to_str=True, defer_build=True)

    def __init__(self, *args: Any, **fields: Any) -> None:
        super().__init__()
        if len(args) > len(type(self).model_fields):
            raise OptionTypeError(f"{type(self).__name__} takes at most {len(type(self).model_fields)} arguments.")
        for name, value in (*zip(self._positional_names(args), args, strict=False), *fields.items()):
            setattr(self, name, value)

    @classmethod
    def _positional_names(cls, args: tuple[Any, ...]) -> list[str]:
        """Overloads leave fields out, so an enum goes to the next field of its own type."""
        free = dict(cls.model_fields)
        names = []
        for value in args:
            names.append(next((name for name in free if free[name].annotation is type(value)), next(iter(free))))
            del free[names[-1]]
        return names

    def __getattr__(self, name: str) -> Any:
        """PopART marks its experimental options with an underscore."""
        if name.startswith("_") and name[1:] in type(self).model_fields:
            return getattr(self, name[1:])
        return super().__getattr__(name)  # type: ignore[misc]

    def __setattr__(self, name: str, value: Any) -> None:
        field = name.removeprefix("_")
        if field not in type(self).model_fields:
            import difflib

            close = difflib.get_close_matches(name, type(self).model_fields, n=1)
            hint = f" Did you mean '{close[0]}'?" if close else ""
            raise UnknownOptionError(f"{type(self).__name__} has no option '{name}'.{hint}")
        try:
            super().__setattr__(field, value)
        except ValidationError as error:
            raise OptionTypeError(f"Bad value {value!r} for option '{name}': {error.errors()[0]['msg']}.") from None


class CommGroup(Settings):
    type: enums.CommGroupType = enums.CommGroupType.All
    replicaGroupSize: int = 0


class VariableSettings(Settings):
    sharedVariableDomain: CommGroup = CommGroup.model_construct()
    retrievalMode: enums.VariableRetrievalMode = enums.VariableRetrievalMode.OnePerGroup

    def getSharedVariableDomain(self) -> CommGroup:
        return self.sharedVariableDomain

    def getRetrievalMode(self) -> enums.VariableRetrievalMode:
        return self.retrievalMode

    def getRealGroupSize(self, replicaCount: int) -> int:
        domain = self.sharedVariableDomain
        sizes = {enums.CommGroupType.All: replicaCount, enums.CommGroupType.Ungrouped: 1}
        return sizes.get(domain.type, max(domain.replicaGroupSize, 1))

    def getGroupCount(self, replicaCount: int) -> int:
        return replicaCount // self.getRealGroupSize(replicaCount)

    def groups(self, replicaCount: int) -> list[list[int]]:
        replicas, count = range(replicaCount), self.getGroupCount(replicaCount)
        if self.sharedVariableDomain.type is enums.CommGroupType.Orthogonal:
            return [[*replicas[group::count]] for group in range(count)]
        size = self.getRealGroupSize(replicaCount)
        return [[*replicas[group * size : (group + 1) * size]] for group in range(count)]

    def shapeOnReplica(self, full_shape: list[int], replicaCount: int, name: str = "") -> list[int]:
        return list(full_shape[self.getGroupCount(replicaCount) > 1 :])

    def shapeOnHost(self, replica_shape: list[int], replicaCount: int) -> list[int]:
        count = self.getGroupCount(replicaCount)
        return [count] * (count > 1) + list(replica_shape)

    def numReplicasReturningVariable(self, replicaCount: int) -> int:
        every = self.retrievalMode is enums.VariableRetrievalMode.AllReplicas
        return replicaCount if every else self.getGroupCount(replicaCount)


class InputSettings:
    """`InputSettings(tileSet, exchangeStrategy)` or `InputSettings(replicatedStreamMode)`."""

    def __init__(self, *args: Any, **keywords: Any) -> None:
        self._chosen = {type(value): value for value in (*args, *keywords.values())}
        if not self._chosen.keys() <= {enums.TileSet, enums.ExchangeStrategy, enums.ReplicatedStreamMode}:
            raise OptionTypeError("InputSettings takes a TileSet, an ExchangeStrategy and a ReplicatedStreamMode.")

    def tileSet(self) -> enums.TileSet:
        return self._chosen.get(enums.TileSet, enums.TileSet.Compute)

    def exchangeStrategy(self) -> enums.ExchangeStrategy:
        return self._chosen.get(enums.ExchangeStrategy, enums.ExchangeStrategy.JustInTime)

    def replicatedStreamMode(self) -> enums.ReplicatedStreamMode:
        return self._chosen.get(enums.ReplicatedStreamMode, enums.ReplicatedStreamMode.Replicate)


class TensorLocation(Settings):
    storage: enums.TensorStorage = enums.TensorStorage.OnChip
    loadTileSet: enums.TileSet = enums.TileSet.Compute
    storageTileSet: enums.TileSet = enums.TileSet.Compute
    replicatedTensorSharding: enums.ReplicatedTensorSharding = enums.ReplicatedTensorSharding.Off
    shardingDomain: CommGroup = CommGroup.model_construct()


class TensorLocationSettings(Settings):
    location: TensorLocation = TensorLocation.model_construct()
    minElementsForOffChip: int = 2
    minElementsForReplicatedTensorSharding: int = 8192

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, TensorLocation(storage=value) if isinstance(value, enums.TensorStorage) else value)


class BatchSerializationSettings(Settings):
    factor: int = 0
    concatOnVirtualGraphChange: bool = True
    concatOnExecutionPhaseChange: bool = True
    concatOnPipelineStageChange: bool = True
    transformContext: enums.BatchSerializationTransformContext = enums.BatchSerializationTransformContext.Forward
    method: enums.BatchSerializationMethod = enums.BatchSerializationMethod.UnrollDynamic
    batchSchedule: enums.BatchSerializationBatchSchedule = enums.BatchSerializationBatchSchedule.Isomorphic


class ExecutionPhaseSettings(Settings):
    phases: int = 1
    stages: int = 2
    weightIOSchedule: enums.ExecutionPhaseIOSchedule = enums.ExecutionPhaseIOSchedule.Preload
    activationIOSchedule: enums.ExecutionPhaseIOSchedule = enums.ExecutionPhaseIOSchedule.Preload
    optimizerStateIOSchedule: enums.ExecutionPhaseIOSchedule = enums.ExecutionPhaseIOSchedule.OnDemand
    accumulatorIOSchedule: enums.ExecutionPhaseIOSchedule = enums.ExecutionPhaseIOSchedule.Preload
    schedule: enums.ExecutionPhaseSchedule = enums.ExecutionPhaseSchedule.Interleaving


class AutomaticLossScalingSettings(Settings):
    enabled: bool = False
    toTrackTensors: list[str] | None = None
    binEdgeLocation: float = 0.125
    thresholdUpperCountProportion: float = 1e-7
    updatePeriod: int = 1
    gradientTensorTrackingMethod: enums.GradientTensorTrackingMethod = (
        enums.GradientTensorTrackingMethod.AllNonViewChangingGradientTensors
    )


class AccumulateOuterFragmentSettings(Settings):
    schedule: enums.AccumulateOuterFragmentSchedule = enums.AccumulateOuterFragmentSchedule.Serial
    excludedVirtualGraphs: list[int] = []


class AutodiffSettings(Settings):
    stitchStrategy: enums.AutodiffStitchStrategy = enums.AutodiffStitchStrategy.RecomputeAllNonInputs


class ReplicatedCollectivesSettings(Settings):
    prepareScheduleForMergingCollectives: bool = False
    mergeAllReduceCollectives: bool = False
    mergeReduceScatterCollectives: bool = False
    mergeAllGatherCollectives: bool = False


class ExperimentalSettings(Settings):
    customTransformApplierSettings: dict[str, list[str]] = {}
    createHostTransferableTensorWithOffset: bool = False
