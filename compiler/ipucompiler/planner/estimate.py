"""The cycles and temporary bytes of many candidate splits at once. It mirrors `steps`, for the busiest tile."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from ipucompiler.costs import vertices
from ipucompiler.costs.exchange import exchange_cycles, receive_cycles
from ipucompiler.planner.methods import Method, Work, is_rearranged, product, unrolled_elements
from ipucompiler.planner.plan import Serial
from ipucompiler.planner.problem import Problem
from ipucompiler.target import Device
from ipucompiler.tiles.mapping import MIN_TILE_BYTES


@dataclass
class Candidates:
    problem: Problem
    device: Device
    method: Method
    splits: Mapping[str, np.ndarray]
    serial: Serial
    passes: np.ndarray

    @cached_property
    def work(self) -> Work:
        """The largest share of one pass."""
        sizes = {dim: np.asarray(float(size)) for dim, size in self.problem.sizes.items()}
        for dim, parts in self.splits.items():
            grain, parts = self.method.grain(dim), parts * self.passes if dim == self.serial.dim else parts
            sizes[dim] = np.minimum(np.ceil(np.ceil(sizes[dim] / grain) / parts) * grain, sizes[dim])
        for axis, window in enumerate(self.problem.windows):
            span = window.span(sizes[f"field{axis}"], sizes[f"tap{axis}"])
            sizes[f"input{axis}"] = np.minimum(np.ceil(span / window.input_dilation), window.inputs)
        return Work(self.problem, sizes)

    @cached_property
    def padded(self) -> Work:
        return self.method.pad(self.work)

    @cached_property
    def depth(self) -> np.ndarray:
        return product(self.splits[dim] for dim in self.problem.summed_dims)

    @cached_property
    def replicas(self) -> dict[str, np.ndarray]:
        return {
            name: product(self.splits[dim] for dim in self.problem.replica_dims(name)) for name in self.problem.axes
        }

    @cached_property
    def shares(self) -> list[np.ndarray]:
        """The results that a tile is left with, if each axis in turn is the one shared out for the reduction."""
        partials, shares = self.work.elements("result"), []
        for axis in self.problem.axes["result"]:
            length = self.work.count(axis)
            shares.append(partials if self.serial.dim in axis else partials / length * np.ceil(length / self.depth))
        return shares

    @cached_property
    def results(self) -> np.ndarray:
        return reduce(np.minimum, self.shares)

    @cached_property
    def cycles(self) -> np.ndarray:
        problem, launch = self.problem, self.device.launch_cycles
        once, each = self._operand_exchanges()
        each = each + launch + vertex_cycles(self.method, self.work, self.serial, self.replicas) + self._reduction[0]
        cast = launch + vertices.cast_cycles(self.results, problem.partial_bytes, problem.result_bytes)
        cast *= problem.partial_bytes != problem.result_bytes
        if self.serial.dim == "in":
            accumulate = launch + vertices.accumulate_cycles(self.results, problem.partial_bytes)
            once = once + cast + (self.passes - 1) * accumulate
        else:
            # A reduction casts as it goes.
            each = each + cast * (self.depth == 1)
            if self.serial.dim:
                each = each + launch + vertices.dynamic_slice_cycles(self.results, problem.result_bytes)
        return np.ceil(once + self.passes * each)

    @cached_property
    def temp_bytes(self) -> np.ndarray:
        problem = self.problem
        operands = {"x": self.padded.elements("x") * problem.x_bytes, "w": self.padded.elements("w") * problem.w_bytes}
        if problem.kind == "gather":
            # A table that no other tile needs is read where it lies.
            operands["w"] = operands["w"] * (self.replicas["w"] > 1)
        throughout = operands.pop(self._hoisted) if self._hoisted else 0
        if self.serial.dim == "in":
            throughout = throughout + self.results * problem.partial_bytes
        multiplying = sum(operands.values()) + scratch_bytes(self.method, self.padded)
        partials = self.padded.elements("result") * problem.partial_bytes
        return np.ceil(throughout + partials + np.maximum(multiplying, self._reduction[1]))

    @property
    def _hoisted(self) -> str | None:
        return hoisted_operand(self.problem, self.serial)

    def _operand_exchanges(self) -> tuple[np.ndarray | int, np.ndarray]:
        """Before the passes, and in each. Operands are taken to be spread over the tiles that read them."""
        problem, sent, receiving = self.problem, {}, {}
        for name, element_bytes in ("x", problem.x_bytes), ("w", problem.w_bytes):
            needed = own = self.work.elements(name) * element_bytes
            for axis, window in enumerate(problem.windows if name == "x" else ()):
                core = np.ceil(window.inputs / self.splits[f"field{axis}"])
                own = own * np.minimum(core / self.work[f"input{axis}"], 1)
            replicas = self.replicas[name]
            own = own / replicas
            # Neighbours share the streamed operand, or the other one if no two tiles stream the same data.
            streamed = "w" if self.method.swapped else "x"
            shares_bus = (np.floor(replicas / 2) * 2 == replicas) & (name == streamed or self.replicas[streamed] == 1)
            receiving[name] = receive_cycles(needed - own, shares_bus, self.device.exchange)
            sent[name] = own * (replicas > 1)

        def exchange(names: str) -> np.ndarray:
            sending, busy = (np.asarray(sum(side[name] for name in names)) for side in (sent, receiving))
            return self._superstep(sending, busy) * (busy > 0)

        if self._hoisted:
            return exchange(self._hoisted), exchange("xw".replace(self._hoisted, ""))
        return 0, exchange("xw")

    @cached_property
    def _reduction(self) -> tuple[np.ndarray, np.ndarray]:
        """The cycles of all stages, and the bytes that the first one receives."""
        partial_bytes, depth = self.problem.partial_bytes, self.depth
        held = self.work.elements("result")
        cycles = self._stage(held - held / depth, self.results, depth, depth - 1) * (depth > 1)
        received = self.results * depth * (depth > 1)
        # Deep reductions spread each stage evenly over the chip.
        deep = np.flatnonzero(vertices.reduction_stages(depth) > 1)
        total = float(product(np.array(self.problem.sizes[dim]) for dim in self.problem.dims_of("result")))
        cycles[deep], received[deep] = 0, 0
        held, depth = held[deep], depth[deep]
        while len(deep):
            fan_in = vertices.stage_fan_in(depth, vertices.reduction_stages(depth))
            depth = np.ceil(depth / fan_in)
            fewest = np.minimum(total * depth, np.ceil(MIN_TILE_BYTES / partial_bytes / fan_in))
            outputs = np.maximum(np.ceil(total * depth / self.device.tiles_per_ipu), fewest)
            cycles[deep] += self._stage(held, outputs, fan_in, fan_in)
            received[deep] = np.maximum(received[deep], outputs * fan_in)
            deep, held, depth = (array[depth > 1] for array in (deep, outputs, depth))
        return cycles, received * partial_bytes

    def _stage(self, sent: np.ndarray, outputs: np.ndarray, fan_in: np.ndarray, senders: np.ndarray) -> np.ndarray:
        partial_bytes = self.problem.partial_bytes
        receiving = receive_cycles(outputs * senders * partial_bytes, False, self.device.exchange)
        combine = vertices.combine_cycles(outputs, fan_in, partial_bytes, self.device.workers)
        return self._superstep(sent * partial_bytes, receiving) + self.device.launch_cycles + combine

    def _superstep(self, sent_bytes: np.ndarray, receiving_cycles: np.ndarray) -> np.ndarray:
        fabric = self.device.exchange
        return fabric.sync_cycles + exchange_cycles(sent_bytes, receiving_cycles, fabric)


def hoisted_operand(problem: Problem, serial: Serial) -> str | None:
    return next(name for name in "xw" if serial.dim not in problem.dims_of(name)) if serial.hoisted else None


def scratch_bytes(method: Method, padded: Work) -> np.ndarray:
    """The copy that a tile unrolls its windows into."""
    return unrolled_elements(padded) * padded.problem.x_bytes * method.unrolled


def vertex_cycles(method: Method, work: Work, serial: Serial, replicas: Mapping[str, np.ndarray]) -> np.ndarray:
    """One pass of the method, with the slicing and rearranging of this tile's own share of each tensor."""
    problem, cycles = work.problem, method.cycles(method.pad(work))
    for name, element_bytes in ("x", problem.x_bytes), ("w", problem.w_bytes):
        if serial.dim in problem.dims_of(name):
            cycles = cycles + vertices.dynamic_slice_cycles(work.elements(name) / replicas[name], element_bytes)
        if is_rearranged(problem, method):
            cycles = cycles + vertices.rearrange_cycles(work.elements(name) / replicas[name], element_bytes)
    if is_rearranged(problem, method):
        cycles = cycles + vertices.rearrange_cycles(work.elements("result") / replicas["result"], problem.result_bytes)
    return cycles
