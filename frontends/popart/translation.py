"""SessionOptions as keywords of `ipusim.compile`."""

from typing import Any

from popart.enums import (
    GradientTensorTrackingMethod,
    RecomputationType,
    ReductionType,
    ReplicatedTensorSharding,
    SyntheticDataMode,
    TensorStorage,
    VirtualGraphMode,
)
from popart.exceptions import popart_exception
from popart.options import SessionOptions
from popart.settings import AutomaticLossScalingSettings

PLANNER_KEYS = ("availableMemoryProportion", "partialsType")

# Execution phases may or may not come with annotations, so there the compiler looks for itself.
_SHARDING = {VirtualGraphMode.Off: "off", VirtualGraphMode.Manual: "manual", VirtualGraphMode.Auto: "auto"}


def compile_keywords(options: SessionOptions, batches_per_step: int, given: dict[str, Any]) -> dict[str, Any]:
    """What is `given` wins. Its dicts of proportions, partials and training are merged over those of the options."""
    trains, recomputation = bool(given.get("train")), options.autoRecomputation
    recomputes = options.enablePipelining if recomputation is RecomputationType.Pipeline else bool(recomputation)
    accumulation = given.get("accumulate", options.getAccumulationFactor())
    keywords = {
        "iterations": batches_per_step * accumulation,
        "accumulate": accumulation,
        "replicas": options.getGlobalReplicationFactor(),
        "sharding": _SHARDING.get(options.virtualGraphMode),
        "phased": options.virtualGraphMode is VirtualGraphMode.ExecutionPhases,
        "pipeline": options.enablePipelining,
        "recompute": trains and recomputes,
        "io_tiles": options.numIOTiles,
        "prefetch": options.enablePrefetchDatastreams,
        "host_io": options.syntheticDataMode is SyntheticDataMode.Off,
        "stochastic_rounding": options.enableStochasticRounding,
        "float_checks": options.enableFloatingPointChecks,
    }
    dicts = _planner_settings(options) | ({"train": _training_settings(options)} if trains else {})
    return keywords | given | {key: values | given.get(key, {}) for key, values in dicts.items()}


def _training_settings(options: SessionOptions) -> dict[str, Any]:
    reduction = options.accumulationAndReplicationReductionType
    if reduction is ReductionType.NoReduction:
        raise popart_exception("accumulationAndReplicationReductionType must be ReductionType.Sum or Mean.")
    state, accumulators = options.optimizerStateTensorLocationSettings, options.accumulatorTensorLocationSettings
    activations = options.activationTensorLocationSettings
    offloaded = [kind for kind in (state, accumulators, activations) if kind.location.storage is TensorStorage.OffChip]
    sharded = [
        kind
        for kind in (state, options.weightTensorLocationSettings)
        if kind.location.replicatedTensorSharding is ReplicatedTensorSharding.On
    ]
    return {
        "reduction": reduction.name.lower(),
        "offload_state": state in offloaded,
        "offload_accumulators": accumulators in offloaded,
        "offload_activations": activations in offloaded,
        "min_offloaded_elements": min((kind.minElementsForOffChip for kind in offloaded), default=0),
        "shard_state": bool(sharded),
        "min_sharded_elements": min((kind.minElementsForReplicatedTensorSharding for kind in sharded), default=0),
        "automatic_scaling": _automatic_scaling(options.automaticLossScalingSettings),
    }


def _automatic_scaling(settings: AutomaticLossScalingSettings) -> dict[str, Any] | None:
    if not settings.enabled:
        return None
    method = settings.gradientTensorTrackingMethod
    tracked: str | list[str] = "products" if method is GradientTensorTrackingMethod.ConvAndMatmulGradients else "all"
    if settings.toTrackTensors is not None or method is GradientTensorTrackingMethod.GradientsOfUserSpecifiedTensors:
        if not settings.toTrackTensors:
            raise popart_exception("[AutomaticLossScale transform] An empty list was set as 'toTrackTensors'.")
        tracked = settings.toTrackTensors
    return {
        "edge": settings.binEdgeLocation,
        "threshold": settings.thresholdUpperCountProportion,
        "period": settings.updatePeriod,
        "tracked": tracked,
    }


def _planner_settings(options: SessionOptions) -> dict[str, dict[str, Any]]:
    """PopART's maps of strings, keyed by op type."""
    matmul = dict(options.matmulOptions)
    if options.partialsTypeMatMuls:
        matmul["partialsType"] = options.partialsTypeMatMuls
    proportions: dict[str, Any] = {}
    partials: dict[str, Any] = {}
    for op_type, chosen in {"Conv": options.convolutionOptions, "MatMul": matmul, "LSTM": options.lstmOptions}.items():
        if "partialsType" in chosen:
            partials[op_type] = partials_type(chosen["partialsType"])
        if "availableMemoryProportion" in chosen:
            proportions[op_type] = memory_proportion(chosen["availableMemoryProportion"])
    return {"memory_proportion": proportions, "partials": partials}


def partials_type(name: str) -> str:
    if name.lower() not in ("half", "float"):
        raise popart_exception(f"Bad option \"{name}\" for the partials type. Valid options are 'half' and 'float'.")
    return name.lower()


def memory_proportion(value: float | str) -> float:
    try:
        if 0 < float(value) <= 1:
            return float(value)
    except ValueError:
        pass
    raise popart_exception(f"availableMemoryProportion must be in (0,1], not {value}")
