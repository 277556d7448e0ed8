"""What the backward pass must know of the captured graph: its loss, where gradients stop, and what to keep."""

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from poptorch._annotations import VIEWS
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


def expose_loss(graph: ir.Graph, contexts: Sequence[Context], first_result: int) -> None:
    """The loss that no other is computed from, or what the model makes of it, becomes the graph's last output."""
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
    results = [x for x in graph.outputs[first_result:] if (y := x.producer()) and context_of(y, contexts).has_gradient]
    graph.outputs.append(_objective(graph, final[0], results))
    for marker in losses:
        _make_identity(marker)


def _objective(graph: ir.Graph, marker: ir.Node, results: Sequence[ir.Value]) -> ir.Value:
    """The result on which a torch script would call `backward`. An `identity_loss` says which it is."""
    loss = marker.outputs[0]
    if any(node.op_type == "IdentityLoss" for node in marker.predecessors()):
        return loss
    derived = _downstream(graph, {loss})
    candidates = {_original(result) for result in results if result in derived} or {loss}
    if len(candidates) == 1:
        return candidates.pop()
    # Beside the loss, a result that is made from it alone, such as a perplexity, is a metric.
    if loss in candidates and candidates.isdisjoint(_downstream(graph, set(graph.inputs), without=loss)):
        return loss
    raise Error(
        "The model returns several results that are computed from its loss. "
        "Wrap the one to minimise in poptorch.identity_loss, or detach the others."
    )


def _downstream(graph: ir.Graph, values: set[ir.Value], without: ir.Value | None = None) -> set[ir.Value]:
    """These values, and the floats whose gradients reach them other than through `without`."""
    for node in graph:
        if node.op_type != "Detach" and not values.isdisjoint(node.inputs):
            values |= {value for value in node.outputs if _is_float(value) and value is not without}
    return values


def _original(value: ir.Value) -> ir.Value:
    while (node := value.producer()) and node.op_type in ("Identity", *VIEWS) and node.inputs[0] is not None:
        value = node.inputs[0]
    return value


def _is_float(value: ir.Value) -> bool:
    return value.dtype is None or value.dtype.is_floating_point()


def stop_gradients(graph: ir.Graph, contexts: Sequence[Context]) -> None:
    """What `detach` or `no_grad` has made is detached where it meets an op that has a gradient."""
    for node in [node for node in graph if not context_of(node, contexts).has_gradient]:
        for value in node.outputs:
            uses = [use for use in value.uses() if context_of(use.node, contexts).has_gradient]
            if _is_float(value) and uses:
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
