"""Execution strategies: which stage, phase and IPU each block of a model belongs to."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import ClassVar, Self

from poptorch.enums import AutoStage, ExecutionMode, Liveness
from poptorch.errors import require


@dataclass(frozen=True)
class Location:
    ipu: int = 0
    stage: int = 0
    phase: int | None = None


class Stage:
    """Blocks that run together on one IPU."""

    def __init__(self, *block_ids: str) -> None:
        require(all(isinstance(block, str) for block in block_ids), f"Block IDs are strings, but got {block_ids}.")
        self.blocks = block_ids
        self._ipu: int | None = None

    def ipu(self, ipu: int) -> Self:
        require(isinstance(ipu, int) and ipu >= 0, f"An IPU is a whole number from 0 on, not {ipu!r}.")
        self._ipu = ipu
        return self


class Phase:
    """Stages that run at the same time. Block ids in place of stages form one stage."""

    def __init__(self, *arg: Stage | str) -> None:
        self.stages = [stage for stage in arg if isinstance(stage, Stage)]
        blocks = [block for block in arg if not isinstance(block, Stage)]
        require(not (self.stages and blocks), "A Phase takes either stages or block IDs, not both.")
        self.stages = self.stages or [Stage(*blocks)]

    def stage(self, idx: int) -> Stage:
        return self.stages[idx]

    def ipus(self, *ipus: int) -> Self:
        require(
            len(ipus) == len(self.stages),
            f"Phase contains {len(self.stages)} stages but you provided {len(ipus)} ipus",
        )
        for stage, ipu in zip(self.stages, ipus, strict=True):
            stage.ipu(ipu)
        return self


class ExecutionStrategy:
    mode: ClassVar[ExecutionMode]

    def __init__(self, stages: Iterable[tuple[Stage, int, int | None]]) -> None:
        """Takes each stage with its number and its phase."""
        self._by_block: dict[str, tuple[Stage, int, int | None]] = {}
        for entry in stages:
            for block in entry[0].blocks:
                require(block not in self._by_block, f"Block '{block}' is associated with more than one stage.")
                self._by_block[block] = entry

    def set_in_vain(self) -> list[str]:
        """The setters without effect that the script has used."""
        return []

    def stage(self, block_id: str) -> Stage:
        require(block_id in self._by_block, f"Unknown block '{block_id}'. The strategy has {list(self._by_block)}.")
        return self._by_block[block_id][0]

    def locate(self, block_id: str, ipu_id: int | None, earlier: Mapping[str, Location]) -> Location:
        """The stage's own IPU wins over the block's, and with neither the stage's number is the IPU."""
        ipu = self.stage(block_id)._ipu
        _, number, phase = self._by_block[block_id]
        return Location(next(choice for choice in (ipu, ipu_id, number) if choice is not None), number, phase)


class PipelinedExecution(ExecutionStrategy):
    """Takes stages or block ids in order, or an AutoStage that numbers the blocks as they come."""

    mode = ExecutionMode.Pipelined

    def __init__(self, *args: Stage | str | AutoStage) -> None:
        listed = [arg for arg in args if not isinstance(arg, AutoStage)]
        require(len(args) == 1 or len(listed) == len(args), "An AutoStage must be the strategy's only argument.")
        self._auto_stage = None if listed else next(iter(args), AutoStage.SameAsIpu)
        stages = (arg if isinstance(arg, Stage) else Stage(arg) for arg in listed)
        super().__init__((stage, number, None) for number, stage in enumerate(stages))

    def locate(self, block_id: str, ipu_id: int | None, earlier: Mapping[str, Location]) -> Location:
        if self._auto_stage is None:
            return super().locate(block_id, ipu_id, earlier)
        if block_id in earlier:
            return earlier[block_id]
        if self._auto_stage == AutoStage.AutoIncrement:
            stage = len(earlier)
            return Location(stage if ipu_id is None else ipu_id, stage)
        require(ipu_id is not None, f"poptorch.AutoStage.SameAsIpu requires an ipu_id for block '{block_id}'.")
        return Location(ipu_id or 0, ipu_id or 0)


class ShardedExecution(PipelinedExecution):
    """The IPUs take turns."""

    mode = ExecutionMode.Sharded


class _PhasedExecution(ExecutionStrategy):
    mode = ExecutionMode.Phased

    def __init__(self, *phases: Phase | Stage | str | list[Stage] | list[str]) -> None:
        self._phases = [
            phase if isinstance(phase, Phase) else Phase(*phase) if isinstance(phase, list) else Phase(phase)
            for phase in phases
        ]
        self.separate_backward_phase = False
        self.tensors_liveness = Liveness.AlwaysLive
        super().__init__(
            (stage, number, index)
            for index, phase in enumerate(self._phases)
            for number, stage in enumerate(phase.stages)
        )

    def set_in_vain(self) -> list[str]:
        used = {
            "useSeparateBackwardPhase": self.separate_backward_phase,
            "setTensorsLiveness": self.tensors_liveness != Liveness.AlwaysLive,
        }
        return [name for name, is_used in used.items() if is_used]

    def phase(self, phase: int) -> Phase:
        require(0 <= phase < len(self._phases), f"There are {len(self._phases)} phases, so no phase {phase}.")
        return self._phases[phase]

    def useSeparateBackwardPhase(self, use: bool = True) -> Self:
        self.separate_backward_phase = use
        return self


class ParallelPhasedExecution(_PhasedExecution):
    """Even phases run on even IPUs and odd phases on odd ones, so that one loads while the other computes."""


class SerialPhasedExecution(_PhasedExecution):
    """All phases run on the same IPUs."""

    def setTensorsLiveness(self, liveness: Liveness) -> Self:
        require(isinstance(liveness, Liveness), f"setTensorsLiveness takes a poptorch.Liveness, not {liveness!r}.")
        self.tensors_liveness = liveness
        return self
