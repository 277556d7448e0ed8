"""What torch's autograd would know and the exporter forgets: which results are losses, and where gradients stop."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from poptorch._device_semantics import functions_named
from poptorch._logging import logger
from poptorch._tracing import Trace, marked_as_loss
from poptorch.errors import not_supported

_LOSSES = {getattr(F, name) for name in dir(F) if name.endswith("_loss")} | functions_named(
    "cross_entropy binary_cross_entropy binary_cross_entropy_with_logits kl_div"
)
_DETACHING = {torch.Tensor.data.__get__, *functions_named("detach")}  # type: ignore[attr-defined]


class GradientSemantics(TorchFunctionMode):
    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self._trace = trace
        self._has_warned = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        self._follow_grad_mode()
        if func in _DETACHING:
            return self._detached(args[0])
        if func in (torch.detach_, torch.Tensor.detach_):
            with self._trace.changed(has_gradient=False):
                return args[0].copy_(args[0].clone())
        if func is F.embedding:
            return self._embedding(*args, **kwargs)
        result = func(*args, **kwargs)
        return marked_as_loss(result) if func in _LOSSES else result

    def _follow_grad_mode(self) -> None:
        # Only the forward of an autograd.Function, and inference mode, switch forward gradients off too.
        is_in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
        if is_in_function and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "As on hardware, an autograd.Function's own backward is unused: its forward is differentiated."
            )
        if (has_gradient := torch.is_grad_enabled() or is_in_function) != self._trace.context.has_gradient:
            self._trace.change(has_gradient=has_gradient)

    def _detached(self, tensor: torch.Tensor) -> torch.Tensor:
        with self._trace.changed(has_gradient=False):
            return torch.ops.aten.alias(tensor)

    def _embedding(
        self, indices: torch.Tensor, weight: torch.Tensor, padding_idx: int | None = None, **settings: Any
    ) -> torch.Tensor:
        """The padding's row is not trained."""
        if settings.get("scale_grad_by_freq"):
            raise not_supported("An embedding's scale_grad_by_freq", "a gradient of its own")
        rows = F.embedding(indices, weight, padding_idx, **settings)
        if padding_idx is None:
            return rows
        return torch.where((indices == padding_idx % len(weight)).unsqueeze(-1), self._detached(rows), rows)
