"""SessionOptions. Each option is modelled, has no effect on a simulator, or is refused unless left at its default."""

# ruff: noqa: RUF012  (pydantic copies mutable defaults)

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from popart import enums, settings
from popart.exceptions import not_supported


@dataclass(frozen=True)
class Effect:
    kind: Literal["modelled", "without effect", "refused"]
    note: str  # For a refused option: what it needs.


def _modelled(note: str) -> Effect:
    return Effect("modelled", note)


_SEVERAL_IPUS = Effect("refused", "several IPUs")
_TRAINING = Effect("refused", "training")
_STREAMING_MEMORY = Effect("refused", "streaming memory")
_IO_TILES = Effect("refused", "I/O tiles")
_TILE_CODE = Effect("refused", "compiled tile code")
_BATCH_SERIALISATION = Effect("refused", "batch serialisation")

_BACKWARD = Effect("without effect", "Concerns only the backward pass and the weight update.")
_REPLICAS = Effect("without effect", "Concerns only replicas and pipelines.")
_OUTLINING = Effect("without effect", "Steers how PopART shares code between repeated subgraphs.")
_SCHEDULER = Effect("without effect", "Steers PopART's scheduler; the simulator has its own.")
_LOWERING = Effect("without effect", "Chooses between equivalent forms of PopART's own graph.")
_STREAMS = Effect("without effect", "Tunes the host's side of the streams.")
_CACHE = Effect("without effect", "Concerns Poplar's compilation and its caches.")
_DEBUGGING = Effect("without effect", "Debugs PopART or Poplar themselves.")
_RANDOM_STATE = Effect("without effect", "The random state can always be read and written.")
_STABLE = Effect("without effect", "Norms and softmax always use the numerically stable form.")
_DOT = _modelled("Shapes the DOT files.")
_PLANNER_KEYS = "The keys `availableMemoryProportion` and `partialsType` reach"

Strings = dict[str, str]
_ON_CHIP = settings.TensorLocationSettings.model_construct()


class SessionOptions(settings.Settings):
    constantWeights: Annotated[bool, _modelled("On: initialisers are constants. Off: they can be written.")] = True
    convolutionOptions: Annotated[Strings, _modelled(f"{_PLANNER_KEYS} convolutions.")] = {}
    matmulOptions: Annotated[Strings, _modelled(f"{_PLANNER_KEYS} matmuls.")] = {}
    lstmOptions: Annotated[Strings, _modelled(f"{_PLANNER_KEYS} LSTMs.")] = {}
    partialsTypeMatMuls: Annotated[str, _modelled("`half` or `float` partials for every matmul.")] = ""
    engineOptions: Annotated[Strings, _modelled("The `autoReport` keys write a profile; others have no effect.")] = {}
    syntheticDataMode: Annotated[
        enums.SyntheticDataMode, _modelled("Inputs are made on the device, and there is no host traffic.")
    ] = enums.SyntheticDataMode.Off
    enableStochasticRounding: Annotated[bool, _modelled("Rounds to half at random, without bias.")] = False
    enableFloatingPointChecks: Annotated[bool, _modelled("Traps overflow and invalid operations.")] = False
    enableSupportedDataTypeCasting: Annotated[bool, _modelled("Off: 64-bit integer inputs are errors.")] = True
    instrumentWithHardwareCycleCounter: Annotated[bool, _modelled("Allows `getCycleCount`.")] = False
    compileEngine: Annotated[bool, _modelled("Off: the session can be inspected, but not run.")] = True
    groupNormStridedChannelGrouping: Annotated[bool, _modelled("Group norm's groups interleave.")] = False
    dotChecks: Annotated[set[str], _modelled("The checkpoints at which DOT files are written.")] = set()
    logDir: Annotated[str | Path, _modelled("The folder for DOT files.")] = ""
    firstDotOp: Annotated[int, _DOT] = 0
    finalDotOp: Annotated[int, _DOT] = 10000
    dotOpNames: Annotated[bool, _DOT] = False
    separateCallOpPdfs: Annotated[bool, _DOT] = True
    updatableNamedBuffers: Annotated[list[str], _modelled("These initialisers stay writable.")] = []

    virtualGraphMode: Annotated[enums.VirtualGraphMode, _SEVERAL_IPUS] = enums.VirtualGraphMode.Off
    virtualGraphSplitRatios: Annotated[list[float], _SEVERAL_IPUS] = []
    enablePipelining: Annotated[bool, _SEVERAL_IPUS] = False
    replicatedGraphCount: Annotated[int, _SEVERAL_IPUS] = 1
    enableDistributedReplicatedGraphs: Annotated[bool, _SEVERAL_IPUS] = False
    globalReplicationFactor: Annotated[int, _SEVERAL_IPUS] = 1
    globalReplicaOffset: Annotated[int, _SEVERAL_IPUS] = 0
    accumulationFactor: Annotated[int, _TRAINING] = 1
    automaticLossScalingSettings: Annotated[settings.AutomaticLossScalingSettings, _TRAINING] = (
        settings.AutomaticLossScalingSettings.model_construct()
    )
    createImplicitPipeliningFwdOnlyProgram: Annotated[bool, _TRAINING] = False
    executionPhaseSettings: Annotated[settings.ExecutionPhaseSettings, _STREAMING_MEMORY] = (
        settings.ExecutionPhaseSettings.model_construct()
    )
    weightTensorLocationSettings: Annotated[settings.TensorLocationSettings, _STREAMING_MEMORY] = _ON_CHIP
    activationTensorLocationSettings: Annotated[settings.TensorLocationSettings, _STREAMING_MEMORY] = _ON_CHIP
    tensorLocationSettingsOverride: Annotated[dict[str, settings.TensorLocation], _STREAMING_MEMORY] = {}
    numIOTiles: Annotated[int, _IO_TILES] = 0
    batchSerializationSettings: Annotated[settings.BatchSerializationSettings, _BATCH_SERIALISATION] = (
        settings.BatchSerializationSettings.model_construct()
    )
    customCodelets: Annotated[list[str], _TILE_CODE] = []
    customCodeletCompileFlags: Annotated[str, _TILE_CODE] = ""

    enableGradientAccumulation: Annotated[bool, _BACKWARD] = False
    autoRecomputation: Annotated[enums.RecomputationType, _BACKWARD] = enums.RecomputationType.NoRecompute
    explicitRecomputation: Annotated[bool, _BACKWARD] = False
    accumulationAndReplicationReductionType: Annotated[enums.ReductionType, _BACKWARD] = enums.ReductionType.Sum
    meanAccumulationAndReplicationReductionStrategy: Annotated[enums.MeanReductionStrategy, _BACKWARD] = (
        enums.MeanReductionStrategy.Post
    )
    optimizerStateTensorLocationSettings: Annotated[settings.TensorLocationSettings, _BACKWARD] = _ON_CHIP
    accumulatorTensorLocationSettings: Annotated[settings.TensorLocationSettings, _BACKWARD] = _ON_CHIP
    accumulateOuterFragmentSettings: Annotated[settings.AccumulateOuterFragmentSettings, _BACKWARD] = (
        settings.AccumulateOuterFragmentSettings.model_construct()
    )
    autodiffSettings: Annotated[settings.AutodiffSettings, _BACKWARD] = settings.AutodiffSettings.model_construct()
    decomposeGradSum: Annotated[bool, _BACKWARD] = False
    delayVarUpdates: Annotated[bool, _BACKWARD] = True
    disableGradAccumulationTensorStreams: Annotated[bool, _BACKWARD] = False
    disableOptimizerStateTensorStreams: Annotated[bool, _BACKWARD] = False
    scheduleNonWeightUpdateGradientConsumersEarly: Annotated[bool, _BACKWARD] = False
    mergeVarUpdate: Annotated[enums.MergeVarUpdateType, _BACKWARD] = enums.MergeVarUpdateType.Off
    mergeVarUpdateMemThreshold: Annotated[int, _BACKWARD] = 1_000_000
    looseThresholdAtPeak: Annotated[int, _BACKWARD] = 8000
    ensureFp32LossScaleTensor: Annotated[bool, _BACKWARD] = False
    useLoopCandidateCreator: Annotated[bool, _LOWERING] = False

    enableReplicatedGraphs: Annotated[bool, _REPLICAS] = False
    gclOptions: Annotated[Strings, _REPLICAS] = {}
    replicatedCollectivesSettings: Annotated[settings.ReplicatedCollectivesSettings, _REPLICAS] = (
        settings.ReplicatedCollectivesSettings.model_construct()
    )
    stashAllTensorsInferencePipeline: Annotated[bool, _REPLICAS] = False

    enableOutlining: Annotated[bool, _OUTLINING] = True
    enableOutliningCopyCostPruning: Annotated[bool, _OUTLINING] = True
    outlineThreshold: Annotated[float, _OUTLINING] = 1.0
    outlineSequenceBreakCost: Annotated[float, _OUTLINING] = 10000.0
    subgraphCopyingStrategy: Annotated[enums.SubgraphCopyingStrategy, _OUTLINING] = (
        enums.SubgraphCopyingStrategy.OnEnterAndExit
    )
    aliasZeroCopy: Annotated[bool, _OUTLINING] = False

    kahnTieBreaker: Annotated[str, _SCHEDULER] = "greedy"
    timeLimitScheduler: Annotated[float, _SCHEDULER] = 1e9
    swapLimitScheduler: Annotated[int, _SCHEDULER] = 10**9
    transitiveClosureOptimizationThreshold: Annotated[int, _SCHEDULER] = 100_000
    serializedPoprithmsShiftGraphsDir: Annotated[str, _SCHEDULER] = ""

    useHostCopyOps: Annotated[bool, _LOWERING] = False
    enableExplicitMainLoops: Annotated[bool, _LOWERING] = False
    enableFullyConnectedPass: Annotated[bool, _LOWERING] = True
    enableSerializedMatmuls: Annotated[bool, _LOWERING] = True
    enableConstantFoldingOfMultipleConsumers: Annotated[bool, _LOWERING] = True
    enableInplaceAmbiguityChecking: Annotated[bool, _LOWERING] = False
    enableEfficientOverlapIOTopoCons: Annotated[bool, _LOWERING] = False
    enableMergeExchange: Annotated[bool, _LOWERING] = True
    experimentalSettings: Annotated[settings.ExperimentalSettings, _LOWERING] = (
        settings.ExperimentalSettings.model_construct()
    )
    enableStableNorm: Annotated[bool, _STABLE] = False
    enableNonStableSoftmax: Annotated[bool, _STABLE] = False

    enablePrefetchDatastreams: Annotated[bool, _STREAMS] = True
    defaultBufferingDepth: Annotated[int, _STREAMS] = 1
    defaultPrefetchBufferingDepth: Annotated[int, _STREAMS] = 1
    bufferingDepthMap: Annotated[dict[str, int], _STREAMS] = {}
    prefetchBufferingDepthMap: Annotated[dict[str, int], _STREAMS] = {}
    rearrangeAnchorsOnHost: Annotated[bool, _STREAMS] = True
    rearrangeStreamsOnHost: Annotated[bool, _STREAMS] = False
    groupHostSync: Annotated[bool, _STREAMS] = False

    enableEngineCaching: Annotated[bool, _CACHE] = False
    enableVariablesCaching: Annotated[bool, _CACHE] = True
    cachePath: Annotated[str | Path, _CACHE] = "session_cache"
    compilationProgressTotal: Annotated[int, _CACHE] = 100

    enableLoadAndOffloadRNGState: Annotated[bool, _RANDOM_STATE] = False
    enableRngStateManagement: Annotated[bool, _RANDOM_STATE] = False

    reportOptions: Annotated[Strings, _DEBUGGING] = {}
    hardwareInstrumentations: Annotated[set[enums.Instrumentation], _DEBUGGING] = {enums.Instrumentation.Outer}
    opxAliasChecking: Annotated[bool, _DEBUGGING] = False
    opxModifyChecking: Annotated[bool, _DEBUGGING] = False
    exportPoplarComputationGraph: Annotated[bool, _DEBUGGING] = False
    exportPoplarVertexGraph: Annotated[bool, _DEBUGGING] = False
    strictOpVersions: Annotated[bool, _DEBUGGING] = True
    throwIfLog2ScaleTensorNotInRange: Annotated[bool, _DEBUGGING] = True

    @property
    def _enableRngStateManagement(self) -> bool:
        return self.enableRngStateManagement

    def enableExplicitIR(self, enable: bool) -> None:
        self.useHostCopyOps = self.enableExplicitMainLoops = self.explicitRecomputation = enable

    def getGlobalReplicationFactor(self) -> int:
        if self.enableDistributedReplicatedGraphs:
            return self.globalReplicationFactor
        return self.replicatedGraphCount if self.enableReplicatedGraphs else 1


def option_effects() -> dict[str, Effect]:
    return {name: field.metadata[0] for name, field in SessionOptions.model_fields.items()}


def _changed(options: SessionOptions, kind: str) -> Iterator[tuple[str, Effect]]:
    values, defaults = options.model_dump(warnings=False), SessionOptions().model_dump()
    for name, effect in option_effects().items():
        if effect.kind == kind and values[name] != defaults[name]:
            yield name, effect


def refuse_unsupported(options: SessionOptions) -> None:
    for name, effect in _changed(options, "refused"):
        raise not_supported(f"The option '{name}'", effect.note)


def set_without_effect(options: SessionOptions) -> list[str]:
    """The options that the script has set in vain, for the report to list."""
    return [name for name, _ in _changed(options, "without effect")]
