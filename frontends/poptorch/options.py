"""Options: how a model is compiled and run. docs/poptorch-options.md is generated from the marks on the setters."""

import copy
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import torch

from poptorch import _option_files
from poptorch._nested_options import (
    TensorLocationSettings,
    _DistributedOptions,
    _PopartOptions,
    _PrecisionOptions,
    _TensorLocationOptions,
    _TrainingOptions,
)
from poptorch._option_group import OptionGroup, checked, modelled, whole_number, without_effect
from poptorch.enums import CommGroupType, ConnectionType, OutputMode, SyncPattern
from poptorch.errors import ConfigFileError, require
from poptorch.strategies import ExecutionStrategy, PipelinedExecution

__all__ = ["ConfigFileError", "Options", "TensorLocationSettings"]

GROUPS = ("Training", "Precision", "Distributed", "TensorLocations", "_Popart")


class Options(OptionGroup):
    """Setters chain. The options freeze once a model or a DataLoader uses them; `clone` gives a fresh copy."""

    _DEFAULTS: ClassVar[dict[str, Any]] = {
        "device_iterations": 1,
        "replication_factor": 1,
        "input_group_size": 1,
        "input_cgt": CommGroupType.Consecutive,
        "broadcast_buffers": True,
        "output_mode": OutputMode.Default,
        "output_return_period": 1,
        "anchored_tensors": {},
        "available_memory_proportion": {},
        "random_seed": None,
        "synthetic_data": False,
        "updatable_named_buffers": [],
        "use_model": False,
        "connection_type": ConnectionType.Always,
        "ipu_version": 2,
        "ipu_id": None,
        "sync_pattern": SyncPattern.Full,
        "auto_round_num_ipus": False,
        "model_name": None,
        "module_namescope": True,
        "profile_dir": None,
        "log_cycle_count": False,
        "log_dir": ".",
        "max_repeat_logs": 4,
        "cache_path": None,
        "stable_norm": False,
        "progress_bar": True,
        "relax_optimizer_checks": False,
        "source_location_excludes": [],
    }

    def __init__(self) -> None:
        super().__init__()
        self.Training = _TrainingOptions()
        self.Precision = _PrecisionOptions()
        self.Distributed = _DistributedOptions()
        self.TensorLocations = _TensorLocationOptions()
        self._Popart = _PopartOptions()
        self._execution_strategy: ExecutionStrategy = PipelinedExecution()
        self.enableExecutableCaching(os.environ.get("POPTORCH_CACHE_DIR") or None)
        _option_files.apply_defaults_variable(self)

    @modelled("Micro-batches in one call. Inputs are split along their first dimension.")
    def deviceIterations(self, device_iterations: int) -> Self:
        return self._store(device_iterations=whole_number("deviceIterations", device_iterations))

    @modelled("Returns every iteration's outputs, the last, every Nth, or their sum.")
    def outputMode(self, output_mode: OutputMode, output_return_period: int | None = None) -> Self:
        checked("outputMode", output_mode, OutputMode)
        return self._store(output_mode=output_mode, output_return_period=_period(output_mode, output_return_period))

    @modelled("Returns a tensor or gradient too, for `getAnchoredTensor`. `getTensorNames` lists the names.")
    def anchorTensor(
        self, short_name: str, long_name: str, output_mode: OutputMode | None = None, output_return_period: int = 1
    ) -> Self:
        mode = OutputMode.Default if output_mode is None else checked("output_mode", output_mode, OutputMode)
        anchor = [long_name, mode == OutputMode.Default, mode, _period(mode, output_return_period)]
        return self._store(anchored_tensors=self.anchored_tensors | {short_name: anchor})

    @modelled("The planner's memory budget on each IPU. `set_available_memory` overrides it for one op.")
    def setAvailableMemoryProportion(self, available_memory_proportion: Mapping[str, float]) -> Self:
        by_ipu = {}
        for key, proportion in checked("setAvailableMemoryProportion", available_memory_proportion, Mapping).items():
            require(
                re.fullmatch(r"IPU\d+", str(key)), f"Available memory proportions take keys like 'IPU0', not {key!r}."
            )
            by_ipu[int(key.removeprefix("IPU"))] = proportion
        return self._store(available_memory_proportion=by_ipu)

    @modelled("Seeds the device's random ops, and torch on the host.")
    def randomSeed(self, random_seed: int) -> Self:
        self._store(random_seed=whole_number("randomSeed", random_seed, least=0))
        torch.manual_seed(random_seed)
        return self

    @modelled("Inputs are made on the device, there is no host traffic, and outputs are zeros.")
    def enableSyntheticData(self, enabled: bool) -> Self:
        return self._store(synthetic_data=bool(enabled))

    @modelled("The buffers that `copyNamedBuffersToDevice` writes.")
    def updatableNamedBuffers(self, buffers: Sequence[str]) -> Self:
        return self._store(updatable_named_buffers=list(buffers))

    @modelled("Maps blocks to IPUs, and shards them, pipelines them or runs them in phases.")
    def setExecutionStrategy(self, strategy: ExecutionStrategy) -> Self:
        checked("setExecutionStrategy", strategy, ExecutionStrategy)
        self._require_unfrozen()
        self._execution_strategy = strategy
        return self

    @modelled("A model that does not fit then warns and runs, where it would have been an error.")
    def useIpuModel(self, use_model: bool) -> Self:
        return self._store(use_model=bool(use_model))

    @modelled("Compiles for version 1, 2 or 21 of the chip. The model can be saved and profiled, but not run.")
    def useOfflineIpuTarget(self, ipu_version: int = 2) -> Self:
        return self._store(connection_type=ConnectionType.Never, ipu_version=whole_number("ipu_version", ipu_version))

    @modelled("`OnDemand` attaches at the first call, and `Never` is an offline target.")
    def connectionType(self, connection_type: ConnectionType) -> Self:
        return self._store(connection_type=checked("connectionType", connection_type, ConnectionType))

    @modelled("Names the profile's folder or file.")
    def modelName(self, name: str) -> Self:
        return self._store(model_name=checked("modelName", name, str))

    @modelled("Op names no longer start with their module's path.")
    def disableModuleNamescope(self) -> Self:
        return self._store(module_namescope=False)

    @modelled("Writes the profile to `<profile_dir>/<model name>/profile.pop`.")
    def enableProfiling(self, profile_dir: str | os.PathLike[str] | None = None) -> Self:
        return self._store(profile_dir=os.fspath(profile_dir or "."))

    @modelled("Allows `cycleCount`, and logs the count of each call.")
    def logCycleCount(self, log_cycle_count: bool) -> Self:
        return self._store(log_cycle_count=bool(log_cycle_count))

    @modelled("Copies of the model, each on its own IPUs and micro-batches. Their gradients are all-reduced.")
    def replicationFactor(self, replication_factor: int) -> Self:
        return self._store(replication_factor=whole_number("replicationFactor", replication_factor))

    @modelled("The replicas of a group get the same inputs. The host still sends them to each.")
    def inputReplicaGrouping(self, input_group_size: int, input_group_type: CommGroupType) -> Self:
        require(
            input_group_type in (CommGroupType.Consecutive, CommGroupType.Orthogonal),
            "input_group_type must be set to CommGroupType.Consecutive or CommGroupType.Orthogonal.",
        )
        require(
            self.replication_factor % whole_number("input_group_size", input_group_size) == 0,
            f"input_group_size {input_group_size} must divide the replication factor, {self.replication_factor}.",
        )
        return self._store(input_group_size=input_group_size, input_cgt=input_group_type)

    @modelled("Off: each replica may change its own buffers. On, only batch norm may.")
    def broadcastBuffers(self, broadcast_buffers: bool = True) -> Self:
        return self._store(broadcast_buffers=bool(broadcast_buffers))

    @modelled("On the device that `IPUSIM_DEVICE` names, allows a number of IPUs that is no power of two.")
    def autoRoundNumIPUs(self, auto_round_num_ipus: bool = True) -> Self:
        return self._store(auto_round_num_ipus=bool(auto_round_num_ipus))

    @without_effect("IPUs always sync over the links that join them.", "sync_pattern")
    def syncPattern(self, sync_pattern: SyncPattern) -> Self:
        return self._store(sync_pattern=checked("syncPattern", sync_pattern, SyncPattern))

    @without_effect("Simulated devices are alike, and never busy.", "ipu_id")
    def useIpuId(self, ipu_id: int) -> Self:
        return self._store(ipu_id=whole_number("useIpuId", ipu_id, least=0))

    @without_effect("There is no Poplar executable to cache.", "cache_path")
    def enableExecutableCaching(self, path: str | os.PathLike[str] | None) -> Self:
        return self._store(cache_path=path and os.fspath(path))

    @without_effect("Norms always use the numerically stable form.", "stable_norm")
    def enableStableNorm(self, enabled: bool) -> Self:
        return self._store(stable_norm=bool(enabled))

    @modelled("The folder for the DOT files that PopART's `dotChecks` asks for. The log goes to standard error.")
    def logDir(self, log_dir: str | os.PathLike[str]) -> Self:
        return self._store(log_dir=os.fspath(log_dir))

    @without_effect("No message is repeated.", "max_repeat_logs")
    def maxRepeatLogs(self, max_lines: int | None) -> Self:
        return self._store(max_repeat_logs=max_lines)

    @without_effect("Compilation shows no progress bar.")
    def showCompilationProgressBar(self, show: bool = True) -> Self:
        return self._store(progress_bar=bool(show))

    @modelled("Silences the warnings about settings of the optimiser that the device has not taken.")
    def relaxOptimizerAttributesChecks(self, relax: bool = True) -> Self:
        return self._store(relax_optimizer_checks=bool(relax))

    @without_effect("Ops carry no source locations.", "source_location_excludes")
    def appendToLocationExcludes(self, *excludes: str) -> Self:
        return self._store(source_location_excludes=[*self.source_location_excludes, *excludes])

    def defaultOutputMode(self) -> bool:
        return self.output_mode == OutputMode.Default

    def loadFromFile(self, filepath: str | os.PathLike[str]) -> Self:
        """Applies a file of setter calls, one a line. The file is parsed, never executed."""
        self._require_unfrozen()
        _option_files.apply_file(self.clone(), filepath)  # A bad line leaves these options as they were.
        _option_files.apply_file(self, filepath)
        return self

    def clone(self) -> Self:
        return copy.deepcopy(self)

    def toDict(self) -> dict[str, Any]:
        values = {key: value for group in self.groups().values() for key, value in group._values.items()}
        return values | values.pop("options") | {"execution_mode": self._execution_strategy.mode}

    def groups(self) -> dict[str, OptionGroup]:
        """These options and their nested groups, by the prefix that a script writes."""
        return {"": self} | {f"{name}.": getattr(self, name) for name in GROUPS}

    def _freeze(self) -> None:
        for group in self.groups().values():
            group._is_frozen = True

    @property
    def micro_batches(self) -> int:
        """How many micro-batches one call consumes."""
        input_groups = self.replication_factor // self.input_group_size
        return self.device_iterations * input_groups * self.Training.gradient_accumulation

    def __repr__(self) -> str:
        nested = ", ".join(f"{name}={getattr(self, name)!r}" for name in GROUPS)
        return f"{super().__repr__()[:-1]}, {nested})"


def _period(mode: OutputMode, period: int | None) -> int:
    if mode != OutputMode.EveryN:
        return 1
    require(period is not None, "EveryN output mode must have output_return_period set to a positive integer.")
    return whole_number("output_return_period", period)
