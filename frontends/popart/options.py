"""SessionOptions. Each option is modelled, has no effect on a simulator, or is refused unless left at its default."""

# ruff: noqa: RUF012  (pydantic copies mutable defaults)

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from popart import enums, settings
from popart.exceptions import not_supported, popart_exception


@dataclass(frozen=True)
class Effect:
    kind: Literal["modelled", "without effect", "refused"]
    note: str  # For a refused option: what it needs.
    needs_training: bool = False


def _modelled(note: str) -> Effect:
    return Effect("modelled", note)


def _in_training(note: str) -> Effect:
    return Effect("modelled", note, needs_training=True)


_SEVERAL_HOSTS = Effect("refused", "several hosts")
_TILE_CODE = Effect("refused", "compiled tile code")

_BACKWARD = Effect("without effect", "Chooses between equivalent forms of the backward pass and the weight update.")
_REPLICAS = Effect("without effect", "Tunes collectives and pipelines; the simulator has one form of each.")
_AUTOMATIC_SPLIT = Effect("without effect", "The automatic split fits memory and then balances time.")
_PHASES = Effect("without effect", "Phases come from the annotations, and each loads its weights at its start.")
_WHOLE_BATCHES = Effect("without effect", "Batches stay whole: the same results, with no memory saved.")
_OUTLINING = Effect("without effect", "Steers how PopART shares code between repeated subgraphs.")
_SCHEDULER = Effect("without effect", "Steers PopART's scheduler; the simulator has its own.")
_LOWERING = Effect("without effect", "Chooses between equivalent forms of PopART's own graph.")
_STREAMS = Effect("without effect", "Tunes the host's side of the streams.")
_CACHE = Effect("without effect", "Concerns Poplar's compilation and its caches.")
_DEBUGGING = Effect("without effect", "Debugs PopART or Poplar themselves.")
_RANDOM_STATE = Effect("without effect", "The random state can always be read and written.")
_STABLE = Effect("without effect", "Norms and softmax always use the numerically stable form.")
_REPLICATION = _modelled("Together they give the number of replicas.")
_ACCUMULATION = _in_training("Together they give the micro-batches for each weight update.")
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
    engineOptions: Annotated[Strings, _modelled("`autoReport.*` and `debug.allowOutOfMemory` write profiles.")] = {}
    syntheticDataMode: Annotated[
        enums.SyntheticDataMode, _modelled("Inputs are made on the device, and there is no host traffic.")
    ] = enums.SyntheticDataMode.Off
    enableStochasticRounding: Annotated[bool, _modelled("Rounds to half at random, without bias.")] = False
    enableFloatingPointChecks: Annotated[bool, _modelled("Traps overflow and invalid operations.")] = False
    enableSupportedDataTypeCasting: Annotated[bool, _modelled("Off: 64-bit integer inputs are errors.")] = True
    instrumentWithHardwareCycleCounter: Annotated[bool, _modelled("Allows `getCycleCount`.")] = False
    hardwareInstrumentations: Annotated[
        set[enums.Instrumentation], _modelled("`Outer` counts a run; `Inner` its mean iteration, as `inner_ipu_<n>`.")
    ] = {enums.Instrumentation.Outer}
    compileEngine: Annotated[bool, _modelled("Off: the session can be inspected, but not run.")] = True
    groupNormStridedChannelGrouping: Annotated[bool, _modelled("Group norm's groups interleave.")] = False
    dotChecks: Annotated[set[str], _modelled("The checkpoints at which DOT files are written.")] = set()
    logDir: Annotated[str | Path, _modelled("The folder for DOT files.")] = ""
    firstDotOp: Annotated[int, _DOT] = 0
    finalDotOp: Annotated[int, _DOT] = 10000
    dotOpNames: Annotated[bool, _DOT] = False
    separateCallOpPdfs: Annotated[bool, _DOT] = True
    updatableNamedBuffers: Annotated[list[str], _modelled("These initialisers stay writable.")] = []

    virtualGraphMode: Annotated[
        enums.VirtualGraphMode, _modelled("`Off` keeps a replica on one IPU, and discards the annotations.")
    ] = enums.VirtualGraphMode.Off
    enablePipelining: Annotated[bool, _modelled("Overlaps micro-batches across a replica's IPUs.")] = False
    enableReplicatedGraphs: Annotated[bool, _REPLICATION] = False
    replicatedGraphCount: Annotated[int, _REPLICATION] = 1
    numIOTiles: Annotated[
        int,
        _modelled("These tiles carry every stream, whatever its `TileSet`. No effect on a model device with too few."),
    ] = 0
    enablePrefetchDatastreams: Annotated[bool, _modelled("The host readies the next input early.")] = True
    weightTensorLocationSettings: Annotated[
        settings.TensorLocationSettings,
        _modelled("`OffChip` streams the weights in. Sharding reaches their state and update, but they stay whole."),
    ] = _ON_CHIP
    tensorLocationSettingsOverride: Annotated[
        dict[str, settings.TensorLocation], _modelled("The storage of single weights. Other entries have no effect.")
    ] = {}

    enableGradientAccumulation: Annotated[bool, _ACCUMULATION] = False
    accumulationFactor: Annotated[int, _ACCUMULATION] = 1
    accumulationAndReplicationReductionType: Annotated[
        enums.ReductionType, _in_training("Sums or averages the gradients of micro-batches and replicas.")
    ] = enums.ReductionType.Sum
    autoRecomputation: Annotated[
        enums.RecomputationType, _in_training("The backward pass computes activations again.")
    ] = enums.RecomputationType.NoRecompute
    optimizerStateTensorLocationSettings: Annotated[
        settings.TensorLocationSettings, _in_training("Keeps the state off the chip, or shards it over the replicas.")
    ] = _ON_CHIP
    accumulatorTensorLocationSettings: Annotated[
        settings.TensorLocationSettings, _in_training("Keeps the accumulators off the chip. They are never sharded.")
    ] = _ON_CHIP
    activationTensorLocationSettings: Annotated[
        settings.TensorLocationSettings, _in_training("Keeps activations off the chip until the backward pass.")
    ] = _ON_CHIP
    automaticLossScalingSettings: Annotated[
        settings.AutomaticLossScalingSettings, _in_training("The device halves or doubles the loss scale.")
    ] = settings.AutomaticLossScalingSettings.model_construct()
    disableGradAccumulationTensorStreams: Annotated[bool, _in_training("`modelToHost` omits accumulators.")] = False
    disableOptimizerStateTensorStreams: Annotated[bool, _in_training("`modelToHost` omits the state.")] = False
    createImplicitPipeliningFwdOnlyProgram: Annotated[
        bool, _in_training('Allows `run("implicitPipeliningFwdOnly", stepio)`, which changes no weight.')
    ] = False

    enableDistributedReplicatedGraphs: Annotated[bool, _SEVERAL_HOSTS] = False
    globalReplicationFactor: Annotated[int, _SEVERAL_HOSTS] = 1
    globalReplicaOffset: Annotated[int, _SEVERAL_HOSTS] = 0
    customCodelets: Annotated[list[str], _TILE_CODE] = []
    customCodeletCompileFlags: Annotated[str, _TILE_CODE] = ""

    virtualGraphSplitRatios: Annotated[list[float], _AUTOMATIC_SPLIT] = []
    executionPhaseSettings: Annotated[settings.ExecutionPhaseSettings, _PHASES] = (
        settings.ExecutionPhaseSettings.model_construct()
    )
    batchSerializationSettings: Annotated[settings.BatchSerializationSettings, _WHOLE_BATCHES] = (
        settings.BatchSerializationSettings.model_construct()
    )

    explicitRecomputation: Annotated[bool, _BACKWARD] = False
    meanAccumulationAndReplicationReductionStrategy: Annotated[enums.MeanReductionStrategy, _BACKWARD] = (
        enums.MeanReductionStrategy.Post
    )
    accumulateOuterFragmentSettings: Annotated[settings.AccumulateOuterFragmentSettings, _BACKWARD] = (
        settings.AccumulateOuterFragmentSettings.model_construct()
    )
    autodiffSettings: Annotated[settings.AutodiffSettings, _BACKWARD] = settings.AutodiffSettings.model_construct()
    decomposeGradSum: Annotated[bool, _BACKWARD] = False
    delayVarUpdates: Annotated[bool, _BACKWARD] = True
    scheduleNonWeightUpdateGradientConsumersEarly: Annotated[bool, _BACKWARD] = False
    mergeVarUpdate: Annotated[enums.MergeVarUpdateType, _BACKWARD] = enums.MergeVarUpdateType.Off
    mergeVarUpdateMemThreshold: Annotated[int, _BACKWARD] = 1_000_000
    looseThresholdAtPeak: Annotated[int, _BACKWARD] = 8000
    ensureFp32LossScaleTensor: Annotated[bool, _BACKWARD] = False
    useLoopCandidateCreator: Annotated[bool, _LOWERING] = False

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
    opxAliasChecking: Annotated[bool, _DEBUGGING] = False
    opxModifyChecking: Annotated[bool, _DEBUGGING] = False
    exportPoplarComputationGraph: Annotated[bool, _DEBUGGING] = False
    exportPoplarVertexGraph: Annotated[bool, _DEBUGGING] = False
    strictOpVersions: Annotated[bool, _DEBUGGING] = True
    throwIfLog2ScaleTensorNotInRange: Annotated[bool, _DEBUGGING] = True

    def enableExplicitIR(self, enable: bool) -> None:
        self.useHostCopyOps = self.enableExplicitMainLoops = self.explicitRecomputation = enable

    def getAccumulationFactor(self) -> int:
        if self.accumulationFactor > 1 and not self.enableGradientAccumulation:
            raise popart_exception("enableGradientAccumulation is false, but accumulationFactor > 1.")
        return self.accumulationFactor

    def getGlobalReplicationFactor(self) -> int:
        if self.enableDistributedReplicatedGraphs:
            return self.globalReplicationFactor
        return self.replicatedGraphCount if self.enableReplicatedGraphs else 1


def option_effects() -> dict[str, Effect]:
    return {name: field.metadata[0] for name, field in SessionOptions.model_fields.items()}


def _changed(options: SessionOptions) -> dict[str, Effect]:
    values, defaults = options.model_dump(warnings=False), SessionOptions().model_dump()
    return {name: effect for name, effect in option_effects().items() if values[name] != defaults[name]}


def refuse_unsupported(options: SessionOptions) -> None:
    for name, effect in _changed(options).items():
        if effect.kind == "refused":
            raise not_supported(f"The option '{name}'", effect.note)


def set_without_effect(options: SessionOptions, trains: bool) -> list[str]:
    """The options that the script has set in vain, for the report to list."""
    return [
        name
        for name, effect in _changed(options).items()
        if effect.kind == "without effect"
        or (effect.needs_training and not trains)
        or (name == "replicatedGraphCount" and not options.enableReplicatedGraphs)
    ]
