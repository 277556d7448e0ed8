"""The compiler's ops, gathered into the units that PopART calls ops.

The compiler splits a node such as Softmax into primitives. Those that follow each other in the schedule are shown as
one op of the node's type. Nothing is added or reordered, and each unit lists the primitives that it holds.
"""

from dataclasses import dataclass
from itertools import groupby

from ipucompiler.graph import Graph, Op, Phase, Tensor
from ipucompiler.ops.collectives import COLLECTIVES
from ipucompiler.ops.registry import definition
from ipucompiler.training.marks import GRADIENT_PREFIX

_RENAMED = {name: f"Replicated{name}" for name in COLLECTIVES} | {"Restore": "RestoreInplace"}
_MOVES = {*_RENAMED, "IpuCopy", "Stash", "RemoteLoad", "RemoteStore"}
_SPLIT_BY_POPART_TOO = {
    *"MatMul Gemm Conv ConvTranspose Sum Split Squeeze Unsqueeze Flatten DepthToSpace SpaceToDepth".split(),
    *"Transpose Reshape Expand Call Loop Scan If".split(),
}
# PopART's in-place ops with two operands say which one they overwrite.
_TWO_SIDED = {"Add", "Mul", "Pow", "Atan2", "ScaledAdd"}
_WITH_IN_PLACE_FORM = _TWO_SIDED | {
    *"AddBias Asin Atan Ceil Clip Concat Detach DynamicAdd DynamicUpdate DynamicZero Elu Exp Expand Expm1".split(),
    *"Floor Gelu GeluErf HardSigmoid Identity IncrementMod LeakyRelu Log1p LogSoftmax Pad Relu Reshape Reverse".split(),
    *"Round Scale Selu Shrink Sigmoid Sign Sinh Slice Softmax Softplus Softsign Subsample Swish Transpose".split(),
}


@dataclass
class Unit:
    type: str
    ops: list[Op]
    is_recomputed: bool
    inputs: list[Tensor]
    outputs: list[Tensor]


def _recomputed_names(graph: Graph) -> set[str]:
    """An op that is computed again gives its results the same names both times."""
    names = {phase: {x.name for op in graph.ops if op.phase is phase for x in op.outputs} for phase in Phase}
    return names[Phase.FORWARD] & names[Phase.BACKWARD]


def units(graph: Graph, views_alias: bool) -> list[Unit]:
    """With `views_alias`, a view takes the name of PopART's op that shares its input's memory."""
    recomputed, readers = _recomputed_names(graph), graph.consumers()
    stores = {op.inputs[1].producer: op for op in graph.ops if op.type == "Assign" and op.inputs[1].producer}

    def is_recomputed(op: Op) -> bool:
        return op.type != "IpuCopy" and any(x.name in recomputed for x in op.outputs)

    def accumulates(op: Op) -> bool:
        return op.phase is Phase.BACKWARD and op in stores

    def key(op: Op) -> object:
        if op.origin.type in _SPLIT_BY_POPART_TOO or op.type in _MOVES or accumulates(op):
            return op
        return (op.origin, op.phase, op.ipu, op.stage, op.phase is Phase.BACKWARD and is_recomputed(op))

    found, stored = [], set(stores.values())
    # An Assign waits for its variable's last reader, but belongs with the op that computed the value.
    for _, run in groupby((op for op in graph.ops if op not in stored), key):
        ops = list(run)
        assigns = [stores[op] for op in ops if op in stores]
        members = {*ops, *assigns}
        made = [x for op in ops for x in op.outputs]
        inputs = [x for op in ops for x in op.inputs if x.producer not in members]
        outputs = [x for x in made if not members.issuperset(readers[x])] or made[-1:]
        again = any(map(is_recomputed, ops))
        op_type = "Accumulate" if accumulates(ops[0]) else _type(graph, ops, assigns, again)
        unit = Unit(op_type, ops + assigns, again, inputs if len(ops) == 1 else [*dict.fromkeys(inputs)], outputs)
        found.append(_in_place(unit, views_alias))
    return found


def _type(graph: Graph, ops: list[Op], assigns: list[Op], is_recomputed: bool) -> str:
    first, node = ops[0], ops[0].origin.type
    if first.type in _MOVES or [op.type for op in ops] == ["Identity"]:
        return _RENAMED.get(first.type, first.type)
    if first.phase is Phase.UPDATE or (graph.training and node == graph.training.settings.optimiser):
        return _update_type(graph, assigns) if assigns else ops[-1].type
    is_gradient = first.phase is Phase.BACKWARD and not is_recomputed
    if node not in _SPLIT_BY_POPART_TOO:
        return f"{node}Grad" if is_gradient else node
    if first.type == "Conv" and is_gradient and _is_gradient(first.inputs[1]):
        return "ConvWeightsGrad"
    return "AddBias" if (node, first.type, is_gradient) == ("Conv", "Add", False) else first.type


def _update_type(graph: Graph, assigns: list[Op]) -> str:
    weight, optimiser = assigns[0].name, assigns[0].origin.type
    if not graph.training or all(op.inputs[0].name not in graph.training.weights for op in assigns):
        return "Accumulate"  # Only the optimiser's state changes.
    if optimiser != "sgd":
        return "AdamVarUpdate" if optimiser in ("adam", "adamw", "adamax", "lamb") else "ScaledVarUpdate"
    kinds = {state.kind for state in graph.training.states.values() if state.weight == weight}
    return f"SGD{1 if 'CombinedMomentum' in kinds else 2 if 'Momentum' in kinds else 0}VarUpdate"


def _is_gradient(tensor: Tensor) -> bool:
    while not tensor.name.startswith(GRADIENT_PREFIX) and tensor.producer and definition(tensor.producer).is_view:
        tensor = tensor.producer.inputs[0]
    return tensor.name.startswith(GRADIENT_PREFIX)


def _in_place(unit: Unit, views_alias: bool) -> Unit:
    """The unit works in place if its result lies in the memory of one of its inputs."""
    if unit.type not in _WITH_IN_PLACE_FORM:
        return unit
    tensor = unit.outputs[0]
    while (op := tensor.producer) and op in unit.ops:
        if op.in_place is None and not (views_alias and definition(op).is_view):
            return unit
        tensor = op.inputs[op.in_place or 0]
    side = ("Lhs" if tensor is unit.inputs[0] else "Rhs") if unit.type in _TWO_SIDED else ""
    unit.type += f"{side}Inplace"
    return unit
