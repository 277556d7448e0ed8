"""Turns ops into steps. Each op's own `lower` says what it needs; this file derives the rest."""

from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np

from ipucompiler.costs.exchange import exchange_cycles, receive_cycles
from ipucompiler.costs.regrouping import regroup_cycles
from ipucompiler.formats import tile_bytes
from ipucompiler.graph import Graph, Kind, Op, Tensor
from ipucompiler.ops.registry import definition
from ipucompiler.options import Options
from ipucompiler.program import Buffer, Compute, Exchange, Lowered, Placed, Step, Use, View, WholeCompute
from ipucompiler.target import Device, Fabric
from ipucompiler.tiles import mapping
from ipucompiler.tiles.layout import Layout, PerTile
from ipucompiler.tiles.traffic import Need, Traffic, traffic

Preference = Callable[[], Layout | None]


def lower(graph: Graph, device: Device, options: Options) -> Lowered:
    lowering = Lowering(device, options)
    lowering.lower_graph(graph)
    lowering.ipu = 0
    for tensor in (*graph.inputs.values(), *graph.variables.values()):
        lowering.place(tensor)
    return lowering.result


class Lowering:
    """Weights and inputs get their place when an op first asks for them, so they lie where it wants them."""

    op: Op

    def __init__(self, device: Device, options: Options) -> None:
        self.device = device
        self.options = options
        self.num_tiles = device.tiles_per_ipu
        self.result = Lowered()
        self.steps: list[Step] = []
        self.ipu = 0
        """Where the tensors that are defined next lie."""
        self._next_free_tile = 0

    def lower_graph(self, graph: Graph) -> None:
        anchored = set(graph.outputs.values())
        for op in graph.ops:
            self.steps = self.result.steps[op] = []
            waits = definition(op).pull_back and not self.is_placed(op.inputs[0]) and op.output not in anchored
            if not waits:
                self._lower_op(op)
        for tensor in graph.outputs.values():
            self.place(tensor)

    def _lower_op(self, op: Op) -> None:
        self.op, self.ipu = op, op.ipu
        rule = definition(op).lower
        assert rule, f"{op.type} must be expanded before it is lowered"
        if op.outputs and not any(tensor.size for tensor in op.outputs):
            results: Placed | Sequence[Placed] = self.compute_whole("Empty", [], 0)
        else:
            results = rule(self, op)
        for tensor, placed in zip(op.outputs, [results] if isinstance(results, Placed) else results, strict=True):
            self.define(tensor, placed)

    # Placing tensors

    def define(self, tensor: Tensor, placed: Placed) -> None:
        self.result.placed[tensor] = placed
        self.result.ipu_of[tensor] = self.ipu
        for buffer in placed.buffers:
            if buffer.use is Use.TEMPORARIES:
                buffer.name, buffer.use = tensor.name, Use.ACTIVATIONS

    def is_placed(self, tensor: Tensor) -> bool:
        return tensor in self.result.placed

    def place(self, tensor: Tensor, prefer: Preference | None = None, minor: int | None = None) -> Placed:
        """Where a tensor lies. If that is still open, it takes the preferred layout, or else a linear one."""
        if not self.is_placed(tensor):
            layout = prefer() if prefer else None
            if tensor.kind is Kind.INTERMEDIATE and tensor.producer:
                self._lower_waiting_views(tensor, layout)
            else:
                self.define(tensor, self._allocate_source(tensor, layout))
            self.result.placed[tensor].minor = minor
        return self.result.placed[tensor]

    def _lower_waiting_views(self, tensor: Tensor, layout: Layout | None) -> None:
        """Carry the consumer's wish back through the views to their source, then lower them."""
        consumer, ipu, views = getattr(self, "op", None), self.ipu, []
        while not self.is_placed(tensor) and tensor.kind is Kind.INTERMEDIATE and (view := tensor.producer):
            pull_back = definition(view).pull_back
            assert pull_back
            layout = None if layout is None else pull_back(view, layout)
            views.append(view)
            tensor = view.inputs[0]
        self.place(tensor, lambda: layout)
        for view in reversed(views):
            self._lower_op(view)
        self.op, self.ipu = consumer or views[0], ipu

    def _allocate_source(self, tensor: Tensor, layout: Layout | None) -> Placed:
        if tensor.kind is Kind.SEED or (tensor.kind is Kind.CONSTANT and tensor.size == 1):
            return Placed(tensor.dtype, self.linear(tensor, rotate=False), (), immediate=tensor)
        layout = self.linear(tensor) if layout is None else layout.without_empty_boxes()
        if tensor.off_chip:
            return Placed(tensor.dtype, layout, ())
        use = Use.ACTIVATIONS if tensor.kind is Kind.STREAM else Use.WEIGHTS
        return self.allocate(tensor.dtype, layout, name=tensor.name, use=use)

    def linear(self, tensor: Tensor, rotate: bool = True) -> Layout:
        """Small tensors each start where the last one ended, or they would all pile up on tile 0."""
        layout = mapping.linear(tensor.shape, tile_bytes(tensor.dtype), self.num_tiles)
        used = int(np.count_nonzero(layout.elements)) if rotate else self.num_tiles
        if 2 * used > self.num_tiles:
            return layout
        first, self._next_free_tile = self._next_free_tile, (self._next_free_tile + used) % self.num_tiles
        return Layout(layout.shape, self.num_tiles, (layout.tile + first) % self.num_tiles, layout.lo, layout.hi)

    def allocate(
        self, dtype: np.dtype, layout: Layout, minor: int | None = None, name: str = "", use: Use = Use.TEMPORARIES
    ) -> Placed:
        return Placed(dtype, layout, (Buffer(name, use, layout.elements, tile_bytes(dtype)),), minor)

    # Steps

    def fetch(self, *wanted: tuple[Placed, Need]) -> list[Placed]:
        """Bring each vertex its operands, in one exchange. If all is already in place, there is none."""
        operands, moves = [], []
        for source, need in wanted:
            if source.immediate or source.layout == need.layout:
                operands.append(source)
            elif flow := traffic(source.layout, need):
                operands.append(self.allocate(source.dtype, need.layout, source.minor, f"{self.op.name}: operand copy"))
                moves.append((source, operands[-1], need, flow))
            else:
                operands.append(self.view([source], need.layout, lambda whole: whole, source.minor))
        if moves:
            sources, copies, needs, flows = zip(*moves, strict=True)
            sizes = tuple(source.element_bytes for source in sources)
            cycles, sent, received, messages = _exchange_cost(flows, needs, sizes, self.device.exchange)
            self.steps.append(
                Exchange(
                    op=self.op,
                    reads=sources,
                    writes=copies,
                    needs=needs,
                    tile_cycles=cycles,
                    sent_bytes=sent,
                    received_bytes=received,
                    messages=messages,
                )
            )
        return operands

    def move(self, source: Placed, layout: Layout) -> Placed:
        return self.fetch((source, Need.exactly(layout)))[0]

    def compute(
        self,
        codelet: str,
        kernel: Callable[..., np.ndarray],
        operands: Sequence[Placed],
        layout: Layout,
        dtype: np.dtype,
        cycles: PerTile,
        minor: int | None = None,
        overwrite: Placed | None = None,
    ) -> Placed:
        """Add a compute set with one vertex for each box of `layout`. Tiles without a box stay idle."""
        if overwrite:
            result = Placed(dtype, layout, overwrite.buffers, minor)
        else:
            result = self.allocate(dtype, layout, minor, f"{self.op.name}: {codelet} result")
        self.steps.append(
            Compute(
                op=self.op,
                reads=operands,
                writes=[result],
                codelet=f"{codelet}<{dtype.name}>",
                kernel=kernel,
                tile_cycles=np.multiply(cycles + self.device.launch_cycles, layout.boxes > 0, dtype=np.float32),
                in_place=overwrite is not None,
            )
        )
        return result

    def compute_whole(self, codelet: str, operands: Sequence[Placed], cycles: PerTile | float) -> list[Placed]:
        """Charge `cycles` for the current op, whose results come from its whole-tensor kernel."""
        results = [self.allocate(tensor.dtype, self.linear(tensor)) for tensor in self.op.outputs]
        cycles = np.broadcast_to(cycles, self.num_tiles)
        self.steps.append(WholeCompute(op=self.op, reads=operands, writes=results, codelet=codelet, tile_cycles=cycles))
        return results

    def view(
        self, sources: Sequence[Placed], layout: Layout, kernel: Callable[..., np.ndarray], minor: int | None
    ) -> Placed:
        buffers = tuple(dict.fromkeys(buffer for source in sources for buffer in source.buffers))
        result = Placed(sources[0].dtype, layout, buffers, minor)
        self.steps.append(View(op=self.op, reads=sources, writes=[result], kernel=kernel))
        return result

    def regroup(self, source: Placed, minor: int | None) -> Placed:
        """Transpose each tile's share, if the next vertex reads along another axis than the one in memory."""
        if (
            minor is None
            or source.minor in (None, minor)
            or 1 in (source.shape[minor], source.shape[source.minor or 0])
        ):
            return source
        cycles = regroup_cycles(source.layout.elements, source.element_bytes, self.op.phase, self.device)
        return self.compute("Transpose", lambda _, piece: piece, [source], source.layout, source.dtype, cycles, minor)


@lru_cache(maxsize=512)
def _exchange_cost(
    flows: tuple[Traffic, ...], needs: tuple[Need, ...], element_bytes: tuple[int, ...], fabric: Fabric
) -> tuple[PerTile, PerTile, PerTile, PerTile]:
    """Cycles, bytes sent, bytes received and messages."""
    sent = np.sum([flow.sent * size for flow, size in zip(flows, element_bytes, strict=True)], axis=0)
    received = [flow.received * size for flow, size in zip(flows, element_bytes, strict=True)]
    receiving = [receive_cycles(part, need.shares_bus, fabric) for part, need in zip(received, needs, strict=True)]
    cycles = exchange_cycles(sent, np.sum(receiving, axis=0), fabric)
    return cycles, sent, np.sum(received, axis=0), np.sum([flow.messages for flow in flows], axis=0)
