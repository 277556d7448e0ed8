"""Hands a captured model and its options to the layer that PopART's sessions also use."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from popart import initializers, model_files
from popart.compiled_model import CompiledModel
from popart.dataflow import AnchorReturnType, DataFlow
from popart.dot_files import dot_writer
from popart.enums import RecomputationType
from popart.options import SessionOptions
from poptorch._captured import Captured
from poptorch._hardware import device_for
from poptorch._session_options import POPART_KEYS_WITHOUT_EFFECT, patterns, session_options
from poptorch._trees import named_leaves
from poptorch.enums import OutputMode
from poptorch.errors import Error, not_supported, require
from poptorch.options import Options

_BATCH_NORM_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def compile_captured(
    captured: Captured, weights: Mapping[str, np.ndarray], options: Options, train: Mapping[str, Any] | None
) -> CompiledModel:
    """`train` holds the optimiser's settings, if the model trains."""
    session = session_options(options, captured.placement, training=train is not None)
    updates = {name: output for name, output in captured.updates.items() if name in captured.weights}
    groups = {name: {"size": x.size, "stride": x.stride} for name, x in captured.replica_groups.items()}
    weights = {name: array[0, ...] if name in groups else array for name, array in weights.items()}
    _check_buffers(captured, updates, options)
    _check_system(captured, options, session)
    if path := os.environ.get("POPTORCH_EXPORT_PROTO_FILE"):
        model_files.write_whole(path, captured.with_weights(weights).SerializeToString())
    writable = {*updates, *groups, *options.updatable_named_buffers} if session.constantWeights else set(weights)
    num_ipus = captured.placement.num_ipus
    # As in PopTorch, a proportion for an IPU that the model does not use is no error.
    proportions = {f"IPU{ipu}": p for ipu, p in options.available_memory_proportion.items() if ipu < num_ipus}
    model_name = options.model_name or ("training" if train else "inference")
    model = captured.for_compiler(model_name, weights)
    compiled = CompiledModel(
        model,
        device_for(options, num_ipus * options.replication_factor),
        DataFlow(options.device_iterations, _anchors(captured, options, train["weights"] if train else [])),
        session,
        model_name,
        variables=[name for name in captured.weights if name in writable],
        updates=updates,
        memory_proportion=proportions,
        disable_passes=patterns(options).disabled_passes(),
        on_pass=dot_writer(session),
        seed=torch.initial_seed() if options.random_seed is None else options.random_seed,
        off_chip=[name for name in initializers.off_chip(model.proto.graph, session) if name in weights],
        **({"train": {**train, "loss": captured.loss, "replica_groups": groups}} if train else {}),
    )
    for name, (_, leaf) in zip(captured.outputs, named_leaves(captured.results, ""), strict=True):
        if (shape := compiled.executable.outputs[name].shape) != leaf.shape:
            raise Error(f"Unsupported op: the ONNX exporter gives '{name}' the shape {shape}, and torch {leaf.shape}.")
    compiled.without_effect += _without_effect(captured, options, session)
    compiled.prepare()
    return compiled


def _check_buffers(captured: Captured, updates: Mapping[str, str], options: Options) -> None:
    if unknown := [name for name in options.updatable_named_buffers if name not in captured.weights]:
        raise Error(f"Options.updatableNamedBuffers names '{unknown[0]}', which is not a buffer of the model.")
    # A batch norm that updates its statistics does not use them, so the first replica's are what broadcasting gives.
    changed = [name for name in updates if not name.endswith(_BATCH_NORM_STATISTICS)]
    if changed and options.replication_factor > 1 and options.broadcast_buffers:
        raise Error(
            f"The model changes '{changed[0]}'. PopTorch does not support broadcasting buffers. If your model is able "
            "to tolerate buffers becoming out of sync between replicas, you can disable buffer broadcasting using "
            "poptorch.Options.broadcastBuffers(False)."
        )


def _check_system(captured: Captured, options: Options, session: SessionOptions) -> None:
    if captured.loss and options.Distributed.numProcesses > 1:
        raise not_supported("Training with Options.Distributed", "gradients to pass between processes")
    for name, groups in captured.replica_groups.items():
        replicas = groups.count * groups.size
        require(replicas == options.replication_factor, f"'{name}' is grouped for a replicationFactor of {replicas}.")
    if not session.enablePipelining:
        return
    parts = captured.placement.num_stages
    rule = "must be greater than or equal to the number of pipeline stages"
    if captured.loss:
        require(
            options.Training.gradient_accumulation >= 2 * parts - 1,
            f"poptorch.Options().Training.gradientAccumulation {rule} ({2 * parts - 1}) when using "
            f"poptorch.PipelinedExecution. Please note that a model with {parts} pipeline stages in PopTorch will have "
            f"an additional {parts - 1} stages when training.",
        )
    else:
        require(
            options.device_iterations >= parts,
            f"poptorch.Options().deviceIterations {rule} ({parts}) when using poptorch.PipelinedExecution.",
        )


def _without_effect(captured: Captured, options: Options, session: SessionOptions) -> list[str]:
    names = [f"{prefix}{name}" for prefix, group in options.groups().items() for name in group.set_in_vain()]
    names += [key for key in options._Popart.options if key in POPART_KEYS_WITHOUT_EFFECT]
    if captured.has_checkpoints and session.autoRecomputation == RecomputationType.NoRecompute:
        names.append("recomputationCheckpoint (autoRecomputation is off)")
    return [*names, *options._execution_strategy.set_in_vain(), *captured.without_effect]


def _anchors(captured: Captured, options: Options, trained: list[str]) -> dict[str, AnchorReturnType]:
    def returned(mode: OutputMode, period: int) -> AnchorReturnType:
        return AnchorReturnType("EveryN", period) if mode == OutputMode.EveryN else AnchorReturnType(mode.name)

    default = returned(options.output_mode, options.output_return_period)
    anchors = {}
    for name, is_default, mode, period in options.anchored_tensors.values():
        anchors[captured.anchor_name(name, trained)] = default if is_default else returned(OutputMode(mode), period)
    changed_inputs = (output for name, output in captured.updates.items() if name in captured.inputs)
    return anchors | dict.fromkeys(captured.outputs, default) | dict.fromkeys(changed_inputs, AnchorReturnType("All"))
