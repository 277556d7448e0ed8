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
_SMALLEST_VARIANCE = 1e-12
"""Where torch cuts off the gradient of a binary cross entropy."""


class GradientSemantics(TorchFunctionMode):
    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self._trace = trace
        self._has_warned = False
        self._replacements: dict[Any, Callable[..., Any]] = {
            torch.Tensor.data.__get__: self._detached,  # type: ignore[attr-defined]
            **dict.fromkeys(functions_named("detach"), self._detached),
            **dict.fromkeys(functions_named("detach_"), self._detach_in_place),
            F.embedding: self._embedding,
            F.binary_cross_entropy: self._binary_cross_entropy,
        }

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        self._follow_grad_mode()
        result = self._replacements.get(func, func)(*args, **(kwargs or {}))
        return marked_as_loss(result) if func in _LOSSES else result

    def _follow_grad_mode(self) -> None:
        # Only the forward of an autograd.Function, and inference mode, switch forward gradients off too.
        is_in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
        if is_in_function and not self._has_warned:
            self._has_warned = True
            logger.warning("As on hardware, an autograd.Function's forward is differentiated: its backward is unused.")
        if (has_gradient := torch.is_grad_enabled() or is_in_function) != self._trace.context.has_gradient:
            self._trace.change(has_gradient=has_gradient)

    def _detached(self, tensor: torch.Tensor) -> torch.Tensor:
        with self._trace.changed(has_gradient=False):
            return torch.ops.aten.alias(tensor)

    def _detach_in_place(self, tensor: torch.Tensor) -> torch.Tensor:
        with self._trace.changed(has_gradient=False):
            return tensor.copy_(tensor.clone())

    def _binary_cross_entropy(
        self,
        chances: torch.Tensor,
        target: torch.Tensor,
        weight: torch.Tensor | None = None,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
    ) -> torch.Tensor:
        """The logarithms' gradients are not finite at 0 and 1, so torch's own formula enters as the slope of a zero."""
        if (size_average, reduce) != (None, None):
            reduction = torch.nn._reduction.legacy_get_string(size_average, reduce)
        wide = chances.float()
        fixed = self._detached(wide)
        slope = (fixed - target) / (fixed * (1 - fixed)).clamp_min(_SMALLEST_VARIANCE)
        losses = F.binary_cross_entropy(fixed, target.float(), reduction="none") + (wide - fixed) * slope
        losses = losses if weight is None else losses * weight
        reduced = (losses, losses.mean(), losses.sum())[torch.nn._reduction.get_enum(reduction)]
        return reduced.to(torch.promote_types(chances.dtype, target.dtype))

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
