"""Loops and branches on the device. Each body is captured once, in line, and `_regions` then cuts it out."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from poptorch._tracing import MARKER_DOMAIN, Trace, current_trace, emit
from poptorch.errors import require

UNROLL_LIMIT = 4096


def for_loop(count: int, body: Callable[..., Any], inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    """Applies `body` to its own results `count` times. It must return tensors like those that it takes."""
    _check_inputs("for_loop", "inputs", inputs)
    require(inputs, "poptorch.for_loop needs at least one input tensor.")
    require(isinstance(count, int) and count >= 0, f"poptorch.for_loop needs a whole number as count, not {count!r}.")
    trace = current_trace()
    if trace is None or trace.unroll_loops:
        require(
            trace is None or count <= UNROLL_LIMIT,
            f"A for_loop that changes tensors other than its inputs is unrolled, which is limited to {UNROLL_LIMIT} "
            f"trips, not {count}. Pass those tensors in as inputs, and return their new values.",
        )
        results = [tensor.clone() for tensor in inputs] if trace else inputs
        for _ in range(count):
            results = _as_list(body(*results))
        return results
    with trace.changed(region=(region := trace.new_id())):
        carried = emit(MARKER_DOMAIN, "BeginBody", inputs, inputs)
        results = _as_list(body(*carried))
        _check_alike("The body of poptorch.for_loop must return tensors like its inputs", inputs, results)
        results = [result.to(tensor.dtype) for result, tensor in zip(results, inputs, strict=True)]
    return _end(trace, "EndLoop", [*inputs, *results], inputs, {"body": region, "count": count})


def cond(
    condition: torch.Tensor,
    then_body: Callable[..., Any],
    then_inps: list[torch.Tensor],
    else_body: Callable[..., Any],
    else_inps: list[torch.Tensor],
) -> list[torch.Tensor]:
    """Runs one of two bodies, by a condition that is computed on the device. Their results must be alike."""
    _check_inputs("cond", "then_inps", then_inps)
    _check_inputs("cond", "else_inps", else_inps)
    trace = current_trace()
    if trace is None or not isinstance(condition, torch.Tensor):
        return _as_list(then_body(*then_inps) if condition else else_body(*else_inps))
    require(condition.numel() == 1, f"poptorch.cond needs a condition of one element, not {list(condition.shape)}.")
    with trace.changed(region=(then_region := trace.new_id())):
        then_results = _as_list(then_body(*(tensor.clone() for tensor in then_inps)))
    with trace.changed(region=(else_region := trace.new_id())):
        else_results = _as_list(else_body(*(tensor.clone() for tensor in else_inps)))
        _check_alike("The branches of poptorch.cond must return tensors that are alike", then_results, else_results)
    types = [[result.dtype for result in results] for results in (then_results, else_results)]
    require(types[0] == types[1], f"The branches of poptorch.cond return different types: {types[0]} and {types[1]}.")
    operands = [condition.reshape(()).bool(), *then_results, *else_results]
    return _end(trace, "EndIf", operands, then_results, {"then_branch": then_region, "else_branch": else_region})


def _end(
    trace: Trace, marker: str, operands: list[torch.Tensor], like: Sequence[torch.Tensor], attributes: dict[str, int]
) -> list[torch.Tensor]:
    results = emit(MARKER_DOMAIN, marker, operands, like, attributes)
    trace.kept += results  # The body may print.
    return results


def _as_list(results: Any) -> list[torch.Tensor]:
    return list(results) if isinstance(results, list | tuple) else [results]


def _check_inputs(function: str, name: str, inputs: Any) -> None:
    expects = f"poptorch.{function} expects input tensors ({name}) to be a list of tensors."
    require(isinstance(inputs, list), f"{expects} (Object is not list)")
    for index, tensor in enumerate(inputs):
        is_tensor = isinstance(tensor, torch.Tensor)
        require(is_tensor, f"{expects} (Object contained in list at index {index} is not torch.tensor)")


def _check_alike(rule: str, *sides: Sequence[Any]) -> None:
    first, second = ([list(t.shape) if isinstance(t, torch.Tensor) else type(t) for t in side] for side in sides)
    are_tensors = all(isinstance(shape, list) for shape in first)
    require(first == second and are_tensors, f"{rule}, but the shapes are {first} and {second}.")
