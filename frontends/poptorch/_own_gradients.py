"""Gradients that a model states itself, as a `torch.autograd.Function` does. Its backward is captured like a body."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeGuard
from unittest import mock

import torch
from torch.autograd.function import FunctionCtx, _SingleLevelFunction

from poptorch._tracing import MARKER_DOMAIN, Trace, current_trace, emit
from poptorch.errors import Error, not_supported

Tensors = Sequence[torch.Tensor]


def with_gradient(trace: Trace, results: Tensors, sources: Tensors, backward: Callable[[Tensors], Tensors]) -> Tensors:
    """Copies of the results. `backward` takes their gradients, and gives those of the sources."""
    with trace.changed(region=(region := trace.new_id())):
        gradients = backward(emit(MARKER_DOMAIN, "BeginBody", results, results))
    with trace.changed(has_gradient=True):
        return emit(MARKER_DOMAIN, "EndGradient", [*results, *sources, *gradients], results, {"backward": region})


def refuse_backward_hooks(module: torch.nn.Module) -> None:
    hooked = [name for name, weight in module.named_parameters() if weight._backward_hooks]
    hooked += [name for name, part in module.named_modules() if part._backward_hooks or part._backward_pre_hooks]
    if hooked:
        error = not_supported(f"The backward hook on '{hooked[0] or 'the model'}'", "the host in the backward pass")
        raise Error(f"{error} Read gradients with anchorTensor, and change them with a torch.autograd.Function.")


@contextlib.contextmanager
def capturing_functions() -> Iterator[None]:
    """`Function.apply` ends in this class's, even where a script has bound it beforehand."""
    with mock.patch.object(_SingleLevelFunction, "apply", classmethod(_apply), create=True):
        yield


class _Context(FunctionCtx):
    to_save = ()
    dirty_tensors = ()
    non_differentiable = ()
    needs_input_grad: tuple[bool, ...]

    @property
    def saved_tensors(self) -> Tensors:
        return self.to_save


def _is_float(value: Any) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _several(returned: Any) -> list[Any]:
    return list(returned) if isinstance(returned, tuple) else [returned]


def _apply(function: Any, *args: Any, **kwargs: Any) -> Any:
    trace = current_trace()
    # The backward of torch's own functions, such as a checkpoint's, is that of their forward.
    if trace is None or function.__module__.startswith("torch."):
        return super(_SingleLevelFunction, function).apply(*args, **kwargs)
    context = _Context()
    context.needs_input_grad = tuple(map(_is_float, args))
    sources = [arg.clone() for arg in args if _is_float(arg)]  # As they were, should forward change them.
    with torch.no_grad():
        if function.setup_context is _SingleLevelFunction.setup_context:
            returned = function.forward(context, *args, **kwargs)
        else:
            function.setup_context(context, args, returned := function.forward(*args, **kwargs))
    results = _several(returned)
    fixed = set(map(id, context.non_differentiable))
    chosen = [at for at, result in enumerate(results) if _is_float(result) and id(result) not in fixed]
    if not (chosen and sources and torch.is_grad_enabled()):
        return returned

    @torch.no_grad()
    def backward(gradients: Tensors) -> Tensors:
        given = [torch.zeros_like(result) if isinstance(result, torch.Tensor) else None for result in results]
        for at, gradient in zip(chosen, gradients, strict=True):
            given[at] = gradient
        found = _several(function.backward(context, *given))
        if len(found) < len(args):
            raise Error(f"{function.__name__}.backward gives {len(found)} gradient(s) for {len(args)} arguments.")
        return [
            torch.zeros_like(arg) if gradient is None else gradient.sum_to_size(arg.shape).to(arg.dtype)
            for arg, gradient in zip(args, found, strict=False)
            if _is_float(arg)
        ]

    for at, copy in zip(chosen, with_gradient(trace, [results[at] for at in chosen], sources, backward), strict=True):
        is_dirty = id(results[at]) in map(id, context.dirty_tensors)
        results[at] = results[at].copy_(copy) if is_dirty else copy
    return tuple(results) if isinstance(returned, tuple) else results[0]
