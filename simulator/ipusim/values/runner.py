"""The loops of a run: micro-batches, replicas and weight updates."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from ipucompiler import host_memory
from ipucompiler.arithmetic import Arithmetic
from ipucompiler.formats import held_as
from ipucompiler.graph import Kind, Op, Phase, Tensor
from ipucompiler.program import Program
from ipusim.values import feeds
from ipusim.values.tile_exact import TileMachine
from ipusim.values.variables import Variables
from ipusim.values.whole import ReadSource, WholeMachine, last_reads

Machine = WholeMachine | TileMachine


class Runner:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.variables = Variables(program.graph.variables)
        self.seed = program.options.seed
        self.micro_batches_run = 0
        self._constants: dict[Tensor, np.ndarray] = {}

    def run(self, inputs: Mapping[str, Any], tile_exact: bool) -> dict[str, np.ndarray]:
        """Variables change only if the whole run succeeds."""
        graph, options = self.program.graph, self.program.options
        streams, leading = feeds.micro_batches(inputs, graph.inputs, options.micro_batches, options.replicas)
        self._check_host_memory(tile_exact)
        outputs = {
            name: np.empty((options.micro_batches, options.replicas, *tensor.shape), tensor.dtype)
            for name, tensor in graph.outputs.items()
        }
        assigned: dict[str, np.ndarray] = {}
        with np.errstate(all="ignore"):
            for index in range(options.micro_batches):
                fed = {name: array[index, 0] for name, array in streams.items()}
                machine = self._machine(fed, assigned, self.micro_batches_run + index, tile_exact)
                self._run_section(machine, self._sections[0])
                for name, tensor in graph.outputs.items():
                    outputs[name][index, 0] = machine.read(tensor)
                assigned = assigned | self._assignments(machine, self._sections[0])
                if (index + 1) % options.accumulate == 0 and self._sections[1]:
                    machine = self._machine({}, assigned, self.micro_batches_run + index, tile_exact)
                    self._run_section(machine, self._sections[1])
                    assigned = assigned | self._assignments(machine, self._sections[1])
        self.variables.held |= assigned
        self.micro_batches_run += options.micro_batches
        return {name: array.reshape(leading + array.shape[2:]) for name, array in outputs.items()}

    @cached_property
    def _sections(self) -> list[list[Op]]:
        """The ops of a micro-batch, and those of an update."""
        return [
            [op for op in self.program.graph.ops if (op.phase is Phase.UPDATE) == update] for update in (False, True)
        ]

    @cached_property
    def _dropped(self) -> dict[Op, list[Tensor]]:
        return last_reads(self.program.graph)

    def _run_section(self, machine: Machine, ops: list[Op]) -> None:
        for op in ops:
            machine.execute(op)

    def _assignments(self, machine: Machine, ops: list[Op]) -> dict[str, np.ndarray]:
        return {op.inputs[0].name: machine.read(op.output) for op in ops if op.type == "Assign"}

    def _machine(
        self, fed: Mapping[str, np.ndarray], assigned: Mapping[str, np.ndarray], count: int, tile_exact: bool
    ) -> Machine:
        seed = np.array([*divmod(self.seed, 2**32), count % 2**32, 0], np.uint32)
        readers: dict[Kind, ReadSource] = {
            Kind.CONSTANT: self._constant,
            Kind.VARIABLE: lambda x: assigned[x.name] if x.name in assigned else self.variables.current(x.name),
            # A copy, since a variable may come to hold it.
            Kind.STREAM: lambda x: np.array(fed[x.name], held_as(x.dtype), order="C"),
            Kind.SEED: lambda x: seed,
        }
        arithmetic = Arithmetic(np.random.default_rng(seed) if self.program.options.stochastic_rounding else None)

        def read_source(tensor: Tensor) -> np.ndarray:
            return readers[tensor.kind](tensor)

        if tile_exact:
            return TileMachine(read_source, arithmetic, self.program)
        return WholeMachine(read_source, arithmetic, self._dropped)

    def _constant(self, tensor: Tensor) -> np.ndarray:
        if tensor not in self._constants:
            assert tensor.load
            value = tensor.load()
            # BLAS takes a transposed matrix as it is, but not a broadcast one.
            self._constants[tensor] = np.array(value) if 0 in value.strides else value
        return self._constants[tensor]

    def _check_host_memory(self, tile_exact: bool) -> None:
        graph, options = self.program.graph, self.program.options
        outputs = sum(map(host_memory.host_bytes, graph.outputs.values())) * options.micro_batches * options.replicas
        weights = {x for op in graph.all_ops() for x in op.inputs if x.load}
        unloaded = sum(
            host_memory.host_bytes(x) for x in weights if x not in self._constants and x.name not in self.variables.held
        )
        working = self._peak_live_bytes
        if tile_exact:
            working += 2 * sum(int(memory.peak_bytes.sum()) for memory in self.program.memory)
        host_memory.require_bytes(outputs + unloaded + working * options.replicas, "computing the values")

    @cached_property
    def _peak_live_bytes(self) -> int:
        """Kernels make a temporary or so of their result's size."""
        live = peak = 0
        for op in self.program.graph.ops:
            made = sum(map(host_memory.host_bytes, op.outputs))
            peak = max(peak, live + 2 * made)
            live += made - sum(map(host_memory.host_bytes, self._dropped[op]))
        return peak
