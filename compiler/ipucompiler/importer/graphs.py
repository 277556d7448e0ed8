"""Walks a model's nodes in order. Every shape is known as it goes, so shape arithmetic is simply evaluated."""

from collections import ChainMap
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from ipucompiler import limits
from ipucompiler.builder import Builder
from ipucompiler.errors import Error, suggest
from ipucompiler.formats import held_as
from ipucompiler.graph import Graph, Kind, Origin, Tensor
from ipucompiler.importer import schemas, signatures, structure
from ipucompiler.importer.inputs import input_shapes
from ipucompiler.importer.model_files import Model, dtype_of
from ipucompiler.importer.nodes import TAKE_LISTS, Node, Scope, TensorList, converters, domain_of
from ipucompiler.importer.running_statistics import RunningStatistics
from ipucompiler.importer.specialisation import NeedsValues, Sample, Specialiser
from ipucompiler.importer.support import check_supported, opsets_of
from ipucompiler.importer.training import mark_for_training, prepare_training
from ipucompiler.options import Options, check_proportion
from ipucompiler.sharding.annotations import EXECUTION_PHASE, STAGE
from ipucompiler.training.marks import GRADIENT_PREFIX, TRAINING_OUTPUTS

_DEEPEST_CALL = 48


def import_model(model: Model, options: Options) -> Graph:
    return Importer(model, options).run()


class Importer:
    """`fed` names the initialisers that are to be inputs instead."""

    def __init__(self, model: Model, options: Options, sample: Sample | None = None, fed: Collection[str] = ()) -> None:
        self.model = model
        self.options = options
        self.fed = fed
        self.opsets = opsets_of(model.proto)
        self.graph = Graph(model.proto.graph.name)
        self.builder = Builder(self.graph)
        self.specialiser = Specialiser(self.graph, sample)
        self._functions = {(domain_of(f.domain), f.name, f.overload): f for f in model.proto.functions}
        self._callers: list[Origin] = []
        self._inherited: Mapping[str, Any] = {}
        """The annotations of the node whose subgraph is being converted."""
        self.statistics = RunningStatistics(self.graph)
        self._nodes_converted = 0

    def run(self) -> Graph:
        proto = self.model.proto.graph
        check_supported(self.model.proto)
        scope = self._initialisers(proto)
        nodes, updates = prepare_training(self.graph, proto, scope, self.options)
        self._add_sources(proto, scope)
        try:
            self.convert_nodes(nodes, scope)
        except Error as failure:
            if not self.specialiser.bounded or isinstance(failure, NeedsValues):
                raise
            raise NeedsValues(
                f"{self.specialiser.bounded[0]} has a shape that depends on values, and at its upper bound {failure}"
                " Run the model once before you profile it (--inputs FILE)."
            ) from failure
        names = [declared.name for declared in proto.output] if self.options.outputs is None else self.options.outputs
        self.graph.outputs = {
            name: _named(scope, name, "tensor")
            for name in names
            if name in scope or not name.startswith(TRAINING_OUTPUTS if self.graph.training else GRADIENT_PREFIX)
        }
        for name in (name for name, output in self.graph.outputs.items() if isinstance(output, TensorList)):
            raise Error(f"output {name!r} is a sequence or an optional, and only tensors can be streamed to the host.")
        assigned = self.statistics | {scope[name]: _named(scope, source, "tensor") for name, source in updates.items()}
        for variable, value in assigned.items():
            self.builder.origin = Origin(f"{variable.name} update", "Assign")
            self.builder.op("Assign", variable, value)
        mark_for_training(self.graph, proto, scope, self.options)
        return self.graph

    def _add_sources(self, proto: onnx.GraphProto, scope: Scope) -> None:
        graph, options = self.graph, self.options
        for name in dict.fromkeys((*options.variables, *options.updates)):
            graph.variables[name] = _named(scope, name, "initialiser")
            graph.variables[name].kind = Kind.VARIABLE
        for name in options.off_chip or ():
            _named(scope, name, "initialiser").off_chip = True
        streams = [declared for declared in proto.input if declared.name not in scope]
        for declared, shape in zip(streams, input_shapes(streams, options, self.model.default_dims), strict=True):
            dtype = dtype_of(declared.type.tensor_type.elem_type, f"input {declared.name!r}")
            scope[declared.name] = self.builder.tensor(declared.name, shape, dtype, kind=Kind.STREAM)
            graph.inputs[declared.name] = scope[declared.name]
        for name in self.fed:
            graph.inputs[name] = scope[name] = replace(scope[name], kind=Kind.STREAM, load=None)

    def _initialisers(self, proto: onnx.GraphProto) -> Scope:
        sparse = {stored.values.name: self.sparse_tensor(stored) for stored in proto.sparse_initializer}
        return {stored.name: self.stored_tensor(stored) for stored in proto.initializer} | sparse

    def stored_tensor(self, stored: onnx.TensorProto) -> Tensor:
        dtype = dtype_of(stored.data_type, f"tensor {stored.name!r}")
        return self.builder.tensor(stored.name, stored.dims, dtype, kind=Kind.CONSTANT, load=self.model.loader(stored))

    def sparse_tensor(self, stored: onnx.SparseTensorProto) -> Tensor:
        """Tiles hold it dense."""
        name, dtype = stored.values.name, self.stored_tensor(stored.values).dtype

        def load() -> np.ndarray:
            dense, indices = np.zeros(tuple(stored.dims), held_as(dtype)), self.model.loader(stored.indices)()
            try:
                flat = indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)
                dense.reshape(-1)[flat] = self.model.loader(stored.values)()
            except (IndexError, ValueError) as failure:
                raise Error(f"{self.model.name}: the sparse tensor {name!r} is not valid: {failure}") from None
            return dense

        return self.builder.tensor(name, stored.dims, dtype, kind=Kind.CONSTANT, load=load)

    # What converters ask for

    def value(self, tensor: Tensor) -> np.ndarray:
        """If the value is not a constant, the program is specialised on it."""
        return self.specialiser.value(self.builder, tensor)

    def count(self, tensor: Tensor, bound: int) -> int:
        """As `value`, for a size that is taken to be `bound` until there are inputs."""
        return int(self.specialiser.value(self.builder, tensor, bound).item())

    def inline(self, proto: onnx.GraphProto, arguments: Sequence[Tensor], outer: Scope) -> list[Tensor]:
        """Convert a subgraph in place, and give its results."""
        own, origin = self._initialisers(proto), self.builder.origin
        parameters = [value.name for value in proto.input if value.name not in own]
        if len(parameters) != len(arguments):
            raise ValueError(f"its subgraph takes {len(parameters)} inputs, and is given {len(arguments)}")
        scope = ChainMap(dict(zip(parameters, arguments, strict=True)), own, outer)
        inherited, self._inherited = self._inherited, origin.annotations
        try:
            self.convert_nodes(proto.node, scope)
        finally:
            self.builder.origin, self._inherited = origin, inherited
        return [scope[value.name] for value in proto.output]

    # Nodes

    def convert_nodes(self, protos: Sequence[onnx.NodeProto], scope: Scope) -> None:
        self._nodes_converted += len(protos)
        if self._nodes_converted > 2 * limits.OPS:
            raise Error(f"with its functions and loops written out, the model is past the limit of {limits.OPS:,} ops.")
        for proto in structure.in_order(protos):
            name = structure.node_name(proto)
            try:
                self._convert_node(proto, name, scope)
            except (ValueError, LookupError, TypeError, ArithmeticError) as failure:
                if self._callers:
                    raise
                cause = f"it lacks {failure}" if isinstance(failure, KeyError) else str(failure).rstrip(".")
                raise Error(f"node {name!r} ({proto.op_type}) is not valid: {cause}.") from failure

    def _convert_node(self, proto: onnx.NodeProto, name: str, scope: Scope) -> None:
        builder = self.builder
        for missing in (tensor for tensor in proto.input if tensor and tensor not in scope):
            raise ValueError(f"no node gives its input {missing!r}")
        slots = [scope[tensor] if tensor else None for tensor in proto.input]
        running = self.statistics.variables(builder, proto, slots) if isinstance(scope, ChainMap) else {}
        for at, variable in running.items():
            slots[at] = self.statistics.get(variable, variable)
        node = Node(proto, self.opsets.get(domain_of(proto.domain), 1), [x for x in slots if x], slots, self, scope)
        builder.origin = origin = self._origin(name, node)

        first_new = len(builder.graph.ops)
        results = self.convert(builder, node)
        builder.origin = origin
        self.statistics.update((x, new) for at, x in running.items() if len(results) > 2 and (new := results[at - 2]))
        fresh = {tensor for op in builder.graph.ops[first_new:] for tensor in op.outputs}
        for at, output in enumerate(proto.output):
            if output and at < len(results) and (tensor := results[at]):
                if isinstance(tensor, TensorList) or self._callers:
                    scope[output] = tensor
                    continue
                is_new = tensor in fresh or (tensor.kind is Kind.CONSTANT and node.type == "Constant")
                scope[output] = tensor if is_new else builder.op("Identity", tensor)
                scope[output].name = output
                fresh.discard(tensor)

    def convert(self, b: Builder, node: Node) -> Sequence[Tensor | None]:
        """Build a node's results, in the best way that there is for its op."""
        own = converters().get((node.domain, node.type))
        function = self._functions.get((node.domain, node.type, node.proto.overload))
        if function and not (own and node.domain == ""):
            return self._call(function, node, node.proto.attribute)
        if node.type not in TAKE_LISTS and any(isinstance(x, TensorList) for x in node.inputs):
            raise ValueError("it is given a sequence or an optional where it takes a tensor")
        signatures.check(node)
        if own:
            results = own(b, node)
            return [results] if isinstance(results, Tensor) else results
        schema = schemas.schema_of(node.domain, node.type, node.opset)
        if schema is None:
            raise ValueError(f"it needs the op {node.type}, which ipusim does not know")
        if body := schemas.function_body(node, schema):
            return self._call(body, node, schemas.completed(node, schema).attribute)
        return schemas.by_reference(b, node, schema)

    def _call(
        self, function: onnx.FunctionProto, node: Node, attributes: Sequence[onnx.AttributeProto]
    ) -> list[Tensor | None]:
        """A function is inlined, so that each call is planned for its own shapes. Its ops count as the caller's."""
        if len(self._callers) >= _DEEPEST_CALL:
            raise ValueError(f"its functions call one another more than {_DEEPEST_CALL} deep")
        scope: dict[str, Any] = dict.fromkeys(function.input) | dict(zip(function.input, node.slots, strict=False))
        body = structure.bound_body(function, {attribute.name: attribute for attribute in attributes})
        opsets, self.opsets = self.opsets, self.opsets | opsets_of(function)
        self._callers.append(self.builder.origin)
        try:
            self.convert_nodes(body, scope)
        finally:
            self.builder.origin, self.opsets = self._callers.pop(), opsets
        return [scope.get(name) for name in function.output]

    def _origin(self, name: str, node: Node) -> Origin:
        marks = {**self._inherited, **{key: value for key, value in node.attrs.items() if key.startswith("__")}}
        # A subgraph may be called in several stages or phases, so there the caller has the last word.
        marks |= {key: value for key, value in self._inherited.items() if key in (STAGE, EXECUTION_PHASE)}
        origin = self._callers[-1] if self._callers else Origin(name, node.type)
        if not marks:
            return origin
        proportion, partials = marks.pop("__available_memory", None), marks.pop("__partials_type", None)
        return replace(
            origin,
            memory_proportion=origin.memory_proportion if proportion is None else check_proportion(proportion),
            partials=_PARTIALS[str(partials).lower()] if partials else origin.partials,
            annotations={**origin.annotations, **marks},
        )


_PARTIALS: Mapping[str, str] = {"half": "half", "float16": "half", "float": "float"}


def _named(scope: Scope, name: str, what: str) -> Tensor:
    if name not in scope:
        raise Error(f"the model has no {what} {name!r}. {suggest(name, scope)}")
    return scope[name]
