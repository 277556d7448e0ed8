"""The groups under Options: Training, Precision, Distributed, TensorLocations and _Popart."""

import os
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import torch

from poptorch._option_group import OptionGroup, checked, modelled, whole_number, without_effect
from poptorch.enums import MeanReductionStrategy, ReductionType
from poptorch.errors import UsageError, require


class _TrainingOptions(OptionGroup):
    _DEFAULTS: ClassVar[dict[str, Any]] = {
        "gradient_accumulation": 1,
        "accumulation_and_replication_reduction_type": ReductionType.Mean,
        "meanAccumulationAndReplicationReductionStrategy": MeanReductionStrategy.Post,
        "automatic_loss_scaling": False,
        "convolution_dithering": False,
    }

    @modelled("Micro-batches for each weight update, on each replica.")
    def gradientAccumulation(self, gradient_accumulation: int) -> Self:
        return self._store(gradient_accumulation=whole_number("gradientAccumulation", gradient_accumulation))

    @modelled("Averages or sums the gradients of micro-batches and replicas.")
    def accumulationAndReplicationReductionType(self, reduction_type: ReductionType) -> Self:
        require(
            isinstance(reduction_type, ReductionType) and reduction_type != ReductionType.NoReduction,
            "reduction_type must be set to poptorch.ReductionType.Mean or poptorch.ReductionType.Sum",
        )
        return self._store(accumulation_and_replication_reduction_type=reduction_type)

    @without_effect(
        "A mean is always taken as the gradients come, which cannot overflow.",
        "meanAccumulationAndReplicationReductionStrategy",
    )
    def setMeanAccumulationAndReplicationReductionStrategy(
        self, mean_reduction_strategy: MeanReductionStrategy
    ) -> Self:
        strategy = checked("mean_reduction_strategy", mean_reduction_strategy, MeanReductionStrategy)
        return self._store(meanAccumulationAndReplicationReductionStrategy=strategy)

    @modelled("Halves the loss scale when gradients near overflow, and else doubles it.")
    def setAutomaticLossScaling(self, enabled: bool) -> Self:
        return self._store(automatic_loss_scaling=bool(enabled))

    @without_effect("Shifts where Poplar starts to lay out each convolution.", "convolution_dithering")
    def setConvolutionDithering(self, enabled: bool) -> Self:
        return self._store(convolution_dithering=bool(enabled))


class _PrecisionOptions(OptionGroup):
    _DEFAULTS: ClassVar[dict[str, Any]] = {
        "partials_type": None,
        "stochastic_rounding": False,
        "floating_point_exceptions": False,
        "running_statistics_always_float": True,
    }

    @modelled("Half or float partials for every matmul and convolution.")
    def setPartialsType(self, dtype: torch.dtype) -> Self:
        require(
            dtype in (torch.float, torch.half),
            "parameter to setPartialsType should be either torch.float or torch.half",
        )
        return self._store(partials_type="half" if dtype == torch.half else "float")

    @modelled("Rounds to half at random, without bias.")
    def enableStochasticRounding(self, enabled: bool) -> Self:
        return self._store(stochastic_rounding=bool(enabled))

    @modelled("Traps overflow and invalid operations.")
    def enableFloatingPointExceptions(self, enabled: bool) -> Self:
        return self._store(floating_point_exceptions=checked("enableFloatingPointExceptions", enabled, bool))

    @without_effect("Running statistics keep the type that they have in the module.", "running_statistics_always_float")
    def runningStatisticsAlwaysFloat(self, value: bool) -> Self:
        return self._store(running_statistics_always_float=checked("runningStatisticsAlwaysFloat", value, bool))


class _DistributedOptions(OptionGroup):
    _DEFAULTS: ClassVar[dict[str, Any]] = {"distributed_process_id": 0, "num_distributed_processes": 1}

    def __init__(self) -> None:
        super().__init__()
        self.setEnvVarNames("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK")

    @modelled("A DataLoader serves this process's share of the data. Training in several processes is refused.")
    def configureProcessId(self, process_id: int, num_processes: int) -> Self:
        whole_number("num_processes", num_processes)
        whole_number("process_id", process_id, least=0)
        require(process_id < num_processes, f"process_id {process_id} must be below num_processes {num_processes}.")
        return self._store(distributed_process_id=process_id, num_distributed_processes=num_processes)

    @modelled("Reads `configureProcessId`'s arguments from two environment variables.")
    def setEnvVarNames(self, var_num_processes: str, var_process_id: str) -> Self:
        try:
            process_id, count = int(os.environ.get(var_process_id, 0)), int(os.environ.get(var_num_processes, 1))
        except ValueError:
            raise UsageError(f"{var_num_processes} and {var_process_id} must hold whole numbers.") from None
        return self.configureProcessId(process_id, count)

    @modelled("One process.")
    def disable(self) -> Self:
        return self.configureProcessId(0, 1)

    @property
    def processId(self) -> int:
        return self.distributed_process_id

    @property
    def numProcesses(self) -> int:
        return self.num_distributed_processes


class TensorLocationSettings(OptionGroup):
    """Where one kind of tensor is stored, for the setters of `Options.TensorLocations`."""

    def useOnChipStorage(self, use: bool = True) -> Self:
        return self._store(onChip=int(use))

    def useReplicatedTensorSharding(self, use: bool = True) -> Self:
        return self._store(useReplicatedTensorSharding=int(use))

    def useIOTilesToLoad(self, use: bool = True) -> Self:
        return self._store(useIOTilesToLoad=int(use))

    def useIOTilesToStore(self, use: bool = True) -> Self:
        return self._store(useIOTilesToStore=int(use))

    def minElementsForOffChip(self, min_elements: int) -> Self:
        return self._store(minElementsForOffChip=whole_number("minElementsForOffChip", min_elements, least=0))

    def minElementsForReplicatedTensorSharding(self, min_elements: int) -> Self:
        count = whole_number("minElementsForReplicatedTensorSharding", min_elements, least=0)
        return self._store(minElementsForReplicatedTensorSharding=count)


class _TensorLocationOptions(OptionGroup):
    _DEFAULTS: ClassVar[dict[str, Any]] = {
        "num_io_tiles": 0,
        "location_activation": {},
        "location_weight": {},
        "location_optimizer": {},
        "location_accumulator": {},
    }

    @modelled("Tiles on each IPU that only stream to and from the host, which overlaps with compute.")
    def numIOTiles(self, num_tiles: int) -> Self:
        return self._store(num_io_tiles=whole_number("numIOTiles", num_tiles, least=0))

    @without_effect("Activations stay on the chip.", "location_activation")
    def setActivationLocation(self, location: TensorLocationSettings) -> Self:
        return self._locate("location_activation", location)

    @modelled("Keeps weights in streaming memory.")
    def setWeightLocation(self, location: TensorLocationSettings) -> Self:
        return self._locate("location_weight", location)

    @modelled("Keeps the optimiser's state in streaming memory, or shards it over the replicas.")
    def setOptimizerLocation(self, location: TensorLocationSettings) -> Self:
        return self._locate("location_optimizer", location)

    @modelled("Keeps the gradient accumulators in streaming memory.")
    def setAccumulatorLocation(self, location: TensorLocationSettings) -> Self:
        return self._locate("location_accumulator", location)

    def _locate(self, key: str, location: TensorLocationSettings) -> Self:
        return self._store(**{key: dict(checked("location", location, TensorLocationSettings)._values)})


class _PopartOptions(OptionGroup):
    """PopART's own session options. Their names and values are checked when a model is compiled."""

    _DEFAULTS: ClassVar[dict[str, Any]] = {"options": {}, "patterns": {}, "patterns_level": 2}

    @modelled("Sets a PopART session option, dotted if nested. It has the effect that it has in PopART.")
    def set(self, key: str, value: Any) -> Self:  # type: ignore[override]
        return self._store(options=self.options | {key: value})

    @modelled("Sets PopART's `engineOptions`.")
    def setEngineOptions(self, engine_options: Mapping[str, str]) -> Self:
        return self.set("engineOptions", dict(engine_options))

    @modelled("Chooses PopART's patterns, which switch the compiler's passes.")
    def setPatterns(self, patterns: Mapping[str, bool], level: int = 2) -> Self:
        return self._store(patterns=dict(patterns), patterns_level=int(level))
