"""Turns the graph into a training step: forward, backward, and the update of the weights."""

from ipucompiler.builder import Builder
from ipucompiler.errors import Error
from ipucompiler.formats import HALF
from ipucompiler.graph import Graph, Kind, Origin, Phase, Tensor
from ipucompiler.options import Options
from ipucompiler.passes.aliases import Storage
from ipucompiler.passes.dead_code import remove_dead_code
from ipucompiler.passes.identities import remove_identities
from ipucompiler.target import Device
from ipucompiler.training.autodiff import back_propagate, expand_ruleless, zeros_like
from ipucompiler.training.marks import Role, take_marks
from ipucompiler.training.step import TrainingStep
from ipucompiler.training.update import add_update


def differentiate(graph: Graph, device: Device, options: Options) -> None:
    if not (training := graph.training):
        if options.recompute:
            raise Error("only a training step has anything to recompute. Pass --train as well.")
        return
    expand_ruleless(graph)
    marks, builder, forward = take_marks(graph), Builder(graph), list(graph.ops)
    anchored, inputs = marks[Role.GRADIENT], _inputs_with_gradients(graph, training)
    weights = {name: graph.variables[name] for name in training.weights}
    seeds = {loss: _seed(builder, training, loss) for loss in marks[Role.LOSS].values()}
    gradients = back_propagate(builder, forward, seeds, [*weights.values(), *anchored.values(), *inputs])
    if not (gradients or anchored):
        raise Error(
            f"there is nothing to train: {', '.join(map(repr, marks[Role.LOSS]))} depends on no trained weight."
            " Weights are float initialisers; name them with train={'weights': [...]}."
        )

    for name, tensor in anchored.items():
        _follow_backward(builder, gradients.get(tensor, tensor))
        graph.outputs[name] = builder.op("Identity", gradients.get(tensor) or zeros_like(builder, tensor))
        graph.outputs[name].name = name
    graph.outputs = {name: graph.outputs[name] for name in options.outputs or graph.outputs}
    for tensor in (tensor for tensor in inputs if tensor in gradients):
        _follow_backward(builder, gradients[tensor]).append("Keep", [gradients[tensor]])
    add_update(graph, training, {name: gradients[x] for name, x in weights.items() if x in gradients}, options)

    storage = Storage(graph)
    training.checkpoints = {root for tensor in marks[Role.CHECKPOINT].values() for root in storage[tensor]}
    if "remove_identities" not in options.disable_passes:
        remove_identities(graph)
    remove_dead_code(graph)
    for name in anchored:
        graph.outputs[name].declared = training.gradient_types[name]


def _follow_backward(builder: Builder, tensor: Tensor) -> Builder:
    if tensor.producer and tensor.kind is Kind.INTERMEDIATE:
        builder.follow(tensor.producer)
    else:
        builder.origin = Origin(tensor.name, "Gradient")
    builder.phase = Phase.BACKWARD
    return builder


def _seed(builder: Builder, training: TrainingStep, loss: Tensor) -> Tensor:
    """The gradient of the loss's sum. The stand-in loss, half the sum of squares, has the output itself for one."""
    _follow_backward(builder, loss)
    training.has_half_loss |= loss.dtype == HALF
    training.check_loss_scaling(training.settings)
    scaled = training.uses(None, "loss_scaling")
    scale = training.coefficient(None, lambda h: h.loss_scaling) if scaled else builder.constant(1, loss.dtype)
    if training.settings.loss:
        return builder.expand(builder.cast(scale, loss.dtype), loss.shape)
    builder.graph.note("The model names no loss: half the sum of the squares of its outputs stands in for one.")
    return builder.mul(loss, scale) if scaled else loss


def _inputs_with_gradients(graph: Graph, training: TrainingStep) -> list[Tensor]:
    """A lone layer stands for one within a network, which has to pass a gradient on to the layer before."""
    wanted = training.settings.input_gradients
    if wanted is None:
        layers = {op.origin for op in graph.all_ops() if op.type in ("MatMul", "Conv")}
        wanted = len(layers) <= 1 and not training.settings.loss
    if wanted:
        graph.note("The gradients of the inputs are computed too, as for a layer within a network.")
    return list(graph.inputs.values()) if wanted else []
