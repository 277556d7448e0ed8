"""All use of torch's exporters: `torch.export`, then the translation to ONNX.

`torch.onnx.export` would rebuild its tables for each model, drop in-place updates and lose the link from ONNX nodes
to annotations. So its steps are called one by one.
"""

import contextlib
import functools
import logging
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common as onnx_passes
from torch._subclasses.fake_tensor import DataDependentOutputException
from torch.distributions import Distribution
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
    PendingUnbackedSymbolNotFound,
    has_free_unbacked_symbols,
)
from torch.onnx._internal.exporter import _constants, _core, _decomp, _errors, _fx_passes, _registration

from poptorch import _decompositions
from poptorch._tracing import CONTEXT_KEY
from poptorch.errors import Error, ForwardError

OPSET = 21
"""Has Gelu and GroupNormalization. Of the exporter's older ops only GridSample differs in it, and that is replaced."""
_TALKATIVE_LOGGERS = ("torch.onnx", "onnx_ir", "torch._subclasses.fake_tensor", "torch.fx.experimental.symbolic_shapes")


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *tensors: torch.Tensor) -> Any:
        """Errors are translated in here, as `torch.export` prints its partial graph when it sees its own."""
        try:
            return self.function(*tensors)
        except (GuardOnDataDependentSymNode, PendingUnbackedSymbolNotFound, DataDependentOutputException) as error:
            raise Error(
                "The model's Python code depends on the value of a tensor, which is not known when it is compiled. "
                "Use torch.where, poptorch.cond or poptorch.dynamic_slice instead."
            ) from error
        except RuntimeError as error:
            if type(error) is not RuntimeError:
                raise
            raise ForwardError(str(error)) from error


@contextlib.contextmanager
def _exporting() -> Iterator[None]:
    """Keeps annotations, avoids fused kernels and checks of values, and hides the exporters' remarks on themselves."""
    with contextlib.ExitStack() as stack, warnings.catch_warnings(), torch.fx.traceback.preserve_node_meta():
        warnings.filterwarnings("ignore", category=FutureWarning)
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        stack.callback(Distribution.set_default_validate_args, Distribution._validate_args)
        Distribution.set_default_validate_args(False)
        for log in map(logging.getLogger, _TALKATIVE_LOGGERS):
            stack.callback(log.setLevel, log.level)
            log.setLevel(logging.CRITICAL)
        yield


def export(function: Callable[..., Any], examples: tuple[torch.Tensor, ...]) -> torch.export.ExportedProgram:
    with _exporting():
        program = torch.export.export(_Function(function), examples, strict=False)
    for node in program.graph.nodes:
        if isinstance(value := node.meta.get("val"), torch.Tensor) and has_free_unbacked_symbols(value.shape):
            raise Error(
                f"The shape of the result of {node.target} depends on the values of its input, and the device needs "
                "static shapes. Use a mask with torch.where instead."
            )
    return program


@functools.cache
def _tables() -> tuple[_registration.ONNXRegistry, dict[Any, Callable[..., Any]]]:
    """The ops that are translated to ONNX, and the decompositions of all others."""
    registry = _registration.ONNXRegistry.from_torchlib(OPSET)
    for name in list(registry.functions):
        if str(name).removeprefix("aten::").partition(".")[0] in _decompositions.LEFT_TO_TORCH:
            del registry.functions[name]
    translated = set(_decomp.get_onnx_implemented_overloads(registry))
    return registry, _decomp.create_onnx_friendly_decomposition_table(translated) | _decompositions.TABLE


def to_onnx(program: torch.export.ExportedProgram) -> tuple[ir.Model, list[int]]:
    """The model, and the indices of the inputs that change in place. Their new values are its first outputs."""
    with _exporting():
        registry, decompositions = _tables()
        try:
            program = program.run_decompositions(decompositions)
            _fx_passes.insert_type_promotion_nodes(program.graph_module)
            _fx_passes.remove_assertion_nodes(program.graph_module)
            changed = _expose_outputs(program)
            model = _core._exported_program_to_onnx_program(program, registry=registry).model
        except (_errors.ConversionError, RuntimeError) as error:
            raise Error(f"Unsupported ops found in compiled model: {_root_cause(error)}") from error
    model.opset_imports[""] = _constants.TORCHLIB_OPSET  # The inliner wants that of the exporter's functions.
    _copy_contexts(model.graph)
    onnx_passes.InlinePass()(model)
    onnx_passes.RemoveUnusedOpsetsPass()(model)
    model.opset_imports[""] = OPSET
    onnx_passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    return model, changed


def _expose_outputs(program: torch.export.ExportedProgram) -> list[int]:
    signature = program.graph_signature
    inputs = [spec.arg.name for spec in signature.input_specs if spec.kind == InputKind.USER_INPUT]
    results: Any = program.graph.output_node().args[0]
    changed = []
    for spec, result in zip(signature.output_specs, results, strict=True):
        spec.arg.name = result.name  # Type promotion may have put a cast after the node that the signature names.
        if spec.kind == OutputKind.USER_INPUT_MUTATION:
            changed.append(inputs.index(str(spec.target)))
            spec.kind = OutputKind.USER_OUTPUT
    return changed


def context_index(node: torch.fx.Node) -> int | None:
    return node.meta.get("custom", {}).get(CONTEXT_KEY)


def _copy_contexts(graph: ir.Graph) -> None:
    """A node that the exporter added, such as a cast, belongs with the next one: it was added for its sake."""
    index = 0
    for node in reversed(graph):
        if (own := context_index(node.meta["node"])) is not None:
            index = own
        node.metadata_props[CONTEXT_KEY] = str(index)


def _root_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    if missing := re.search(r"No ONNX function found for <OpOverload\(op='([\w.]+)'", str(error)):
        return f"{missing[1]} has no form on the device. Compute it outside the model, or from other ops."
    return str(error).partition("\n")[0]
