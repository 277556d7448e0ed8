"""Values whose gradient the model states itself.

CustomGradient(results..., sources..., captured...) passes its results on. Its body takes their gradients and what it
captures, and gives the gradients of the sources. Differentiation splices the body in, and nothing else runs it.
"""

from collections.abc import Callable, Sequence

from ipucompiler import bodies
from ipucompiler.builder import Builder
from ipucompiler.graph import Op, Phase, Tensor
from ipucompiler.ops.control_flow_gradients import Gradients, splice
from ipucompiler.ops.registry import OpDefinition, Results, register


def with_gradient(
    b: Builder, results: Sequence[Tensor], sources: Sequence[Tensor], backward: Callable[[list[Tensor]], list[Tensor]]
) -> list[Tensor]:
    with bodies.Draft(b, bodies.parameters(results)) as draft:
        draft.results = backward(draft.parameters)
    if [x.shape for x in draft.results] != [x.shape for x in sources]:
        raise ValueError("its backward graph must give a gradient in the shape of each source")
    operands = [*results, *sources, *bodies.close([draft])]
    return b.append("CustomGradient", operands, [draft.graph], results=len(results)).outputs


def _results(op: Op) -> list[Tensor]:
    return op.inputs[: op.attrs["results"]]


def _infer(op: Op) -> Results:
    return [(x.shape, x.dtype) for x in _results(op)]


def _gradients(b: Builder, op: Op, incoming: Gradients, wanted: list[bool]) -> Gradients:
    # Autodiff imports the passes, and they the ops.
    from ipucompiler.training.autodiff import copy_graph, zeros_like

    body = copy_graph(op.bodies[0])
    for inner in body.all_ops():
        inner.phase = Phase.BACKWARD
    given = [gradient or zeros_like(b, x) for gradient, x in zip(incoming, op.outputs, strict=True)]
    captured = op.inputs[len(given) + len(body.outputs) :]
    return [*[None] * len(given), *splice(b, body, [*given, *captured]), *[None] * len(captured)]


register("CustomGradient", OpDefinition(_infer, expand=lambda b, op: _results(op), gradients=_gradients))
