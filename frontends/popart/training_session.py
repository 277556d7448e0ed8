"""TrainingSession: a session whose run also computes the gradients of a loss, and applies an optimiser."""

import copy
import math
from typing import Any

import numpy as np

from popart import initializers, model_files, session_model, training_anchors
from popart.compiled_model import CompiledModel
from popart.dataflow import DataFlow
from popart.devices import DeviceInfo
from popart.enums import RecomputationType
from popart.exceptions import errors_as, popart_exception, popart_runtime_error
from popart.optimizers import Optimizer
from popart.options import SessionOptions
from popart.patterns import Patterns
from popart.prefixes import reservedAccumPrefix
from popart.session import Session
from popart.step_io import IStepIO
from popart.tensor_info import InputShapeInfo

_FORWARD_ONLY = "implicitPipeliningFwdOnly"


class TrainingSession(Session):
    _trains = True

    def __init__(
        self,
        fnModel: model_files.ModelSource,
        dataFlow: DataFlow,
        loss: str,
        optimizer: Optimizer,
        deviceInfo: DeviceInfo,
        inputShapeInfo: InputShapeInfo | None = None,
        patterns: Patterns | None = None,
        userOptions: SessionOptions | None = None,
        name: str = "training",
    ) -> None:
        if not isinstance(loss, str):
            raise popart_exception(f"loss must be the id of one tensor, not {loss!r}.")
        self._loss = loss
        self._optimizer = _own_copy(optimizer)
        super().__init__(fnModel, dataFlow, deviceInfo, inputShapeInfo, patterns, userOptions, name)

    def _compile(self, **keywords: Any) -> CompiledModel:
        graph, options = self._model.graph, self._options
        self._check_loss()
        self._trained = initializers.trainable(graph)
        if options.automaticLossScalingSettings.enabled and self._optimizer.loss_scaling.isConst():
            raise popart_exception("Automatic loss scaling needs a lossScaling that is not constant: pass (n, False).")
        keywords["train"] = self._optimizer.native_settings(self._trained) | {
            "loss": self._loss,
            "weights": self._trained,
            "training_mode": ["Dropout"],
            "replica_groups": {name: {"size": x.size, "stride": x.stride} for name, x in self._grouped.items()},
        }
        if options.autoRecomputation in (RecomputationType.NormOnly, RecomputationType.RecomputeAll):
            session_model.mark_for_recomputation(graph, options.autoRecomputation is RecomputationType.NormOnly)
            keywords["recompute"] = False

        tensors = session_model.tensor_names(graph)
        gradients = training_anchors.with_gradients(graph, self._scope, self._loss) & tensors
        sources = training_anchors.anchorable_tensors(tensors, keywords["variables"], gradients)
        wanted = [name for name in self.dataFlow.anchors() if name not in self._host_anchors()]
        if not sources.keys() >= set(wanted):
            # Only a compilation tells which state the optimiser keeps.
            variables = super()._compile(anchor_sources={}, **keywords).executable.variables
            sources |= training_anchors.anchorable_state(self._optimizer, self._trained, variables)
        session_model.check_anchors(wanted, sources, trains=True)
        return super()._compile(anchor_sources={name: sources[name] for name in wanted}, **keywords)

    def _check_loss(self) -> None:
        if self._loss not in session_model.tensor_names(self._model.graph):
            raise popart_exception(f"Could not find loss tensor '{self._loss}' in main graph tensors")
        if math.prod(self._scope.shape(self._loss) or ()) > 1:
            raise popart_exception(f"Loss tensor, '{self._loss}', must be a scalar tensor")

    def _state_by_weight(self) -> dict[str, dict[str, str]]:
        variables = self._executable.variables
        return {name: training_anchors.state_names(self._optimizer, name, variables) for name in self._trained}

    def _saves(self, state: str) -> bool:
        if state.startswith(reservedAccumPrefix()):
            return not self._options.disableGradAccumulationTensorStreams
        return not self._options.disableOptimizerStateTensorStreams

    def _host_anchors(self) -> dict[str, np.ndarray]:
        return training_anchors.host_scalars(self._optimizer)

    def _run_program(self, program: str, stepio: IStepIO, debugName: str = "") -> None:
        if program != _FORWARD_ONLY or not self._options.createImplicitPipeliningFwdOnlyProgram:
            raise popart_runtime_error(
                f"There is no program {program!r}. createImplicitPipeliningFwdOnlyProgram makes {_FORWARD_ONLY!r}."
            )
        variables = self._executable.variables
        before = dict(variables.held)
        try:
            self._run(stepio, debugName)
        finally:
            variables.held = before

    def updateOptimizerFromHost(self, optimizer: Optimizer) -> None:
        optimizer = _own_copy(optimizer)
        self._optimizer.check_replacement(optimizer, self._trained)
        with errors_as():
            self._executable.training.set(**optimizer.native_settings(self._trained))
        self._optimizer = optimizer


def _own_copy(optimizer: Optimizer) -> Optimizer:
    """A script may go on to change its optimiser, and that counts only once it hands it over again."""
    if not isinstance(optimizer, Optimizer):
        raise popart_exception(f"optimizer must be a popart.Optimizer, not a {type(optimizer).__name__}.")
    return copy.deepcopy(optimizer)
