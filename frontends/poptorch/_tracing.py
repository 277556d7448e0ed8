"""What is known while a model's `forward` is being captured: the scope, block and loop that each op falls in."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import torch.fx.traceback

from poptorch._logging import logger
from poptorch.options import Options
from poptorch.strategies import Location

if TYPE_CHECKING:
    import onnx_ir as ir

CONTEXT_KEY = "poptorch.context"
GRAPHCORE_DOMAIN = "ai.graphcore"
MARKER_DOMAIN = "poptorch"
"""Nodes of this domain carry annotations to the ONNX graph, and are gone before it is compiled."""


@dataclass(frozen=True)
class Context:
    """Where an op was called. Graph nodes carry an index into `Trace.contexts`."""

    location: Location | None  # None between the end of one block and the start of the next.
    scopes: tuple[str, ...] = ()
    region: int = 0  # The innermost loop body or branch; 0 is the main graph.
    matmul_attributes: Mapping[str, Any] | None = None
    multi_conv: Any = None
    attributes: tuple[tuple[str, str], ...] = ()
    has_gradient: bool = True


def context_of(node: "ir.Node", contexts: Sequence[Context]) -> Context:
    return contexts[int(node.metadata_props.get(CONTEXT_KEY, 0))]


class Trace:
    def __init__(self, options: Options, trains: bool, unroll_loops: bool) -> None:
        self.options = options
        self.trains = trains
        self.unroll_loops = unroll_loops
        self.contexts: list[Context] = []
        self.blocks: dict[str, Location] = {}
        self.unnamed_blocks = 0
        self.host_functions: dict[str, object] = {}
        self.kept: list[torch.Tensor] = []  # Results that must survive although nothing reads them.
        self.strategy = options._execution_strategy
        self._annotation = contextlib.ExitStack()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            with self._annotation:
                self._enter(Context(Location()))
                yield
        finally:
            _current.reset(token)

    @property
    def context(self) -> Context:
        return self.contexts[-1]

    def new_id(self) -> int:
        """A positive number, unique until the next change of context."""
        return len(self.contexts)

    def change(self, **fields: Any) -> None:
        self._enter(dataclasses.replace(self.context, **fields))

    @contextlib.contextmanager
    def changed(self, **fields: Any) -> Iterator[None]:
        before = {name: getattr(self.context, name) for name in fields}
        self.change(**fields)
        try:
            yield
        finally:
            self.change(**before)

    def _enter(self, context: Context) -> None:
        # Blocks do not nest as `with` statements do, so there is one annotation at a time, which holds everything.
        self._annotation.close()
        self._annotation.enter_context(torch.fx.traceback.annotate({CONTEXT_KEY: len(self.contexts)}))
        self.contexts.append(context)

    def begin_block(self, user_id: str | None, ipu_id: int | None) -> None:
        if user_id is None:
            user_id = str(self.unnamed_blocks)
            self.unnamed_blocks += 1
        location = self.blocks[user_id] = self.strategy.locate(user_id, ipu_id, self.blocks)
        phase = -1 if location.phase is None else location.phase
        logger.debug("Starting block id=%s stage=%d phase=%d ipu=%d", user_id, location.stage, phase, location.ipu)
        self.change(location=location)


_current: ContextVar[Trace | None] = ContextVar("poptorch_trace", default=None)


def current_trace() -> Trace | None:
    return _current.get()


def isRunningOnIpu() -> bool:
    """True while the model is captured for the device, and false when it runs in plain torch."""
    return current_trace() is not None


def emit(
    domain: str,
    op_type: str,
    inputs: Sequence[torch.Tensor],
    like: Sequence[torch.Tensor],
    attributes: Mapping[str, Any] | None = None,
    version: int = 1,
) -> list[torch.Tensor]:
    """Adds an ONNX node to the captured graph. Its results have the shapes and types of `like`."""
    results = torch.onnx.ops.symbolic_multi_out(
        f"{domain}::{op_type}",
        inputs,
        dict(attributes or {}),
        dtypes=[tensor.dtype for tensor in like],
        shapes=[tensor.shape for tensor in like],
        version=version,
    )
    return list(results)


def marked_as_loss(loss: torch.Tensor) -> torch.Tensor:
    """In a training step, a candidate for the loss that is minimised."""
    trace = current_trace()
    if not (trace and trace.trains and trace.context.has_gradient) or trace.context.region:
        return loss
    trace.kept += emit(MARKER_DOMAIN, "Loss", [loss], [loss])
    return trace.kept[-1]


@contextlib.contextmanager
def module_scopes(trace: Trace, model: torch.nn.Module) -> Iterator[None]:
    """Each submodule's path, counted from the module that calls it, is a scope while the submodule runs."""
    paths = {id(module): path for path, module in model.named_modules() if path}
    callers = [("", trace.context.scopes)]

    def push(module: torch.nn.Module, args: Any) -> None:
        if path := paths.get(id(module)):
            relative = path.removeprefix(f"{callers[-1][0]}.")
            callers.append((path, trace.context.scopes))
            trace.change(scopes=(*trace.context.scopes, *relative.split(".")))

    def pop(module: torch.nn.Module, args: Any, result: Any) -> None:
        if id(module) in paths:
            trace.change(scopes=callers.pop()[1])

    hooks = torch.nn.modules.module
    with hooks.register_module_forward_pre_hook(push), hooks.register_module_forward_hook(pop, always_call=True):
        yield
