"""Runs the Program's own steps on separate tile memories, and checks them against what was charged."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextvars import ContextVar

import numpy as np

from ipucompiler.arithmetic import Arithmetic
from ipucompiler.formats import held_as
from ipucompiler.graph import Graph, Kind, Op, Tensor
from ipucompiler.kernels import apply
from ipucompiler.program import Buffer, Compute, Exchange, Placed, Program, Step, Use, View, WholeCompute
from ipusim.values.tile_store import BrokenPlan, Scattered, exchange
from ipusim.values.whole import ReadSource

OBSERVER: ContextVar[Callable[["TileMachine", Step | None], None] | None] = ContextVar("observer", default=None)
"""Is shown each machine at its start, and after each step, before anything is freed."""


class TileMachine:
    """One replica, for one micro-batch or update. Any disagreement with the profile raises BrokenPlan."""

    def __init__(self, read_source: ReadSource, arithmetic: Arithmetic, program: Program) -> None:
        self.read_source = read_source
        self.arithmetic = arithmetic
        self.program = program
        self.store: dict[Placed, Scattered] = {}
        parameters = {x for op in program.graph.all_ops() for body in op.bodies for x in body.inputs.values()}
        self._sources = {
            placed: tensor
            for tensor, placed in program.lowered.placed.items()
            if (tensor.load or not tensor.producer) and tensor not in parameters
        }
        self._seeds: dict[Tensor, np.ndarray] = {}
        self._assigned: dict[Tensor, np.ndarray] = {}
        self._contents: dict[Buffer, Scattered] = {}
        self._held: dict[Buffer, np.ndarray] = {}
        self._held_bytes = np.zeros((len(program.memory), program.device.tiles_per_ipu), np.int64)
        self._users: dict[Buffer, set[Placed]] = defaultdict(set)
        self._ipu_of: dict[Buffer, int] = {}
        self._freed_after: dict[Step, list[Buffer]] = defaultdict(list)
        for ipu, memory in enumerate(program.memory):
            for buffer, (_, last) in memory.lifetimes.items():
                self._ipu_of[buffer] = ipu
                if not (buffer.use is Use.WEIGHTS or buffer.outlives_trip):
                    self._freed_after[memory.steps[last]].append(buffer)
        self._observe = OBSERVER.get() or (lambda machine, step: None)
        self._observe(self, None)

    def read(self, tensor: Tensor) -> np.ndarray:
        if tensor in self._assigned:
            return self._assigned[tensor]
        return self._whole(self.program.lowered.placed[tensor])

    def holdings(self) -> list[tuple[int, Buffer, Scattered]]:
        """What is in memory now, and on which IPU. Weights and inputs count even if no step has read them yet."""
        for placed, tensor in self._sources.items():
            for buffer in (x for x in placed.buffers if x in self._ipu_of and x not in self._contents):
                if buffer.use is Use.WEIGHTS or tensor.kind is Kind.STREAM:
                    self._contents[buffer] = Scattered.cut(placed, self.read_source(tensor))
        return [(self._ipu_of[buffer], buffer, scattered) for buffer, scattered in self._contents.items()]

    def execute(self, op: Op, given: list[np.ndarray] | None = None) -> None:
        """`given` has the results of a collective, which one replica cannot work out alone."""
        for step in self.program.lowered.steps[op]:
            self.run_step(step, given)
            self._observe(self, step)
            if op.type == "Assign" and self.program.lowered.placed[op.output] in step.writes:
                self._assigned[op.output] = self.read(op.output)
            for buffer in self._freed_after.get(step, ()):
                self._free(buffer)

    def run_step(self, step: Step, given: list[np.ndarray] | None = None) -> None:
        """Loops and branches are driven by their op's kernel, which the WholeCompute after them calls."""
        if isinstance(step, Compute):
            self._compute(step)
        elif isinstance(step, Exchange):
            self._exchange(step)
        elif isinstance(step, View):
            self._view(step)
        elif isinstance(step, WholeCompute):
            self._compute_whole(step, given)

    def _exchange(self, step: Exchange) -> None:
        sent_bytes = received_bytes = np.zeros_like(step.sent_bytes)
        for source, need, destination in zip(step.reads, step.needs, step.writes, strict=True):
            copies, sent, received = exchange(self._get(source), need, destination)
            self._put(copies)
            sent_bytes = sent_bytes + sent * source.element_bytes
            received_bytes = received_bytes + received * source.element_bytes
        if not (np.array_equal(sent_bytes, step.sent_bytes) and np.array_equal(received_bytes, step.received_bytes)):
            raise BrokenPlan(f"{step.op and step.op.origin} moved other bytes than it was charged for")

    def _compute(self, step: Compute) -> None:
        assert step.op
        [result] = step.writes
        layout, operands = result.layout, []
        for placed in step.reads:
            if placed.immediate:
                operands.append([self._immediate(placed.immediate)] * len(layout))
            elif np.array_equal(placed.layout.tile, layout.tile):
                operands.append(self._get(placed).pieces)
            else:
                raise BrokenPlan(f"a {step.codelet} vertex reads another tile's memory")
        pieces = []
        for box, extents in enumerate(layout.extents.T.tolist()):
            if 0 in extents:
                pieces.append(np.empty(extents, held_as(result.dtype)))
            else:
                own = [operand[box] for operand in operands]
                pieces.append(
                    self.arithmetic.store(step.op, own, step.kernel(box, *own), result.dtype).reshape(extents)
                )
        if step.in_place:
            # Whatever else looked at this memory is gone, so reading it later is caught.
            for buffer in result.buffers:
                self._free(buffer)
        self._put(Scattered(result, pieces))

    def _view(self, step: View) -> None:
        [result] = step.writes
        wholes, owners = zip(*(self._get(source).assemble() for source in step.reads), strict=True)
        layout, owner = result.layout, step.kernel(*owners)
        if any((owner[layout.region(box)] != tile).any() for box, tile in enumerate(layout.tile)):
            raise BrokenPlan(f"a view in {step.op and step.op.origin} would move data between tiles")
        self._put(Scattered.cut(result, step.kernel(*wholes)), is_view=True)

    def _compute_whole(self, step: WholeCompute, given: list[np.ndarray] | None) -> None:
        assert step.op
        operands = [self._whole(placed) for placed in step.reads]
        results = given or apply(step.op, operands, self.arithmetic, self._run_body)
        for placed, whole in zip(step.writes, results, strict=True):
            self._put(Scattered.cut(placed, whole))

    def _run_body(self, body: Graph, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """One trip of a loop, or one side of a branch. What it allocates is gone when it ends."""
        outside = set(self._held)
        for parameter, array in zip(body.inputs.values(), arrays, strict=True):
            placed = self.program.lowered.placed.get(parameter)
            if parameter.kind is Kind.SEED:
                self._seeds[parameter] = array
            elif placed and not placed.immediate:
                self._put(Scattered.cut(placed, array))
        for op in body.ops:
            self.execute(op)
        results = [self.read(tensor) for tensor in body.outputs.values()]
        for buffer in self._held.keys() - outside:
            if buffer.use is not Use.WEIGHTS:
                self._free(buffer)
        return results

    def _immediate(self, tensor: Tensor) -> np.ndarray:
        return self._seeds[tensor] if tensor in self._seeds else self.read_source(tensor)

    def _whole(self, placed: Placed) -> np.ndarray:
        return self._immediate(placed.immediate) if placed.immediate else self._get(placed).assemble(False)[0]

    def _get(self, placed: Placed) -> Scattered:
        if placed in self._sources:
            self._put(Scattered.cut(placed, self.read_source(self._sources.pop(placed))))
        if placed not in self.store:
            raise BrokenPlan(f"{[buffer.name for buffer in placed.buffers]} is read after it was freed or overwritten")
        return self.store[placed]

    def _put(self, scattered: Scattered, is_view: bool = False) -> None:
        self.store[scattered.placed] = scattered
        for buffer in scattered.placed.buffers:
            self._users[buffer].add(scattered.placed)
            fills_it = not is_view and np.array_equal(scattered.placed.layout.elements, buffer.elements)
            if fills_it or buffer not in self._contents:
                self._contents[buffer] = scattered
            if buffer not in self._held:
                ipu, self._held[buffer] = self._ipu_of[buffer], scattered.held_bytes()
                self._held_bytes[ipu] += self._held[buffer]
                memory = self.program.memory[ipu]
                over_peak = self._held_bytes[ipu] > memory.peak_bytes - memory.code_bytes
                if (over_peak | (self._held[buffer] > buffer.bytes)).any():
                    raise BrokenPlan(f"with {buffer.name!r}, a tile holds more than it was charged for")

    def _free(self, buffer: Buffer) -> None:
        if buffer in self._held:
            self._held_bytes[self._ipu_of[buffer]] -= self._held.pop(buffer)
        self._contents.pop(buffer, None)
        for placed in self._users.pop(buffer, ()):
            self.store.pop(placed, None)
