"""Walks a model's nodes in order. Every shape is known as it goes, so shape arithmetic is simply evaluated."""

from collections.abc import MutableMapping, Sequence

import numpy as np
import onnx

from ipucompiler import folding, limits
from ipucompiler.builder import Builder
from ipucompiler.errors import Error, suggest
from ipucompiler.graph import Graph, Kind, Origin, Tensor
from ipucompiler.importer.inputs import input_shapes
from ipucompiler.importer.model_files import Model, dtype_of
from ipucompiler.importer.nodes import Node, converters
from ipucompiler.options import Options, check_proportion

OLDEST_OPSET = 6

Scope = MutableMapping[str, Tensor]


def import_model(model: Model, options: Options) -> Graph:
    return Importer(model, options).run()


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


class Importer:
    def __init__(self, model: Model, options: Options) -> None:
        self.model = model
        self.options = options
        self.opsets = {_domain(entry.domain): entry.version for entry in model.proto.opset_import}
        self.builder = Builder(Graph(model.proto.graph.name))

    def run(self) -> Graph:
        proto, graph, options = self.model.proto.graph, self.builder.graph, self.options
        self._check_supported(proto)
        scope: Scope = {stored.name: self.stored_tensor(stored) for stored in proto.initializer}
        for name in dict.fromkeys((*options.variables, *options.updates)):
            graph.variables[name] = _named(scope, name, "initialiser")
            graph.variables[name].kind = Kind.VARIABLE
        streams = [declared for declared in proto.input if declared.name not in scope]
        for declared, shape in zip(streams, input_shapes(streams, options, self.model.default_dims), strict=True):
            dtype = dtype_of(declared.type.tensor_type.elem_type, f"input {declared.name!r}")
            scope[declared.name] = self.builder.tensor(declared.name, shape, dtype, kind=Kind.STREAM)
            graph.inputs[declared.name] = scope[declared.name]

        self.convert_nodes(proto.node, scope)
        names = [declared.name for declared in proto.output] if options.outputs is None else options.outputs
        graph.outputs = {name: _named(scope, name, "tensor") for name in names}
        self._assign_updates(scope)
        return graph

    def stored_tensor(self, stored: onnx.TensorProto) -> Tensor:
        dtype = dtype_of(stored.data_type, f"tensor {stored.name!r}")
        return self.builder.tensor(stored.name, stored.dims, dtype, kind=Kind.CONSTANT, load=self.model.loader(stored))

    def value(self, tensor: Tensor) -> np.ndarray:
        if not folding.is_constant(tensor):
            raise Error(f"{self.builder.origin} needs the value of {tensor.name!r} at compile time.")
        return folding.evaluate(tensor)

    def convert_nodes(self, protos: Sequence[onnx.NodeProto], scope: Scope) -> None:
        for proto in protos:
            name = proto.name or next(iter(proto.output), proto.op_type)
            try:
                self._convert(proto, name, scope)
            except (ValueError, LookupError, TypeError, ArithmeticError) as failure:
                cause = f"it lacks {failure}" if isinstance(failure, KeyError) else str(failure).rstrip(".")
                raise Error(f"node {name!r} ({proto.op_type}) is not valid: {cause}.") from failure

    def _convert(self, proto: onnx.NodeProto, name: str, scope: Scope) -> None:
        builder, domain = self.builder, _domain(proto.domain)
        for missing in (tensor for tensor in proto.input if tensor and tensor not in scope):
            raise ValueError(f"no earlier node gives its input {missing!r}")
        slots = [scope[tensor] if tensor else None for tensor in proto.input]
        node = Node(proto, self.opsets.get(domain, 1), [tensor for tensor in slots if tensor], slots, self)
        builder.origin = _origin(name, node)

        first_new = len(builder.graph.ops)
        results = converters()[domain, proto.op_type](builder, node)
        fresh = {tensor for op in builder.graph.ops[first_new:] for tensor in op.outputs}
        for output, tensor in zip(proto.output, [results] if isinstance(results, Tensor) else results, strict=False):
            if output and tensor:
                is_new = tensor in fresh or (tensor.kind is Kind.CONSTANT and not node.inputs)
                scope[output] = tensor if is_new else builder.op("Identity", tensor)
                scope[output].name = output
                fresh.discard(tensor)

    def _assign_updates(self, scope: Scope) -> None:
        for name, source in self.options.updates.items():
            self.builder.origin = Origin(f"{name} update", "Assign")
            self.builder.op("Assign", scope[name], _named(scope, source, "tensor"))

    def _check_supported(self, proto: onnx.GraphProto) -> None:
        if len(proto.node) > limits.OPS:
            raise Error(f"the model has {len(proto.node):,} nodes, past the limit of {limits.OPS:,} ops.")
        if self.opsets.get("", OLDEST_OPSET) < OLDEST_OPSET:
            raise Error(f"the model uses opset {self.opsets['']}. Convert it to {OLDEST_OPSET + 1} or later.")
        unknown: dict[str, str] = {}
        for node in proto.node:
            if (_domain(node.domain), node.op_type) not in converters():
                unknown.setdefault(f"{node.domain}.{node.op_type}".lstrip("."), node.name or "".join(node.output[:1]))
        if unknown:
            listed = ", ".join(f"{op_type} (node {name!r})" for op_type, name in unknown.items())
            raise Error(f"the model has ops that ipusim does not know: {listed}.")


def _named(scope: Scope, name: str, what: str) -> Tensor:
    if name not in scope:
        raise Error(f"the model has no {what} {name!r}. {suggest(name, scope)}")
    return scope[name]


def _origin(name: str, node: Node) -> Origin:
    marks = {key: value for key, value in node.attrs.items() if key.startswith("__")}
    proportion, partials = marks.pop("__available_memory", None), marks.pop("__partials_type", None)
    return Origin(
        name,
        node.type,
        None if proportion is None else check_proportion(proportion),
        partials and {"half": "half", "float16": "half", "float": "float"}[str(partials).lower()],
        marks,
    )
