"""Captures a torch module as an ONNX graph.

`torch.export` sees a function of flat tensors: the module's weights are passed in like its inputs. So they keep their
own names, the exporter never reads their values, and a buffer that is changed in place shows up as an output.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import onnx
import onnx_ir as ir
import torch

from poptorch import _annotations, _backward, _exporter, _graph_text, _naming, _placement, _regions, _trees
from poptorch._arguments import Signature
from poptorch._captured import Captured, Placement, module_state
from poptorch._device_semantics import DeviceSemantics
from poptorch._gradient_semantics import GradientSemantics
from poptorch._logging import TRACE, logger
from poptorch._own_gradients import capturing_functions, refuse_backward_hooks
from poptorch._replica_groups import replica_groups
from poptorch._stand_ins import StandIns
from poptorch._substitutes import cumulative_averages
from poptorch._tensors import check_supported, traced_type
from poptorch._tracing import Trace, module_scopes
from poptorch._trees import Branch, Tree
from poptorch.errors import Error, UsageError
from poptorch.options import Options


@dataclass
class _Call:
    """One call of the user's module, as a function of its flat weights and inputs."""

    module: torch.nn.Module
    state_names: list[str]
    arguments: Branch
    positional_count: int
    keywords: list[str]
    has_module_scopes: bool
    is_in_training_mode: bool
    """Of the module itself. Its submodules keep theirs."""
    results: Tree | None = None

    def run(self, trace: Trace, tensors: tuple[torch.Tensor, ...]) -> list[torch.Tensor]:
        given = dict(zip(self.state_names, tensors, strict=False))
        # Aliases, so that `x.t_()` leaves the shape of the graph's input alone.
        arguments = _trees.unflatten(self.arguments, map(torch.ops.aten.alias, tensors[len(given) :]))
        args = tuple(arguments.values())[: self.positional_count]
        kwargs = {name: arguments[name] for name in self.keywords}
        stand_ins = StandIns(self.module, given)
        with contextlib.ExitStack() as stack:
            stack.enter_context(trace.running())
            if self.has_module_scopes:
                stack.enter_context(module_scopes(trace, self.module))
            stack.enter_context(_in_mode(self.module, self.is_in_training_mode))
            stack.enter_context(DeviceSemantics())
            if trace.trains:
                for manager in torch.enable_grad(), GradientSemantics(trace), capturing_functions():
                    stack.enter_context(manager)
            with stand_ins.installed(), cumulative_averages(self.module):
                self.results, outputs = _trees.flatten(self.module(*args, **kwargs))
        return [*map(stand_ins.traced, outputs), *trace.kept]


@contextlib.contextmanager
def _in_mode(module: torch.nn.Module, training: bool) -> Iterator[None]:
    before, module.training = module.training, training
    try:
        yield
    finally:
        module.training = before


def capture(
    module: torch.nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    options: Options,
    trains: bool,
    training_mode: bool,
) -> Captured:
    if any(isinstance(submodule, torch.jit.ScriptModule) for submodule in module.modules()):
        raise Error("TorchScript modules are not supported. Pass the torch.nn.Module that was scripted or traced.")
    if trains:
        refuse_backward_hooks(module)
    signature = Signature.of(module.forward)
    arguments, tensors = _trees.flatten(signature.bind(args, kwargs))
    assert isinstance(arguments, Branch)
    input_names = [name.removeprefix("*") for name, _ in _trees.named_leaves(arguments, "")]
    state = module_state(module)
    for name, tensor in (*state.items(), *zip(input_names, tensors, strict=True)):
        check_supported(name, tensor)
    if any(tensor.requires_grad for tensor in tensors):
        logger.warning(
            "Input tensor has requires_grad=True set. "
            "This tensor will be detached because backward pass via inputs is not supported."
        )
    groups = replica_groups(state, options.replication_factor)
    shapes = [tensor.shape[1:] if name in groups else tensor.shape for name, tensor in state.items()]
    shapes += [_micro_batch_shape(tensor.shape, options) for tensor in tensors]
    examples = tuple(
        torch.empty(shape, dtype=traced_type(tensor.dtype))
        for shape, tensor in zip(shapes, [*state.values(), *tensors], strict=True)
    )
    call = _Call(module, list(state), arguments, len(args), list(kwargs), options.module_namescope, training_mode)
    try:
        model, changed, placement = _export(call, examples, trace := Trace(options, trains, unroll_loops=False))
    except _regions.Escape:
        logger.info("A for_loop changes a tensor that is not one of its inputs, so loops are unrolled.")
        model, changed, placement = _export(call, examples, trace := Trace(options, trains, unroll_loops=True))

    graph = model.graph
    _naming.give_names(graph, [*state, *input_names], trace.contexts)
    _placement.log_places(graph, trace)
    if logger.isEnabledFor(TRACE):
        logger.log(TRACE, "Graph before lowering to PopART:\n%s", _graph_text.graph_text(graph))
    sources = [str(value.name) for value in graph.inputs]
    outputs = [str(value.name) for value in graph.outputs]
    loss = outputs.pop() if trains else None
    assert call.results is not None
    multi_convs = {context.multi_conv for context in trace.contexts} - {None}
    return Captured(
        model=_to_proto(model),
        signature=signature,
        arguments=arguments,
        results=call.results,
        weights=sources[: len(state)],
        parameters=[name for name, _ in module.named_parameters()],
        inputs=sources[len(state) :],
        outputs=outputs[len(changed) :],
        updates={sources[index]: output for index, output in zip(changed, outputs, strict=False)},
        replica_groups=groups,
        placement=placement,
        loss=loss,
        has_checkpoints=_backward.has_checkpoints(graph),
        without_effect=sorted({name for scope in multi_convs for name in scope.without_effect}),
    )


def _export(call: _Call, examples: tuple[torch.Tensor, ...], trace: Trace) -> tuple[ir.Model, list[int], Placement]:
    """The graph's first outputs are the new values of the examples whose indices are returned. A loss comes last."""
    program = _exporter.export(lambda *tensors: call.run(trace, tensors), examples)
    _regions.check_writes(program.graph, trace.contexts)
    model, changed = _exporter.to_onnx(program)
    graph = model.graph
    for _ in trace.kept:
        graph.outputs.pop()
    if trace.trains:
        _backward.stop_gradients(graph, trace.contexts)
        _backward.expose_loss(graph, trace.contexts, len(changed))
    _annotations.annotate(graph, trace)
    _backward.mark_checkpoints(graph)
    _annotations.separate_outputs(graph)
    placement = _placement.place(graph, trace)
    _regions.cut_out(graph, trace.contexts)
    return model, changed, placement


def _to_proto(model: ir.Model) -> onnx.ModelProto:
    """Without the exporter's notes, which hold stack traces with the paths of the user's files."""
    model.graph.metadata_props.clear()
    for value in (*model.graph.inputs, *model.graph.initializers.values()):
        value.metadata_props.clear()
    for node in model.graph.all_nodes():
        node.metadata_props.clear()
        for value in node.outputs:
            value.metadata_props.clear()
    return ir.to_proto(model)


def _micro_batch_shape(shape: torch.Size, options: Options) -> torch.Size:
    count = options.micro_batches
    if count == 1:
        return shape
    if not shape or shape[0] % count:
        raise UsageError(
            f"Invalid batch dimension: In the input {shape}, the batch dimension ({shape[0] if shape else 'none'}) "
            f"must be a multiple of Options.deviceIterations({options.device_iterations}) * "
            f"Options.replicationFactor({options.replication_factor}) * "
            f"Options.Training.gradientAccumulation({options.Training.gradient_accumulation}) = {count}, "
            "because each call is split into that many micro-batches. poptorch.DataLoader makes such batches."
        )
    return torch.Size([shape[0] // count, *shape[1:]])
