"""PopTorch's API on a simulated device. This is an independent model, not Graphcore's software."""

import importlib.util

if not all(importlib.util.find_spec(name) for name in ("torch", "onnxscript")):
    raise ModuleNotFoundError("poptorch needs torch and onnxscript. Install them with: pip install 'ipusim[torch]'")

from poptorch import _impl, enums, optim, options, poptorch_core
from poptorch._hardware import ipuHardwareIsAvailable, ipuHardwareVersion
from poptorch._hooks import registerPostCompileHook, registerPreCompileHook
from poptorch._logging import logger, setLogLevel
from poptorch._tracing import isRunningOnIpu
from poptorch._trees import ICustomArgParser, registerCustomArgParser
from poptorch.control_flow import cond, for_loop
from poptorch.data import AsynchronousDataAccessor, DataLoader
from poptorch.enums import (
    AutoStage,
    CommGroupType,
    ConnectionType,
    DataLoaderMode,
    Liveness,
    MatMulSerializationMode,
    MeanReductionStrategy,
    MultiConvPlanType,
    OutputMode,
    OverlapMode,
    ReductionType,
    SharingStrategy,
    SyncPattern,
    VariableRetrievalMode,
)
from poptorch.errors import Error, RecoverableError, UnrecoverableError
from poptorch.executor import PoplarExecutor
from poptorch.host_calls import CPU
from poptorch.ops import (
    ctc_beam_search_decoder,
    custom_op,
    dynamic_slice,
    dynamic_update,
    identity_loss,
    ipu_print_tensor,
    nop,
    recomputationCheckpoint,
    serializedMatMul,
    set_available_memory,
    set_overlap_for_input,
    set_overlap_for_output,
)
from poptorch.options import Options, TensorLocationSettings
from poptorch.scopes import Attribute, BeginBlock, Block, BlockFunction, MultiConv, NameScope, module_repr, removeBlocks
from poptorch.strategies import (
    ParallelPhasedExecution,
    Phase,
    PipelinedExecution,
    SerialPhasedExecution,
    ShardedExecution,
    Stage,
)
from poptorch.wrapping import inferenceModel, load, trainingModel

__version__ = "3.4.0+ipusim"

__all__ = [
    "CPU",
    "AsynchronousDataAccessor",
    "Attribute",
    "AutoStage",
    "BeginBlock",
    "Block",
    "BlockFunction",
    "CommGroupType",
    "ConnectionType",
    "DataLoader",
    "DataLoaderMode",
    "Error",
    "ICustomArgParser",
    "Liveness",
    "MatMulSerializationMode",
    "MeanReductionStrategy",
    "MultiConv",
    "MultiConvPlanType",
    "NameScope",
    "Options",
    "OutputMode",
    "OverlapMode",
    "ParallelPhasedExecution",
    "Phase",
    "PipelinedExecution",
    "PoplarExecutor",
    "RecoverableError",
    "ReductionType",
    "SerialPhasedExecution",
    "ShardedExecution",
    "SharingStrategy",
    "Stage",
    "SyncPattern",
    "TensorLocationSettings",
    "UnrecoverableError",
    "VariableRetrievalMode",
    "_impl",
    "cond",
    "ctc_beam_search_decoder",
    "custom_op",
    "dynamic_slice",
    "dynamic_update",
    "enums",
    "for_loop",
    "identity_loss",
    "inferenceModel",
    "ipuHardwareIsAvailable",
    "ipuHardwareVersion",
    "ipu_print_tensor",
    "isRunningOnIpu",
    "load",
    "logger",
    "module_repr",
    "nop",
    "optim",
    "options",
    "poptorch_core",
    "recomputationCheckpoint",
    "registerCustomArgParser",
    "registerPostCompileHook",
    "registerPreCompileHook",
    "removeBlocks",
    "serializedMatMul",
    "setLogLevel",
    "set_available_memory",
    "set_overlap_for_input",
    "set_overlap_for_output",
    "trainingModel",
]
