"""What every run of consecutive nodes would cost on an IPU of its own, read off one compilation for a single IPU."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ipucompiler.code_size import code_bytes
from ipucompiler.costs.links import lone_cycles, moving_cycles
from ipucompiler.graph import Kind, Origin, Phase, Tensor
from ipucompiler.program import Buffer, HostCopy, Program, Step, Transfer, Use, walk


@dataclass
class Spans:
    """Entry [i, j] is for blocks i up to j, and is infinite unless i < j. Bytes are those of the fullest tile."""

    cycles: np.ndarray
    least_bytes: np.ndarray
    """If the blocks share all the code that they can."""
    most_bytes: np.ndarray
    saved_bytes: np.ndarray
    """What one micro-batch keeps for its backward pass."""


class Survey:
    def __init__(self, program: Program, node_of: Mapping[Origin, int], num_nodes: int) -> None:
        self.device, [self.memory] = program.device, program.memory
        steps = self.memory.steps
        self.node_at = np.array([node_of.get(step.op.origin, 0) if step.op else -1 for step in steps])
        """The node of each step. Loops and host streams have none."""
        self.users: dict[Buffer, list[int]] = defaultdict(list)
        """The positions of the ops' steps that touch each buffer."""
        for at in np.flatnonzero(self.node_at >= 0).tolist():
            for placed in (*steps[at].reads, *steps[at].writes):
                for buffer in placed.buffers:
                    self.users[buffer].append(at)

        self.node_cycles, self.node_weight_bytes = np.zeros((2, num_nodes))
        for (step, times), node in zip(walk(program.trees[0]), self.node_at, strict=True):
            cycles = lone_cycles(step, self.device, program.options) * times / program.options.micro_batches
            if isinstance(step, HostCopy):
                self._charge_streams(step, cycles)
            else:
                self.node_cycles[node] += cycles
        for buffer, users in self.users.items():
            if buffer.use is Use.WEIGHTS:
                self.node_weight_bytes[self.node_at[users[0]]] += buffer.bytes.sum()
        self.crossing_cycles, self.crossing_tile_bytes = _crossings(program, node_of, num_nodes)
        """What a cut before each node would have to copy. Nothing crosses the start or the end."""

    def _charge_streams(self, step: HostCopy, cycles: float) -> None:
        """An input counts for its first reader, and an output for its last writer."""
        buffers = [b for placed in (*step.reads, *step.writes) for b in placed.buffers if b in self.users]
        total_bytes = max(sum(buffer.bytes.sum() for buffer in buffers), 1)
        for buffer in buffers:
            node = self.node_at[self.users[buffer][0 if step.writes else -1]]
            self.node_cycles[node] += cycles * buffer.bytes.sum() / total_bytes

    def spans(self, starts: Sequence[int]) -> Spans:
        """For the blocks of nodes that begin at these positions."""
        count = len(starts)
        block_at = np.searchsorted(starts, self.node_at, side="right") - 1
        held, saved, passing = self._sort_buffers(block_at, count)
        working, code = self._working_bytes(passing, block_at, count), self._code_bytes(block_at, count)
        cycles, base = np.add.reduceat(self.node_cycles, starts), self.device.code.base_bytes
        spans = Spans(*np.full((4, count + 1, count + 1), np.inf))
        for first in range(count):
            added = np.zeros_like(working)
            for blocks, held_bytes in held.items():
                if blocks[-1] >= first:
                    added[next(block for block in blocks if block >= first)] += held_bytes
            data = added[first:].cumsum(axis=0) + np.maximum.accumulate(working[first:])
            least_code = np.maximum.accumulate(code[first:])
            most_code = np.minimum(base + (code[first:] - base).cumsum(axis=0), self.memory.code_bytes)
            spans.cycles[first, first + 1 :] = cycles[first:].cumsum()
            spans.least_bytes[first, first + 1 :] = (data + least_code).max(axis=1)
            spans.most_bytes[first, first + 1 :] = (data + most_code).max(axis=1)
            spans.saved_bytes[first, first + 1 :] = saved[first:].cumsum(axis=0).max(axis=1)
        return spans

    def _sort_buffers(
        self, block_at: np.ndarray, count: int
    ) -> tuple[dict[tuple[int, ...], np.ndarray], np.ndarray, list[Buffer]]:
        """What blocks hold while others run, by the blocks that need it; the activations in that; and the rest."""
        steps, tiles = self.memory.steps, self.device.tiles_per_ipu
        held: dict[tuple[int, ...], np.ndarray] = defaultdict(lambda: np.zeros(tiles, np.int64))
        saved, passing = np.zeros((count, tiles), np.int64), []
        for buffer, users in self.users.items():
            first, last = (steps[users[end]].op for end in (0, -1))
            assert first and last
            is_saved = buffer.use is not Use.WEIGHTS and (first.phase, last.phase) == (Phase.FORWARD, Phase.BACKWARD)
            if buffer.use is Use.WEIGHTS or is_saved:
                held[tuple(np.unique(block_at[users]).tolist())] += buffer.bytes
            else:
                passing.append(buffer)
            if is_saved:
                saved[block_at[users[-1]]] += buffer.bytes
        return held, saved, passing

    def _working_bytes(self, buffers: Sequence[Buffer], block_at: np.ndarray, count: int) -> np.ndarray:
        """The most that each tile holds of these while each block runs."""
        changes = defaultdict(list)
        for buffer in buffers:
            changes[self.users[buffer][0]].append((buffer, 1))
            changes[self.users[buffer][-1] + 1].append((buffer, -1))
        live, peaks = np.zeros_like(self.memory.code_bytes), np.zeros((count, self.device.tiles_per_ipu), np.int64)
        for at, block in enumerate(block_at.tolist()):
            for buffer, sign in changes.get(at, ()):
                live += buffer.elements * (sign * buffer.element_bytes)
            if block >= 0:
                np.maximum(peaks[block], live, out=peaks[block])
        return peaks

    def _code_bytes(self, block_at: np.ndarray, count: int) -> np.ndarray:
        steps: list[list[Step]] = [[] for _ in range(count + 1)]
        for step, block in zip(self.memory.steps, block_at.tolist(), strict=True):
            steps[block].append(step)
        return np.array([code_bytes(block, self.device) for block in steps[:count]])


def _crossings(program: Program, node_of: Mapping[Origin, int], num_nodes: int) -> np.ndarray:
    users: dict[Tensor, list[int]] = defaultdict(list)
    for op in (op for op in program.graph.ops if op.phase is Phase.FORWARD):
        for tensor in (x for x in (*op.inputs, *op.outputs) if x.kind not in (Kind.CONSTANT, Kind.SEED)):
            users[tensor].append(node_of.get(op.origin, 0))
    changes, device = np.zeros((2, num_nodes + 1), np.int64), program.device
    for tensor, nodes in users.items():
        if min(nodes) < max(nodes) and tensor in program.lowered.placed:
            copy = Transfer.of([program.lowered.placed[tensor]])
            cost = moving_cycles(copy, device.ipu_link.bytes_per_second, device), copy.busiest_tile_bytes
            changes[:, min(nodes) + 1] += cost
            changes[:, max(nodes) + 1] -= cost
    return changes.cumsum(axis=1)
