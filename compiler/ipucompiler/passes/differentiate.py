"""Turns the graph into a training step: forward, backward, and the update of the weights."""

from ipucompiler.builder import Builder
from ipucompiler.errors import Error, suggest
from ipucompiler.formats import FLOAT, HALF
from ipucompiler.graph import Graph, Kind, Origin, Phase, Tensor
from ipucompiler.options import Options
from ipucompiler.passes.aliases import Storage
from ipucompiler.passes.dead_code import remove_dead_code
from ipucompiler.passes.identities import remove_identities
from ipucompiler.target import Device
from ipucompiler.training.autodiff import back_propagate, expand_ruleless, zeros_like
from ipucompiler.training.loss_scale import SCALE_FACTOR, tracked_gradients
from ipucompiler.training.marks import UPDATED_PREFIX, Role, take_marks
from ipucompiler.training.step import TrainingStep
from ipucompiler.training.update import add_update
from ipucompiler.training.weight_update import new_variable


def differentiate(graph: Graph, device: Device, options: Options) -> None:
    if not (training := graph.training):
        if options.recompute:
            raise Error("only a training step has anything to recompute. Pass --train as well.")
        return
    expand_ruleless(graph)
    marks, builder, forward = take_marks(graph), Builder(graph), list(graph.ops)
    anchored, inputs = marks[Role.GRADIENT], _inputs_with_gradients(graph, training)
    weights = {name: graph.variables[name] for name in training.weights}
    if scaling := training.settings.automatic_scaling:
        new_variable(builder, SCALE_FACTOR, (), FLOAT, start=1)
    seeds = {loss: _seed(builder, training, loss) for loss in marks[Role.LOSS].values()}
    named = marks[Role.TRACKED].values()
    gradients = back_propagate(builder, forward, seeds, [*weights.values(), *anchored.values(), *inputs, *named])
    tracked = [gradients[x] for x in named if x in gradients]
    if scaling and not named:
        tracked = tracked_gradients(graph.ops, scaling)
    if not (gradients or anchored) and training.settings.weights is None:
        raise Error(
            f"there is nothing to train: {', '.join(map(repr, marks[Role.LOSS]))} depends on no trained weight."
            " Weights are float initialisers; name them with train={'weights': [...]}."
        )

    for name, tensor in anchored.items():
        _follow_backward(builder, gradients.get(tensor, tensor))
        graph.outputs[name] = builder.op("Identity", gradients.get(tensor) or zeros_like(builder, tensor))
        graph.outputs[name].name = name
    for tensor in (tensor for tensor in inputs if tensor in gradients):
        _follow_backward(builder, gradients[tensor]).append("Keep", [gradients[tensor]])
    add_update(graph, training, {name: gradients[x] for name, x in weights.items() if x in gradients}, tracked, options)
    graph.outputs = {
        name: graph.outputs.get(name) or _updated(graph, name) for name in options.outputs or graph.outputs
    }

    storage = Storage(graph)
    training.checkpoints = {root for tensor in marks[Role.CHECKPOINT].values() for root in storage[tensor]}
    if "remove_identities" not in options.disable_passes:
        remove_identities(graph)
    remove_dead_code(graph)
    for name in anchored:
        graph.outputs[name].declared = training.gradient_types[name]


def _updated(graph: Graph, output: str) -> Tensor:
    """A variable as each micro-batch leaves it, before any update that follows the accumulation."""
    name = output.removeprefix(UPDATED_PREFIX)
    if name not in graph.variables:
        raise Error(f"the output {output!r} names no variable. {suggest(name, graph.variables)}")
    variable, (micro_batch, update) = graph.variables[name], graph.sections()
    uses = [op for op in micro_batch if variable in op.inputs]
    value = next((op.inputs[1] for op in uses if op.type == "Assign" and op.inputs[0] is variable), variable)
    builder = Builder(graph)
    builder.origin = Origin(name, "Training")
    if beside := value.producer or next(iter(uses), None):
        builder.follow(beside)
    graph.ops = micro_batch
    result = builder.op("Identity", value)
    result.name, result.declared = output, variable.declared
    graph.ops += update
    return result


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
    if training.settings.automatic_scaling:
        scale, scaled = builder.mul(builder.graph.variables[SCALE_FACTOR], builder.cast(scale, FLOAT)), True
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
