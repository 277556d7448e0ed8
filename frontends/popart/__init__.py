"""PopART's Python API on a simulated IPU. This is an independent model, not Graphcore's software."""

# ruff: noqa: F401, F403  (this file is the public surface)

from popart.builder import Builder
from popart.dataflow import AnchorReturnType, DataFlow
from popart.debug_context import DebugContext, DebugInfo, closePoplarDebugInfo, initializePoplarDebugInfo
from popart.devices import DeviceInfo, DeviceManager
from popart.enums import *
from popart.exceptions import (
    OutOfMemoryException,
    popart_exception,
    popart_internal_exception,
    popart_runtime_error,
    poplar_application_runtime_error,
    poplar_exception,
    poplar_recoverable_runtime_error,
    poplar_runtime_error,
    poplar_system_runtime_error,
    poplar_unknown_runtime_error,
    poplar_unrecoverable_runtime_error,
    poplibs_exception,
)
from popart.graph_transformer import GraphTransformer
from popart.hyperparameters import ClipNormSettings, OptimizerValue, OptimizerValueMap
from popart.log import Logger, getLogger
from popart.numerics import NumericsReport
from popart.optimizers import SGD, Adam, Adaptive, ConstSGD, Optimizer
from popart.options import SessionOptions
from popart.patterns import Patterns
from popart.prefixes import *
from popart.session import InferenceSession, Session
from popart.settings import (
    AccumulateOuterFragmentSettings,
    AutodiffSettings,
    AutomaticLossScalingSettings,
    BatchSerializationSettings,
    CommGroup,
    ExecutionPhaseSettings,
    ExperimentalSettings,
    InputSettings,
    ReplicatedCollectivesSettings,
    TensorLocation,
    TensorLocationSettings,
    VariableSettings,
)
from popart.step_io import IStepIO, PyStepIO, PyStepIOCallback, PyWeightsIO
from popart.supported import (
    OpDefinition,
    OperatorIdentifier,
    defaultAiGraphcoreOpset,
    defaultAiOnnxMlOpset,
    defaultAiOnnxOpset,
    getSupportedOperations,
    getSupportedOperationsDefinition,
    getUnsupportedOperations,
    packageHash,
    versionNumber,
    versionString,
)
from popart.tensor_info import InputShapeInfo, TensorInfo
from popart.training_session import TrainingSession

__version__ = versionString()
