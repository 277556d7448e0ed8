"""What the backward pass must know of the captured graph: its loss, where gradients stop, and what to keep."""

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from poptorch._logging import logger
from poptorch._tracing import MARKER_DOMAIN, Context, context_of
from poptorch.errors import Error

_RECOMPUTE_ANNOTATION, _KEEP = "__recompute_output_in_backward_pass", 1


def _markers(graph: ir.Graph, op_type: str) -> list[ir.Node]:
    return [node for node in graph if (node.domain, node.op_type) == (MARKER_DOMAIN, op_type)]


def _make_identity(marker: ir.Node) -> None:
    marker.domain, marker.op_type = "", "Identity"


def _upstream(values: Iterable[ir.Value | None]) -> set[ir.Node]:
    """The nodes that these values are computed by."""
    found: set[ir.Node] = set()
    waiting = list(values)
    while waiting:
        if (value := waiting.pop()) is not None and (node := value.producer()) is not None and node not in found:
            found.add(node)
            waiting += node.inputs
    return found


def expose_loss(graph: ir.Graph) -> None:
    """The loss that no other is computed from becomes the graph's last output."""
    losses = _markers(graph, "Loss")
    inner = _upstream(loss.inputs[0] for loss in losses)
    final, returned = [loss for loss in losses if loss not in inner], _upstream(graph.outputs)
    final = [loss for loss in final if loss in returned] or final
    if not final:
        raise Error(
            "Couldn't find a loss in graph! A training model must compute its loss in forward, with one of torch's "
            "losses or with poptorch.identity_loss."
        )
    if len(final) > 1:
        raise Error(
            "Multiple independent losses found in graph. Graph must have one final loss. "
            "Wrap final graph loss in poptorch.identity_loss."
        )
    loss = final[0].outputs[0]
    if any(user.op_type in ("Add", "Sub", "Mul", "Div", "Neg", "Pow") for user in loss.consumers()):
        logger.warning(
            "The model computes further with its loss. As on hardware, only the loss itself is minimised: to train on "
            "the result, wrap it in poptorch.identity_loss."
        )
    graph.outputs.append(loss)
    for marker in losses:
        _make_identity(marker)


def stop_gradients(graph: ir.Graph, contexts: Sequence[Context]) -> None:
    """What `detach` or `no_grad` has made is detached where it meets an op that has a gradient."""
    for node in [node for node in graph if not context_of(node, contexts).has_gradient]:
        for value in node.outputs:
            is_float = value.dtype is None or value.dtype.is_floating_point()
            uses = [use for use in value.uses() if context_of(use.node, contexts).has_gradient]
            if is_float and uses:
                detached = ir.Value(type=value.type, shape=value.shape)
                marks = dict(node.metadata_props)
                stop = ir.node("Detach", [value], domain="ai.graphcore", outputs=[detached], metadata_props=marks)
                graph.insert_after(node, stop)
                graph.opset_imports.setdefault(stop.domain, 1)
                for user, index in uses:
                    user.replace_input_with(index, detached)


def mark_checkpoints(graph: ir.Graph) -> None:
    for marker in _markers(graph, "Checkpoint"):
        _make_identity(marker)
        marker.attributes.add(ir.AttrInt64(_RECOMPUTE_ANNOTATION, _KEEP))


def has_checkpoints(graph: ir.Graph) -> bool:
    return any(_RECOMPUTE_ANNOTATION in node.attributes for node in graph)
