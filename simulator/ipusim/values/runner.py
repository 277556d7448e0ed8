"""The loops of a run: micro-batches, replicas and weight updates."""

from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from itertools import product
from typing import Any

import numpy as np

from ipucompiler import host_memory
from ipucompiler.arithmetic import Arithmetic, from_host
from ipucompiler.graph import Kind, Op, Tensor
from ipucompiler.ops.collectives import COLLECTIVES, across_replicas
from ipucompiler.program import Program
from ipusim.values import feeds
from ipusim.values.tile_exact import TileMachine
from ipusim.values.variables import Variables
from ipusim.values.whole import ReadSource, WholeMachine, last_reads

Machine = WholeMachine | TileMachine
Assigned = dict[str, list[np.ndarray]]
"""The new value of a variable on each replica."""


class Runner:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.variables = Variables(program.graph.variables, program.options.replicas)
        self.seed = program.options.seed
        self.micro_batches_run = 0
        self._constants: dict[Tensor, np.ndarray] = {}

    def run(self, inputs: Mapping[str, Any], tile_exact: bool) -> dict[str, np.ndarray]:
        """Variables change only if the whole run succeeds. A pipeline's order changes no value, so it is not kept."""
        graph, options = self.program.graph, self.program.options
        streams, leading = feeds.micro_batches(inputs, graph.inputs, options.micro_batches, options.replicas)
        self._check_host_memory(tile_exact)
        host_memory.keep_freed_pages()
        outputs = {
            name: np.empty((options.micro_batches, options.replicas, *tensor.shape), tensor.host_dtype)
            for name, tensor in graph.outputs.items()
        }
        micro_batch, update = graph.sections()
        assigned: Assigned = {}

        def run_section(ops: list[Op], index: int) -> list[Machine]:
            fed = {name: array[index] for name, array in streams.items()}
            count, before = self.micro_batches_run + index, dict(assigned)
            machines = [self._machine(fed, before, count, replica, tile_exact) for replica in range(options.replicas)]
            _run_in_step(machines, ops)
            for op in (op for op in ops if op.type == "Assign"):
                assigned[op.inputs[0].name] = [machine.read(op.output) for machine in machines]
            return machines

        with np.errstate(all="ignore"):
            for index in range(options.micro_batches):
                machines = run_section(micro_batch, index)
                for (name, tensor), replica in product(graph.outputs.items(), range(options.replicas)):
                    outputs[name][index, replica] = machines[replica].read(tensor)
                machines.clear()
                if update and (index + 1) % options.micro_batches_per_update == 0:
                    run_section(update, index)
        self.variables.held |= assigned
        self.micro_batches_run += options.micro_batches
        return {name: array.reshape(leading + array.shape[2:]) for name, array in outputs.items()}

    @cached_property
    def _dropped(self) -> dict[Op, list[Tensor]]:
        return last_reads(self.program.graph)

    def _machine(
        self, fed: Mapping[str, np.ndarray], assigned: Assigned, count: int, replica: int, tile_exact: bool
    ) -> Machine:
        options, shared_seed = self.program.options, [*divmod(self.seed, 2**32), count % 2**32]
        seed = np.array([*shared_seed, replica], np.uint32)
        readers: dict[Kind, ReadSource] = {
            Kind.CONSTANT: self._constant,
            Kind.VARIABLE: lambda x: (assigned.get(x.name) or self.variables.current(x.name))[replica],
            Kind.STREAM: cache(lambda x: from_host(fed[x.name][replica], x.dtype)),
            Kind.SEED: lambda x: seed,
        }
        # Replicas round alike, or their weights would drift apart.
        generator = np.random.default_rng(shared_seed) if options.stochastic_rounding else None
        arithmetic = Arithmetic(generator, checks=options.float_checks)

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


def _run_in_step(machines: Sequence[Machine], ops: Sequence[Op]) -> None:
    for op in ops:
        if op.type in COLLECTIVES and len(machines) > 1:
            results = across_replicas(op, [machine.read(op.inputs[0]) for machine in machines])
            for machine, result in zip(machines, results, strict=True):
                machine.execute(op, [result])
        else:
            for machine in machines:
                machine.execute(op)
