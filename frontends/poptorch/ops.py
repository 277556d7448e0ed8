"""PopTorch's own operations. Outside a compilation each computes the same values in plain torch."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from poptorch._tracing import GRAPHCORE_DOMAIN, MARKER_DOMAIN, current_trace, emit, isRunningOnIpu, marked_as_loss
from poptorch.enums import ExecutionMode, MatMulSerializationMode, OverlapMode
from poptorch.errors import ArgumentTypeError, Error, require

_FLOAT_FORMATS = {"auto": 0, "fixed": 1, "scientific": 2, "none": 3}


def _require_tensor(function: str, value: Any) -> None:
    if not isinstance(value, torch.Tensor):
        raise ArgumentTypeError(f"poptorch.{function} must take a torch.tensor input. {type(value)} is not supported.")


def checked_proportion(value: Any) -> float:
    require(
        isinstance(value, Real) and 0 < float(value) <= 1,
        f"Invalid available memory proportion {value!r}: it must be in (0,1].",
    )
    return float(value)


def ipu_print_tensor(
    tensor: torch.Tensor,
    title: str = "",
    print_gradient: bool = True,
    summarise_threshold: int = 1000,
    edge_items: int = 3,
    max_line_width: int = 80,
    digits: int = 4,
    float_format: str = "auto",
    separator: str = ", ",
    open_bracket: str = "(",
    close_bracket: str = ")",
) -> torch.Tensor:
    """Prints the tensor to standard error each time that the device computes it, and returns it."""
    _require_tensor("ipu_print_tensor", tensor)
    require(float_format.lower() in _FLOAT_FORMATS, f"float_format must be one of {', '.join(_FLOAT_FORMATS)}.")
    if not (trace := current_trace()):
        return tensor
    attributes = {
        "title": title,
        "print_gradient": int(print_gradient),
        "summariseThreshold": summarise_threshold,
        "edgeItems": edge_items,
        "maxLineWidth": max_line_width,
        "digits": digits,
        "floatFormat": _FLOAT_FORMATS[float_format.lower()],
        "separator": separator,
        "openBracket": open_bracket,
        "closeBracket": close_bracket,
    }
    trace.kept += emit(GRAPHCORE_DOMAIN, "PrintTensor", [tensor], [tensor], attributes)
    return trace.kept[-1]


def nop(tensor: torch.Tensor) -> torch.Tensor:
    """An identity that no pass removes."""
    _require_tensor("nop", tensor)
    return emit(GRAPHCORE_DOMAIN, "Nop", [tensor], [tensor])[0] if isRunningOnIpu() else tensor


def set_available_memory(tensor: torch.Tensor, available_memory_proportion: float) -> torch.Tensor:
    """Sets the planner's memory budget for the op that made `tensor`. Use the result in its place."""
    _require_tensor("set_available_memory", tensor)
    if not isRunningOnIpu():
        return tensor
    attributes = {"proportion": checked_proportion(available_memory_proportion)}
    return emit(MARKER_DOMAIN, "AvailableMemory", [tensor], [tensor], attributes)[0]


def serializedMatMul(
    lhs: torch.Tensor, rhs: torch.Tensor, mode: MatMulSerializationMode, factor: int = 0, keep_precision: bool = False
) -> torch.Tensor:
    """A matmul as `factor` smaller ones, which run in turn and so need less temporary memory."""
    require(
        isinstance(mode, MatMulSerializationMode), f"mode must be a poptorch.MatMulSerializationMode, not {mode!r}."
    )
    trace = current_trace()
    if trace is None or mode is MatMulSerializationMode.Disabled:
        return torch.matmul(lhs, rhs)
    require(isinstance(factor, int) and factor > 0, f"serializedMatMul needs a positive factor, not {factor!r}.")

    left, right = lhs.unsqueeze(0) if lhs.dim() == 1 else lhs, rhs.unsqueeze(1) if rhs.dim() == 1 else rhs
    serialisation = {"mode": mode.value, "factor": factor, "precision": int(keep_precision)}
    with trace.changed(matmul_attributes={f"__serialize_matmul_{key}": value for key, value in serialisation.items()}):
        product = left @ right
    added_dims = [dim for dim, operand in ((-2, lhs), (-1, rhs)) if operand.dim() == 1]
    return product.squeeze(added_dims) if added_dims else product


def dynamic_slice(tensor: torch.Tensor, dim: int, start: torch.Tensor, size: int, step: int = 1) -> torch.Tensor:
    """`tensor[start:start + size:step]` along `dim`, where `start` is computed on the device."""
    _require_tensor("dynamic_slice", tensor)
    _check_window(tensor, dim, start, size)
    dim %= tensor.dim()
    if isRunningOnIpu():
        attributes = {"axes": [dim], "sizes": [size]}
        like = [tensor.narrow(dim, 0, size)]
        window = emit(GRAPHCORE_DOMAIN, "DynamicSlice", [tensor, start.reshape(1).long()], like, attributes)[0]
    else:
        window = tensor.narrow(dim, int(start), size)
    return window if step == 1 else torch.ops.aten.slice(window, dim, 0, size, step)


def dynamic_update(input: torch.Tensor, src: torch.Tensor, dim: int, start: torch.Tensor, size: int) -> torch.Tensor:
    """A copy of `input` with `src` at `start:start + size` along `dim`, where `start` is computed on the device."""
    _require_tensor("dynamic_update", input)
    _require_tensor("dynamic_update", src)
    _check_window(input, dim, start, size)
    dim %= input.dim()
    require(input.dtype == src.dtype, f"input and src must have same dtype, but got {input.dtype} and {src.dtype}.")
    require(input.dim() == src.dim(), "input and src tensors must have same dimensionality.")
    window = input.narrow(dim, 0, size).shape
    require(src.shape == window, f"src must have the shape of the window, {list(window)}, not {list(src.shape)}.")
    if not isRunningOnIpu():
        return input.slice_scatter(src, dim, int(start), int(start) + size)
    attributes = {"axes": [dim], "sizes": [size]}
    return emit(GRAPHCORE_DOMAIN, "DynamicUpdate", [input, start.reshape(1).long(), src], [input], attributes)[0]


def _check_window(tensor: torch.Tensor, dim: int, start: torch.Tensor, size: int) -> None:
    require(isinstance(dim, int), "Dimension must be an integer.")
    require(isinstance(start, torch.Tensor) and start.numel() == 1, "Slice start must be a tensor of one element.")
    require(isinstance(size, int), "Size must be an integer.")
    require(-tensor.dim() <= dim < tensor.dim(), f"Dimension {dim} is out of range for {tensor.dim()} dimensions.")
    require(0 < size <= tensor.shape[dim], f"Size {size} does not fit in a dimension of {tensor.shape[dim]}.")


def identity_loss(x: torch.Tensor, reduction: str) -> torch.Tensor:
    """Marks a tensor as a loss, after reducing it by "sum", "mean" or "none"."""
    require(reduction in ("sum", "mean", "none"), f"Unsupported reduction type {reduction!r}: use sum, mean or none.")
    reduced = x.sum() if reduction == "sum" else x.mean() if reduction == "mean" else x
    if not isRunningOnIpu():
        return reduced
    loss = emit(GRAPHCORE_DOMAIN, "IdentityLoss", [x], [reduced], {"reduction": reduction.capitalize()})[0]
    return marked_as_loss(loss)


def recomputationCheckpoint(*tensors: Any) -> Any:
    """Marks tensors that recomputation keeps for the backward pass. Use the results in their place."""

    def marked(tensor: torch.Tensor) -> torch.Tensor:
        return emit(MARKER_DOMAIN, "Checkpoint", [tensor], [tensor])[0] if tensor.is_floating_point() else tensor

    if (trace := current_trace()) and trace.trains and not trace.context.region:
        tensors = tree_map_only(torch.Tensor, marked, tensors)
    return tensors[0] if len(tensors) == 1 else tensors


def set_overlap_for_input(input_tensors: Any, mode: OverlapMode) -> Any:
    return _overlapped("set_overlap_for_input", input_tensors, mode)


def set_overlap_for_output(output_tensors: Any, mode: OverlapMode) -> Any:
    return _overlapped("set_overlap_for_output", output_tensors, mode)


def _overlapped(function: str, tensors: Any, mode: OverlapMode) -> Any:
    """The simulator's I/O tiles overlap every transfer, so the mode is only checked."""
    require(isinstance(mode, OverlapMode), f"{function} takes a poptorch.OverlapMode, not {mode!r}.")
    if (trace := current_trace()) and mode is not OverlapMode.NoOverlap:
        require(
            trace.strategy.mode != ExecutionMode.Pipelined,
            "Overlapped IO is not supported with poptorch.PipelinedExecution. If you are using only one IPU, please "
            "switch to using poptorch.ShardedExecution.",
        )
        require(
            trace.options.TensorLocations.num_io_tiles,
            "No IO tiles allocated. You must allocate at least 32 IO tiles using "
            "poptorch.Options().TensorLocations.numIOTiles.",
        )
    return tensors


def custom_op(
    inputs: Sequence[torch.Tensor],
    name: str,
    domain: str,
    domain_version: int,
    example_outputs: Sequence[torch.Tensor],
    attributes: Mapping[str, Any] | None = None,
) -> list[torch.Tensor]:
    """Adds an ONNX node by name. The simulator must know the op: it cannot load compiled code."""
    if not isRunningOnIpu():
        return [torch.zeros_like(example) for example in example_outputs]
    return emit("" if domain == "ai.onnx" else domain, name, inputs, example_outputs, attributes, domain_version)


def ctc_beam_search_decoder(
    probs: torch.Tensor, lengths: torch.Tensor, blank: int = 0, beam_width: int = 100, top_paths: int = 1
) -> list[torch.Tensor]:
    """The likeliest label sequences for log probabilities of shape (time, batch, classes).

    Returns their log probabilities, their lengths and their labels.
    """
    _require_tensor("ctc_beam_search_decoder", probs)
    _require_tensor("ctc_beam_search_decoder", lengths)
    if not isRunningOnIpu():
        raise Error("poptorch.ctc_beam_search_decoder runs only on the device: call it in a poptorch.inferenceModel.")
    time, batch, _ = probs.shape
    like = [
        probs.new_empty(batch, top_paths),
        probs.new_empty(batch, top_paths, dtype=torch.int32),
        probs.new_empty(batch, top_paths, time, dtype=torch.int32),
    ]
    attributes = {"blank": blank, "beam_width": beam_width, "top_paths": top_paths}
    return emit(GRAPHCORE_DOMAIN, "CtcBeamSearchDecoder", [probs, lengths], like, attributes)
