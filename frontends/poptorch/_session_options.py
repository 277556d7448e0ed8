"""PopTorch's options as PopART's, which the layer that both front ends share then hands to the compiler."""

import functools
from collections.abc import Mapping
from typing import Any

from popart import enums as popart_enums
from popart.options import SessionOptions
from popart.patterns import Patterns
from popart.settings import TensorLocation, TensorLocationSettings
from poptorch._captured import Placement
from poptorch._logging import logger
from poptorch.enums import ExecutionMode
from poptorch.errors import Error
from poptorch.options import Options

# These steer PopART's own sessions or files, which PopTorch has its own options for.
POPART_KEYS_WITHOUT_EFFECT = (
    "compileEngine",
    "enableSupportedDataTypeCasting",
    "groupNormStridedChannelGrouping",
    "instrumentWithHardwareCycleCounter",
    "saveInitializersToFile",
    "updatableNamedBuffers",
)
_LOCATIONS = {"weight": "weight", "optimizer": "optimizerState", "accumulator": "accumulator"}


def session_options(options: Options, placement: Placement, training: bool) -> SessionOptions:
    """What the script has set through `_Popart` wins."""
    session = SessionOptions(
        constantWeights=False,
        logDir=options.log_dir,
        enableStochasticRounding=options.Precision.stochastic_rounding,
        enableFloatingPointChecks=options.Precision.floating_point_exceptions,
        syntheticDataMode=popart_enums.SyntheticDataMode["RandomNormal" if options.synthetic_data else "Off"],
    )
    settings = _of_system(options, placement, training) | (_of_training(options) if training else {})
    settings |= {key: value for key, value in options._Popart.options.items() if key not in POPART_KEYS_WITHOUT_EFFECT}
    session.enableExplicitIR(bool(settings.pop("enableExplicitIR", False)))
    if partials := options.Precision.partials_type:
        settings.setdefault("partialsTypeMatMuls", partials)
        settings["convolutionOptions"] = {"partialsType": partials} | settings.get("convolutionOptions", {})
    if options.profile_dir:
        reporting = {"autoReport.all": "true", "autoReport.directory": options.profile_dir}
        settings["engineOptions"] = reporting | settings.get("engineOptions", {})
    for key, value in settings.items():
        _set(session, key, value)
    return session


def _of_system(options: Options, placement: Placement, training: bool) -> dict[str, Any]:
    settings: dict[str, Any] = {"numIOTiles": options.TensorLocations.num_io_tiles}
    if options.replication_factor > 1:
        settings |= {"enableReplicatedGraphs": True, "replicatedGraphCount": options.replication_factor}
    if placement.mode == ExecutionMode.Phased:
        settings["virtualGraphMode"] = popart_enums.VirtualGraphMode.ExecutionPhases
    elif placement.num_ipus > 1:
        settings["virtualGraphMode"] = popart_enums.VirtualGraphMode.Manual
    settings["enablePipelining"] = placement.mode == ExecutionMode.Pipelined
    if training and placement.mode == ExecutionMode.Pipelined:
        settings["autoRecomputation"] = popart_enums.RecomputationType.Pipeline
    default_location = {"onChip": 0} if placement.mode == ExecutionMode.Phased else {}
    for kind, name in _LOCATIONS.items():
        given = getattr(options.TensorLocations, f"location_{kind}")
        if location := (default_location | given if training or kind == "weight" else given):
            settings[f"{name}TensorLocationSettings"] = _location(location)
    return settings


def _of_training(options: Options) -> dict[str, Any]:
    training = options.Training
    reduction = popart_enums.ReductionType[training.accumulation_and_replication_reduction_type.name]
    return {
        "enableGradientAccumulation": training.gradient_accumulation > 1,
        "accumulationFactor": training.gradient_accumulation,
        "accumulationAndReplicationReductionType": reduction,
        "automaticLossScalingSettings.enabled": training.automatic_loss_scaling,
    }


def _location(given: Mapping[str, int]) -> TensorLocationSettings:
    location = TensorLocation(
        storage=popart_enums.TensorStorage["OnChip" if given.get("onChip", 1) else "OffChip"],
        loadTileSet=popart_enums.TileSet["IO" if given.get("useIOTilesToLoad") else "Compute"],
        storageTileSet=popart_enums.TileSet["IO" if given.get("useIOTilesToStore") else "Compute"],
        replicatedTensorSharding=popart_enums.ReplicatedTensorSharding[
            "On" if given.get("useReplicatedTensorSharding") else "Off"
        ],
    )
    least_sizes = {key: count for key, count in given.items() if key.startswith("minElements")}
    return TensorLocationSettings(location=location, **least_sizes)


def _set(session: SessionOptions, key: str, value: Any) -> None:
    *groups, name = key.split(".")
    try:
        setattr(functools.reduce(getattr, groups, session), name, value)
    except AttributeError as error:
        raise Error(f"Unknown PopART option '{key}'. {error}") from error
    if isinstance(value, Mapping):
        for entry, setting in value.items():
            logger.debug("poptorch.Options set %s[%s] to %s", key, entry, setting)
    else:
        shown = int(value) if isinstance(value, bool) else getattr(value, "name", value)
        logger.debug("poptorch.Options %s set to value %s", key, shown)


def patterns(options: Options) -> Patterns:
    level = options._Popart.patterns_level
    if level not in list(popart_enums.PatternsLevel):
        raise Error(f"The level of setPatterns must be one of popart.PatternsLevel, 0 to 3, not {level}.")
    chosen = Patterns(popart_enums.PatternsLevel(level)).enableRuntimeAsserts(False)
    for name, enabled in options._Popart.patterns.items():
        chosen.enablePattern(name, enabled)
    return chosen
