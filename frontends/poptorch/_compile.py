"""Hands a captured model and its options to the layer that PopART's sessions also use."""

import functools
import os
from collections.abc import Mapping

import numpy as np
import torch

from popart import model_files
from popart.compiled_model import CompiledModel
from popart.dataflow import AnchorReturnType, DataFlow
from popart.dot_files import dot_writer
from popart.enums import PatternsLevel, SyntheticDataMode
from popart.options import SessionOptions
from popart.patterns import Patterns
from poptorch._captured import Captured
from poptorch._hardware import device_for
from poptorch._logging import logger
from poptorch._trees import named_leaves
from poptorch.enums import ExecutionMode, OutputMode
from poptorch.errors import Error, not_supported
from poptorch.options import Options

# These steer PopART's own sessions or files, which PopTorch has its own options for.
_POPART_KEYS_WITHOUT_EFFECT = (
    "compileEngine",
    "enableSupportedDataTypeCasting",
    "groupNormStridedChannelGrouping",
    "instrumentWithHardwareCycleCounter",
    "saveInitializersToFile",
    "updatableNamedBuffers",
)


def refuse_unsupported(options: Options) -> None:
    for prefix, group in options.groups().items():
        for name, effect in group.changed():
            if effect.kind == "refused":
                raise not_supported(f"Options.{prefix}{name}", effect.note)
    if options._execution_strategy.mode == ExecutionMode.Phased:
        raise not_supported(f"poptorch.{type(options._execution_strategy).__name__}", "streaming memory")


def compile_captured(captured: Captured, weights: Mapping[str, np.ndarray], options: Options) -> CompiledModel:
    if captured.num_ipus > 1:
        raise not_supported(f"A poptorch.Block or BeginBlock on IPU {captured.num_ipus - 1}", "several IPUs")
    if unknown := [name for name in options.updatable_named_buffers if name not in captured.weights]:
        raise Error(f"Options.updatableNamedBuffers names '{unknown[0]}', which is not a buffer of the model.")
    if path := os.environ.get("POPTORCH_EXPORT_PROTO_FILE"):
        model_files.write_whole(path, captured.with_weights(weights).SerializeToString())
    session_options = _session_options(options)
    updates = {name: output for name, output in captured.updates.items() if name in captured.weights}
    writable = {*updates, *options.updatable_named_buffers} if session_options.constantWeights else set(weights)
    # As in PopTorch, a proportion for an IPU that the model does not use is no error.
    proportions = {f"IPU{ipu}": p for ipu, p in options.available_memory_proportion.items() if ipu < captured.num_ipus}
    model_name = options.model_name or "inference"
    compiled = CompiledModel(
        captured.for_compiler(model_name, weights),
        device_for(options, captured.num_ipus),
        DataFlow(options.device_iterations, _anchors(captured, options)),
        session_options,
        model_name,
        variables=[name for name in captured.weights if name in writable],
        updates=updates,
        memory_proportion=proportions,
        disable_passes=_patterns(options).disabled_passes(),
        on_pass=dot_writer(session_options),
        seed=torch.initial_seed() if options.random_seed is None else options.random_seed,
    )
    for name, (_, leaf) in zip(captured.outputs, named_leaves(captured.results, ""), strict=True):
        if (shape := compiled.executable.outputs[name].shape) != leaf.shape:
            raise Error(f"Unsupported op: the ONNX exporter gives '{name}' the shape {shape}, and torch {leaf.shape}.")
    changed = (f"{prefix}{name}" for prefix, group in options.groups().items() for name, _ in group.changed())
    ignored = [key for key in options._Popart.options if key in _POPART_KEYS_WITHOUT_EFFECT]
    compiled.without_effect += [*changed, *ignored, *captured.without_effect]
    compiled.prepare()
    return compiled


def _anchors(captured: Captured, options: Options) -> dict[str, AnchorReturnType]:
    def returned(mode: OutputMode, period: int) -> AnchorReturnType:
        return AnchorReturnType("EveryN", period) if mode == OutputMode.EveryN else AnchorReturnType(mode.name)

    default = returned(options.output_mode, options.output_return_period)
    anchors = {}
    known = captured.tensor_names() if options.anchored_tensors else []
    for name, is_default, mode, period in options.anchored_tensors.values():
        if name not in known:
            raise Error(f"Anchor tensor '{name}' not in the model. getTensorNames() lists those that are.")
        anchors[name] = default if is_default else returned(OutputMode(mode), period)
    changed_inputs = (output for name, output in captured.updates.items() if name in captured.inputs)
    return anchors | dict.fromkeys(captured.outputs, default) | dict.fromkeys(changed_inputs, AnchorReturnType("All"))


def _session_options(options: Options) -> SessionOptions:
    session = SessionOptions(
        constantWeights=False,
        logDir=options.log_dir,
        enableStochasticRounding=options.Precision.stochastic_rounding,
        enableFloatingPointChecks=options.Precision.floating_point_exceptions,
        syntheticDataMode=SyntheticDataMode.RandomNormal if options.synthetic_data else SyntheticDataMode.Off,
    )
    settings = {key: value for key, value in options._Popart.options.items() if key not in _POPART_KEYS_WITHOUT_EFFECT}
    session.enableExplicitIR(bool(settings.pop("enableExplicitIR", False)))
    if partials := options.Precision.partials_type:
        settings.setdefault("partialsTypeMatMuls", partials)
        settings["convolutionOptions"] = {"partialsType": partials} | settings.get("convolutionOptions", {})
    if options.profile_dir:
        reporting = {"autoReport.all": "true", "autoReport.directory": options.profile_dir}
        settings["engineOptions"] = reporting | settings.get("engineOptions", {})
    for key, value in settings.items():
        *groups, name = key.split(".")
        try:
            setattr(functools.reduce(getattr, groups, session), name, value)
        except AttributeError as error:
            raise Error(f"Unknown PopART option '{key}'. {error}") from error
        if isinstance(value, Mapping):
            for entry, setting in value.items():
                logger.debug("poptorch.Options set %s[%s] to %s", key, entry, setting)
        else:
            logger.debug("poptorch.Options set %s to value %s", key, value)
    return session


def _patterns(options: Options) -> Patterns:
    level = options._Popart.patterns_level
    if level not in list(PatternsLevel):
        raise Error(f"The level of setPatterns must be one of popart.PatternsLevel, 0 to 3, not {level}.")
    patterns = Patterns(PatternsLevel(level)).enableRuntimeAsserts(False)
    for name, enabled in options._Popart.patterns.items():
        patterns.enablePattern(name, enabled)
    return patterns
