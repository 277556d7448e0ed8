"""Records a real tile-exact run, one snapshot for each step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any, Protocol, overload

import numpy as np

from ipucompiler import graph as ir
from ipucompiler import host_memory
from ipucompiler.errors import Error
from ipucompiler.formats import is_float
from ipucompiler.program import Exchange, Phase, Program, Step, Transfer, walk
from ipucompiler.target import Device
from ipusim.files import write_text
from ipusim.profile import Profile
from ipusim.profiler import row_name
from ipusim.values.tile_exact import OBSERVER, TileMachine
from ipusim.watch.names import Names
from ipusim.watch.snapshots import Delivery, Holding, Kind, Snapshot

MOST_STEPS = 5_000


class Runnable(Protocol):
    """A compiled model, or a compiled tile program."""

    device: Device

    @property
    def program(self) -> Program: ...

    def profile(self) -> Profile: ...

    def run(self, inputs: Mapping[str, Any] | None = None, *, tile_exact: bool = False) -> dict[str, np.ndarray]: ...


@dataclass(repr=False)
class Recording(Sequence[Snapshot]):
    """The steps of the first micro-batch on the first replica, and of the first weight update."""

    steps: list[Snapshot]
    outputs: dict[str, np.ndarray]
    profile: Profile

    def __len__(self) -> int:
        return len(self.steps)

    @overload
    def __getitem__(self, index: int) -> Snapshot: ...
    @overload
    def __getitem__(self, index: slice) -> list[Snapshot]: ...
    def __getitem__(self, index: int | slice) -> Snapshot | list[Snapshot]:
        return self.steps[index]

    def __repr__(self) -> str:
        return "\n".join(f"{number} {step}" for number, step in enumerate(self))

    def save_html(self, path: str | PathLike[str]) -> None:
        """Write a page, complete in itself, that steps through the run."""
        from ipusim.watch.page import page

        write_text(path, page(self.steps, self.profile.data))


def record(executable: Runnable, inputs: Mapping[str, Any] | None = None) -> Recording:
    """Run tile by tile, and keep every step. Without `inputs`, floats are drawn at random and the rest are zero."""
    recorder = _Recorder()
    token = OBSERVER.set(recorder.observe)
    try:
        outputs = executable.run(_made_up(executable.program) if inputs is None else inputs, tile_exact=True)
    finally:
        OBSERVER.reset(token)
    return Recording(recorder.steps, outputs, executable.profile())


def _made_up(program: Program) -> dict[str, np.ndarray]:
    count, rng = program.options.micro_batches * program.options.replicas, np.random.default_rng(program.options.seed)
    inputs = program.graph.inputs
    host_memory.require_bytes(3 * count * sum(map(host_memory.host_bytes, inputs.values())), "making up the inputs")
    return {
        name: (rng.standard_normal if is_float(x.dtype) else np.zeros)((count,) * (count > 1) + x.shape).astype(
            x.host_dtype
        )
        for name, x in inputs.items()
    }


class _Recorder:
    names: Names

    def __init__(self) -> None:
        self.steps: list[Snapshot] = []
        self.program: Program | None = None
        self.followed: dict[bool, TileMachine] = {}
        """The first machine to run a micro-batch, and the first to run an update."""

    def observe(self, machine: TileMachine, step: Step | None) -> None:
        if machine.program is not self.program:
            # A model whose shapes follow its inputs is compiled again, and starts afresh.
            self.steps, self.program, self.followed = [], machine.program, {}
            self.names = Names(self.program)
            written = (x for tree in self.program.trees for step, _ in walk(tree) for x in step.writes)
            host_memory.require_bytes(8 * sum(int(x.layout.volumes.sum()) for x in written), "keeping every step")
        is_update = bool(step and step.op and step.op.phase is ir.Phase.UPDATE)
        if self.followed.setdefault(is_update, machine) is not machine:
            return
        if isinstance(step, Phase):
            self.names.note_writes(step)
        if step is None:
            self._add(machine, "start", Step())
        elif isinstance(step, Transfer):
            self._add(machine, "transfer", step)
        elif isinstance(step, Exchange):
            self._add_exchange(machine, step)
        elif isinstance(step, Phase) and step.cycles:
            self._add(machine, "compute", step)
        elif isinstance(step, Phase) and step.op and not step.op.bodies:
            # It takes no time, as when an exchange has written straight into its destination.
            self.steps[-1].holdings = self._holdings(machine)

    def _add_exchange(self, machine: TileMachine, step: Exchange) -> None:
        snapshot, fabric = self._add(machine, "exchange", step), machine.program.device.exchange
        snapshot.cycles += fabric.sync_cycles
        snapshot.tile_cycles = snapshot.tile_cycles * (step.sent_bytes + step.received_bytes > 0)
        snapshot.deliveries = [
            Delivery(self.names.of(source), source.layout, need.layout, source.element_bytes)
            for source, need in zip(step.reads, step.needs, strict=True)
        ]

    def _add(self, machine: TileMachine, kind: Kind, step: Step) -> Snapshot:
        if len(self.steps) > MOST_STEPS:
            raise Error(f"the run has more than {MOST_STEPS:,} steps, too many to watch. Try a smaller model or loop.")
        busy = step.tile_cycles if isinstance(step, Phase) else np.zeros(machine.program.device.tiles_per_ipu)
        reads, writes = ({buffer for x in side for buffer in x.buffers} for side in (step.reads, step.writes))
        self.steps.append(
            Snapshot(
                kind,
                op=row_name(step.op) if step.op else "",
                codelet=getattr(step, "codelet", ""),
                ipu=step.op.ipu if step.op else 0,
                cycles=int(np.ceil(busy.max())),
                tile_cycles=np.ceil(busy).astype(np.int64),
                holdings=self._holdings(machine),
                reads=reads,
                writes=writes,
            )
        )
        return self.steps[-1]

    def _holdings(self, machine: TileMachine) -> list[Holding]:
        """Most of memory is as it was at the step before."""
        before = {id(held.contents): held for held in self.steps[-1].holdings} if self.steps else {}
        return [
            before.get(id(contents)) or Holding(self.names.of_buffer(buffer), ipu, buffer, contents)
            for ipu, buffer, contents in machine.holdings()
        ]
