"""The tensors that training adds to a model, which scripts anchor by PopART's names."""

from collections.abc import Collection, Iterable

import numpy as np
import onnx

from ipucompiler.training.loss_scale import SCALE_FACTOR
from ipucompiler.training.marks import GRADIENT_PREFIX, UPDATED_PREFIX
from popart import model_files, prefixes
from popart.optimizers import SGD, Optimizer
from popart.shapes import UNKNOWN, Scope

_ACCUMULATOR_PREFIXES = (
    prefixes.reservedAccumPrefix(),
    prefixes.reservedAcclPrefix(),
    prefixes.reservedAcclToUpdatePrefix(),
    prefixes.reservedAcclFinalOutPrefix(),
)


def with_gradients(graph: onnx.GraphProto, scope: Scope, loss: str) -> set[str]:
    """The floats that lead to the loss, other than through a Detach."""
    reached = {loss}
    for node in reversed(graph.node):
        if node.op_type != "Detach" and not reached.isdisjoint(node.output):
            read = set(node.input).union(*map(model_files.names_read, model_files.subgraphs(node)))
            reached.update(x for x in read if (kind := scope.types.get(x, UNKNOWN)).is_float or not kind.element)
    return reached


def state_names(optimizer: Optimizer, weight: str, variables: Collection[str]) -> dict[str, str]:
    """PopART's name for each of the compiler's variables that belongs to a weight's optimiser."""
    prefix_of = {"Accumulator": prefixes.reservedAccumPrefix()} | optimizer.state_prefixes()
    names = {prefix + weight: name for kind, prefix in prefix_of.items() if (name := f"{kind}___{weight}") in variables}
    step = prefixes.reservedStepPrefix()
    return names | ({step + weight: step} if names and step in variables else {})


def anchorable_state(optimizer: Optimizer, weights: Iterable[str], variables: Collection[str]) -> dict[str, str]:
    """The compiler's output for each name of a variable. Gradients add up in the velocity or in an accumulator."""
    names = {SCALE_FACTOR: SCALE_FACTOR} if SCALE_FACTOR in variables else {}
    for weight in weights:
        for total in (f"{kind}___{weight}" for kind in ("CombinedMomentum", "Accumulator")):
            if total in variables:
                names |= {prefix + weight: total for prefix in _ACCUMULATOR_PREFIXES}
        names |= state_names(optimizer, weight, variables)
    return {name: UPDATED_PREFIX + variable for name, variable in names.items()}


def anchorable_tensors(tensors: Iterable[str], variables: Iterable[str], gradients: Iterable[str]) -> dict[str, str]:
    """An anchored variable shows its update, and what a stash restores is what it was given."""
    names = {prefix + x: x for x in tensors for prefix in ("", prefixes.reservedRestoredPrefix())}
    names |= {prefix + x: UPDATED_PREFIX + x for x in variables for prefix in ("", UPDATED_PREFIX)}
    return names | {GRADIENT_PREFIX + x: GRADIENT_PREFIX + x for x in gradients}


def host_scalars(optimizer: Optimizer) -> dict[str, np.ndarray]:
    """The scalars that the host works out for the optimiser, in each float type."""
    scale = np.float32(optimizer.getLossScalingVal())
    values = {prefixes.reservedLossScalingPrefix(): scale}
    if isinstance(optimizer, SGD):
        rate, decay, dampening = (
            np.float32(optimizer.hyperparameters[name].default.val())
            for name in ("learningRate", "weightDecay", "dampening")
        )
        values[prefixes.reservedDefaultScaledLearningRate0Prefix()] = rate * (1 - dampening) / scale
        values[prefixes.reservedDefaultWeightDecayScaleFactor0Prefix()] = 1 - rate * (1 - dampening) * decay
    with np.errstate(over="ignore"):
        return {
            prefix + type_name: np.array(value, dtype)
            for prefix, value in values.items()
            for type_name, dtype in (("FLOAT", np.float32), ("FLOAT16", np.float16))
        }
