"""Reads a model for training: its weights become variables, and the tensors that training names are marked."""

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from functools import partial

import numpy as np
import onnx
from onnx import helper

from ipucompiler.builder import Builder
from ipucompiler.errors import Error, suggest
from ipucompiler.formats import held_as, is_float
from ipucompiler.graph import Graph, Kind, Tensor
from ipucompiler.importer.model_files import dtype_of
from ipucompiler.options import Options
from ipucompiler.training.marks import GRADIENT_PREFIX, Role, is_checkpoint, mark
from ipucompiler.training.step import TrainingStep

_FIRST_SETTING = {
    **dict.fromkeys(("Shape", "Size", "Range", "ConstantOfShape", "RandomNormalLike", "RandomUniformLike"), 0),
    **dict.fromkeys(("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual", "OneHot", "NonMaxSuppression"), 0),
    **dict.fromkeys(("Clip", "Dropout", "Pow", "Pad", "Resize", "Upsample", "CastLike"), 1),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear", "RotaryEmbedding", "NegativeLogLikelihoodLoss"), 1),
    "SoftmaxCrossEntropyLoss": 1,
    "BatchNormalization": 3,
}
"""From this input on, an op takes settings or statistics, which are not weights."""


def prepare_training(
    graph: Graph, proto: onnx.GraphProto, scope: MutableMapping[str, Tensor], options: Options
) -> tuple[Sequence[onnx.NodeProto], dict[str, str]]:
    """Make variables of the weights in `scope`. Gives the nodes to convert and the variables' updates."""
    if not (settings := options.train):
        return proto.node, options.updates
    nodes = [node for node in proto.node if not _define_filled(node, scope)]
    updates = dict(options.updates)
    nodes = [_as_in_training(node, settings.ops_in_training_mode, scope, updates, options) for node in nodes]
    for name in (*(settings.weights or ()), *settings.frozen):
        if name not in scope or not scope[name].load:
            raise Error(f"the model has no weight {name!r}. {suggest(name, scope)}")
    if settings.weights is None:
        roots = [settings.loss] if settings.loss else [declared.name for declared in proto.output]
        weights = [name for name in _likely_weights(nodes, scope, roots) if name not in updates]
    else:
        weights = list(settings.weights)
    weights = [name for name in dict.fromkeys(weights) if name not in settings.frozen]
    for name in weights:
        if not is_float(scope[name].dtype):
            raise Error(f"{name!r} holds {scope[name].dtype}, and only floats can be trained.")
        if name in updates and (options.replicas > 1 or options.pipeline):
            raise Error(f"with replicas or a pipeline, the model cannot change the trained weight {name!r}. Freeze it.")
    for name in (*weights, *(name for name in updates if name in scope)):
        graph.variables[name] = scope[name]
        scope[name].kind = Kind.VARIABLE
    graph.training = TrainingStep(settings, weights)
    return nodes, updates


def _define_filled(node: onnx.NodeProto, scope: MutableMapping[str, Tensor]) -> bool:
    """Models that ship without weights have, in their place, a ConstantOfShape of a stored shape."""
    if node.op_type != "ConstantOfShape" or len(node.input) != 1 or len(node.output) != 1:
        return False
    name, shape = node.output[0], scope.get(node.input[0])
    fill = next((attribute.t for attribute in node.attribute if attribute.name == "value"), None)
    dtype = dtype_of(fill.data_type if fill else onnx.TensorProto.FLOAT, f"tensor {name!r}")
    if not (shape and shape.load and shape.rank == 1 and is_float(dtype)):
        return False
    value = onnx.numpy_helper.to_array(fill).astype(float).sum() if fill else 0
    tensor = scope[name] = Builder(Graph(name)).tensor(name, shape.load().tolist(), dtype, kind=Kind.CONSTANT)
    tensor.load = partial(np.full, tensor.shape, value, held_as(dtype))
    return True


def _as_in_training(
    original: onnx.NodeProto,
    switched: Sequence[str],
    scope: Mapping[str, Tensor],
    updates: dict[str, str],
    options: Options,
) -> onnx.NodeProto:
    """Switch a batch norm to training mode, and have it keep its running statistics."""
    if original.op_type != "BatchNormalization":
        return original
    node = onnx.NodeProto()
    node.CopyFrom(original)
    mode = next((attribute for attribute in node.attribute if attribute.name == "training_mode"), None)
    if node.op_type in switched:
        mode = mode or node.attribute.add()
        mode.CopyFrom(helper.make_attribute("training_mode", 1))
    if node.output and (mode.i if mode else len(node.output) > 1):
        node.output.extend([""] * (3 - len(node.output)))
        latest = [updates.get(name, name) for name in original.input[3:5]]
        for at, name in enumerate(original.input[3:5]):
            if name in scope and scope[name].load and name not in options.updates:
                # A layer that is used twice goes on from the statistics that it left the first time.
                node.input[3 + at] = latest[at]
                updates[name] = node.output[1 + at] = node.output[1 + at] or f"{node.output[0]}/running{at}"
    return node


def _likely_weights(nodes: Sequence[onnx.NodeProto], stored: Mapping[str, Tensor], roots: Sequence[str]) -> list[str]:
    """The stored floats that the loss is computed from, less scalars, settings and statistics."""
    reached, factors = set(roots), set[str]()
    for node in reversed(nodes):
        if not reached.isdisjoint(node.output):
            reached.update(_operands(node))
            factors.update(node.input if node.op_type in ("Mul", "Div", "Sub") else ())
    return [
        name
        for name, tensor in stored.items()
        if name in reached
        and tensor.load
        and is_float(tensor.dtype)
        and tensor.rank
        and tensor.size > (name in factors)
    ]


def _operands(node: onnx.NodeProto) -> Iterator[str]:
    if node.op_type == "Cast" and not any(
        is_float(dtype_of(to.i, "a cast")) for to in node.attribute if to.name == "to"
    ):
        return
    yield from node.input[: _FIRST_SETTING.get(node.op_type)]
    for inner in (inner for attribute in node.attribute for inner in attribute.g.node):
        yield from _operands(inner)


def mark_for_training(
    graph: Graph, proto: onnx.GraphProto, named_values: Mapping[str, object], options: Options
) -> None:
    """Marks keep these tensors within reach, whatever the passes rewrite around them."""
    gradients = [
        name for name in options.outputs or () if name.startswith(GRADIENT_PREFIX) and name not in named_values
    ]
    if not graph.training:
        if gradients:
            raise Error(f"the output {gradients[0]!r} is a gradient, which only a training step has. Pass --train.")
        return
    settings = graph.training.settings
    scope = {name: tensor for name, tensor in named_values.items() if isinstance(tensor, Tensor)}

    def named(name: str, purpose: str) -> Tensor:
        if name not in scope:
            raise Error(f"the model has no tensor {name!r} {purpose}. {suggest(name, scope)}")
        if not is_float(scope[name].dtype):
            raise Error(f"{name!r} holds {scope[name].dtype}, and it takes floats {purpose}.")
        return scope[name]

    if settings.loss:
        losses = [named(settings.loss, "to serve as the loss")]
    else:
        losses = [x for declared in proto.output if (x := scope.get(declared.name)) and is_float(x.dtype)]
    if not losses:
        raise Error("the model has no float output to make a loss of. Name the loss: train={'loss': NAME}.")
    checkpoints = [named(name, "to serve as a checkpoint") for name in settings.checkpoints]
    checkpoints += [x for x in scope.values() if x.producer and is_checkpoint(x.producer)]

    wanted = {name: named(name.removeprefix(GRADIENT_PREFIX), "to have a gradient") for name in gradients}
    graph.training.gradient_types = {name: tensor.dtype for name, tensor in wanted.items()}
    marks = [(tensor, Role.GRADIENT, name) for name, tensor in wanted.items()]
    marks += [(tensor, Role.CHECKPOINT, tensor.name) for tensor in checkpoints]
    if settings.automatic_scaling and isinstance(tracked := settings.automatic_scaling.tracked, tuple):
        marks += [(named(name, "to track the gradient of"), Role.TRACKED, name) for name in tracked]
    marks += [(tensor, Role.LOSS, tensor.name) for tensor in dict.fromkeys(losses)]
    mark(graph, marks)
