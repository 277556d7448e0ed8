"""What torch's autograd would know and the exporter forgets: which results are losses, and where gradients stop."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import is_fake
from torch.overrides import TorchFunctionMode, redispatch_function
from torch.utils.weak import WeakIdKeyDictionary

from poptorch._device_semantics import is_in_place
from poptorch._own_gradients import with_gradient
from poptorch._substitutes import functions_named, reduced
from poptorch._tracing import Trace, marked_as_loss
from poptorch.errors import not_supported

_LOSSES = {getattr(F, name) for name in dir(F) if name.endswith("_loss")} | functions_named(
    "cross_entropy binary_cross_entropy binary_cross_entropy_with_logits kl_div"
)
_READING_VALUES = functions_named("tensor new_tensor item tolist")
_SET_DATA = torch.Tensor.data.__set__  # type: ignore[attr-defined]
_SMALLEST_VARIANCE = 1e-12
"""Where torch cuts off the gradient of a binary cross entropy."""


class GradientSemantics(TorchFunctionMode):
    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self._trace = trace
        self._detached_views = WeakIdKeyDictionary()
        """Whether each comes from `.data`, rather than from `detach`."""
        self._replacements: dict[Any, Callable[..., Any]] = {
            torch.Tensor.data.__get__: functools.partial(self._detached, is_data=True),  # type: ignore[attr-defined]
            **dict.fromkeys(functions_named("detach"), self._detached),
            **dict.fromkeys(functions_named("detach_"), self._detach_in_place),
            F.embedding: self._embedding,
            F.embedding_bag: _embedding_bag,
            F.binary_cross_entropy: self._binary_cross_entropy,
        }

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        self._follow_grad_mode()
        kwargs = kwargs or {}
        if func is F.gumbel_softmax:
            with self:  # It detaches, which a mode sees only if it stays on.
                return redispatch_function(func, types, tuple(args), dict(kwargs))
        if func in _READING_VALUES:
            args = [self._detached(arg) if is_fake(arg) else arg for arg in args]
        is_data = self._detached_views.get(args[0]) if args and isinstance(args[0], torch.Tensor) else None
        if func in self._replacements:
            result = self._replacements[func](*args, **kwargs)
        elif func == _SET_DATA or (is_in_place(func) and self._is_unseen(args, is_data)):
            result = self._written_unseen(func, args, kwargs)
        else:
            result = func(*args, **kwargs)
        if is_data is not None and isinstance(result, torch.Tensor) and result._is_view():
            self._detached_views.setdefault(result, is_data)
        return marked_as_loss(result) if func in _LOSSES else result

    def _follow_grad_mode(self) -> None:
        # Only the forward of one of torch's autograd.Functions, and inference mode, switch forward gradients off too.
        is_in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
        if (has_gradient := torch.is_grad_enabled() or is_in_function) != self._trace.context.has_gradient:
            self._trace.change(has_gradient=has_gradient)

    def _is_unseen(self, args: Sequence[Any], is_data: bool | None) -> bool:
        """After `z = y.detach(); z += x` only one of y and z can keep its gradient. Unless y is a weight, z does."""
        if is_data is None or not self._trace.context.has_gradient:
            return not self._trace.context.has_gradient
        takes_floats = any(isinstance(arg, torch.Tensor) and arg.is_floating_point() for arg in args[1:])
        return is_data or isinstance(args[0]._base, torch.nn.Parameter) or not takes_floats

    def _written_unseen(self, write: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Autograd does not see a write to `.data` or under `no_grad`, so the tensor's gradient passes it unchanged."""
        whole = next(iter(args), None)
        if not (isinstance(whole, torch.Tensor) and whole.is_floating_point()):
            return write(*args, **kwargs)
        whole = whole if whole._base is None else whole._base
        with self._trace.changed(has_gradient=True):
            before = whole.clone()
        result = write(*args, **kwargs)
        with self._trace.changed(has_gradient=True):
            whole.copy_(with_gradient(self._trace, [whole], [before], lambda gradients: gradients)[0])
        return result

    def _detached(self, tensor: torch.Tensor, is_data: bool = False) -> torch.Tensor:
        with self._trace.changed(has_gradient=False):
            view = torch.ops.aten.alias(tensor)
        self._detached_views[view] = is_data
        return view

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
        return reduced(losses, reduction).to(torch.promote_types(chances.dtype, target.dtype))

    def _embedding(
        self, indices: torch.Tensor, weight: torch.Tensor, padding_idx: int | None = None, **settings: Any
    ) -> torch.Tensor:
        """The padding's row is not trained, and a row's gradient may be divided by the number of its uses."""
        if (limit := settings.pop("max_norm", None)) is not None:
            renorm = (weight, indices, limit, settings["norm_type"])
            with self._trace.changed(has_gradient=False):
                self._written_unseen(torch.embedding_renorm_, renorm, {})
        rows = F.embedding(indices, weight, padding_idx, **settings)
        if settings.get("scale_grad_by_freq"):
            flat, fixed = indices.flatten().long(), self._detached(rows)
            uses = flat.new_zeros(len(weight)).scatter_add(0, flat, torch.ones_like(flat))
            rows = fixed + (rows - fixed) / uses[indices].unsqueeze(-1)
        if padding_idx is None:
            return rows
        return torch.where((indices == padding_idx % len(weight)).unsqueeze(-1), self._detached(rows), rows)


def _embedding_bag(*args: Any, **settings: Any) -> torch.Tensor:
    if settings.get("scale_grad_by_freq"):
        raise not_supported("An EmbeddingBag's scale_grad_by_freq", "a gradient of its own")
    return F.embedding_bag(*args, **settings)
