"""Reverse-mode differentiation. The rules stand beside their ops; this file only chains them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from ipucompiler.builder import Builder
from ipucompiler.formats import is_float
from ipucompiler.graph import Graph, Kind, Op, Phase, Tensor
from ipucompiler.ops.registry import definition, no_gradient
from ipucompiler.passes.composites import expand_composites
from ipucompiler.passes.dead_code import remove_dead_code
from ipucompiler.training.marks import GRADIENT_PREFIX


def back_propagate(
    builder: Builder, ops: Sequence[Op], seeds: Mapping[Tensor, Tensor], sources: Iterable[Tensor]
) -> dict[Tensor, Tensor]:
    """Append the backward pass of `ops`. Gives the gradient of each source that the seeded tensors depend on."""
    sources = list(sources)
    active = {tensor for tensor in sources if is_float(tensor.dtype)}
    for op in ops:
        if not active.isdisjoint(op.inputs) and op.type != "Detach":
            active.update(tensor for tensor in op.outputs if is_float(tensor.dtype))

    gradients = dict(seeds)
    for op in reversed(ops):
        wanted = [tensor in active and tensor.size > 0 for tensor in op.inputs]
        incoming = [gradients.get(tensor) if tensor.size else None for tensor in op.outputs]
        if not (any(wanted) and any(incoming)):
            continue
        builder.follow(op).phase = Phase.BACKWARD
        for tensor, is_wanted, part in zip(op.inputs, wanted, _apply_rule(builder, op, incoming, wanted), strict=True):
            if is_wanted and part:
                assert part.shape == tensor.shape, f"the gradient of {op.type} has the wrong shape"
                part = builder.cast(part, tensor.dtype)
                gradients[tensor] = builder.add(gradients[tensor], part) if tensor in gradients else part
    for tensor, gradient in gradients.items():
        if gradient.producer and gradient.producer.phase is Phase.BACKWARD:
            gradient.name = GRADIENT_PREFIX + tensor.name
    return {tensor: gradients[tensor] for tensor in sources if tensor in gradients}


def _apply_rule(b: Builder, op: Op, incoming: list[Tensor | None], wanted: list[bool]) -> Sequence[Tensor | None]:
    rules, (first, *others) = definition(op), incoming
    if rules.gradients:
        return rules.gradients(b, op, incoming, wanted)
    if not (rules.gradient and first) or any(others):
        raise no_gradient(op)
    return [rules.gradient(b, op, first, index) if is_wanted else None for index, is_wanted in enumerate(wanted)]


def expand_ruleless(graph: Graph) -> None:
    """A composite that has no gradient of its own has that of its parts."""
    expand_composites(graph, lambda op: not (definition(op).gradient or definition(op).gradients))


def gradient_graph(body: Graph, outputs: Sequence[int], inputs: Sequence[int]) -> Graph:
    """From the body's inputs and the gradients of these outputs, computes the gradients of these inputs.

    It runs again whatever it needs of the body.
    """
    graph = copy_graph(body)
    expand_ruleless(graph)
    builder, sources, results = Builder(graph), list(graph.inputs.values()), list(graph.outputs.values())
    if graph.ops:
        builder.follow(graph.ops[-1])
    forward = list(graph.ops)
    seeds: dict[Tensor, Tensor] = {}
    for at in outputs:
        result, name = results[at], f"{body.name}/gradient{at}"
        seed = graph.inputs[name] = Tensor(name, result.shape, result.dtype, Kind.STREAM)
        seeds[result] = builder.add(seeds[result], seed) if result in seeds else seed
    gradients = back_propagate(builder, forward, seeds, (sources[at] for at in inputs))
    graph.outputs = {str(at): gradients.get(sources[at]) or zeros_like(builder, sources[at]) for at in inputs}
    remove_dead_code(graph)
    for op in graph.all_ops():
        op.phase = Phase.BACKWARD
    return graph


def zeros_like(builder: Builder, tensor: Tensor) -> Tensor:
    return builder.full(tensor.shape, 0, tensor.dtype)


def copy_graph(graph: Graph) -> Graph:
    copies = {tensor: replace(tensor) for tensor in graph.inputs.values()}
    inputs = {name: copies[tensor] for name, tensor in graph.inputs.items()}
    ops = [copy_op(op, copies) for op in graph.ops]
    outputs = {name: copies.get(tensor, tensor) for name, tensor in graph.outputs.items()}
    return replace(graph, inputs=inputs, ops=ops, outputs=outputs)


def copy_op(op: Op, copies: dict[Tensor, Tensor]) -> Op:
    """The copy reads the copies of the op's inputs, where there are any. Its results join them."""
    inputs, bodies = [copies.get(tensor, tensor) for tensor in op.inputs], [copy_graph(body) for body in op.bodies]
    copy = replace(op, inputs=inputs, attrs=dict(op.attrs), bodies=bodies)
    copy.outputs = [replace(tensor, producer=copy) for tensor in op.outputs]
    copies.update(zip(op.outputs, copy.outputs, strict=True))
    return copy
