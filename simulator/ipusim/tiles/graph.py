"""A graph owns tensors and their mapping, and compiles a program over them."""

import math
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from os import PathLike
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ipucompiler import graph as ir
from ipucompiler import limits
from ipucompiler.arithmetic import from_host
from ipucompiler.builder import Builder
from ipucompiler.errors import Error
from ipucompiler.formats import tile_bytes
from ipucompiler.options import Options
from ipucompiler.passes.order import PASSES, REQUIRED
from ipucompiler.pipeline import compile_graph
from ipucompiler.program import Program, Use
from ipucompiler.target import Device
from ipucompiler.tiles import mapping
from ipusim.executable import DoesNotFitWarning
from ipusim.profile import Profile
from ipusim.profiler import profile_program
from ipusim.tiles import programs
from ipusim.tiles.tensors import UNMAPPED, Tensor, Variable, checked_count, checked_tensor, listed
from ipusim.tiles.translation import Translation
from ipusim.values.runner import Runner

MOST_ELEMENTS = 2**30
"""In one tensor. A whole Mk2 holds less than half as many halves."""


class Graph:
    """Tensors on the tiles of one IPU."""

    def __init__(self, device: str | PathLike[str] | Device = "tiny", name: str = "tile program") -> None:
        self.device = device if isinstance(device, Device) else Device.load(device)
        self.name = name
        self.num_tiles = self.device.tiles_per_ipu
        self._variables: dict[str, Variable] = {}
        if self.device.num_ipus > 1:
            raise Error(f"a tile program runs on one IPU, and {self.device.name!r} has {self.device.num_ipus}.")

    def tensor(
        self, name: str, shape: int | Sequence[int], dtype: DTypeLike = np.float32, value: ArrayLike | None = None
    ) -> Tensor:
        """A tensor that is on no tile yet. Each run starts it from `value`, or from zeros, unless it is an input."""
        if not isinstance(name, str) or name in self._variables:
            raise Error(f"each tensor needs a name of its own, and {name!r} is taken or is no text.")
        sizes = shape if isinstance(shape, list | tuple) else [shape]
        shape = tuple(checked_count(size, f"each dimension of {name!r}", 1, MOST_ELEMENTS) for size in sizes)
        if math.prod(shape) > MOST_ELEMENTS or len(shape) > limits.TENSOR_RANK:
            raise Error(f"{name!r} is past the limit of {MOST_ELEMENTS:,} elements in {limits.TENSOR_RANK} dimensions.")
        try:
            dtype = np.dtype(dtype)
            first = None if value is None else np.broadcast_to(np.array(value, dtype), shape)
        except (TypeError, ValueError, OverflowError) as failure:
            raise Error(f"{name!r} of shape {list(shape)} cannot take that type or value: {failure}") from None
        if dtype.kind not in "biuf":
            raise Error(f"{name!r} cannot be of type {dtype}: a tile holds floats, integers and booleans.")
        self._variables[name] = Variable(name, shape, dtype, first)
        return Tensor.whole(self._variables[name])

    def map(self, tensor: Tensor, tile: int) -> None:
        """Put a tensor, or a slice of one, on a tile."""
        owners = checked_tensor(tensor, "what is mapped").of(self._own(tensor).owners)
        tile = checked_count(tile, f"the tile of {tensor}", 0, self.num_tiles - 1)
        if (taken := owners != UNMAPPED).any():
            element = tensor.element(taken)
            raise Error(
                f"{element} is already on tile {element.tiles}. An element has exactly one home. For a second tile to"
                " have it too, map another tensor there and Copy it across."
            )
        if any(kept.step != 1 and len(kept) > 1 for kept in tensor.ranges):
            raise Error(f"{tensor} has a stride, and only blocks can be mapped. Map its rows one at a time.")
        if tensor.size:
            owners[...] = tile
            tensor.variable.boxes.append((tile, tuple(range(kept[0], kept[-1] + 1) for kept in tensor.ranges)))

    def spread(self, tensor: Tensor, axis: int | None = None) -> Tensor:
        """Map a tensor over the tiles in order: in equal blocks along `axis`, or else as the compiler would."""
        shape = checked_tensor(tensor, "what is spread").shape
        if axis is None:
            layout = mapping.linear(shape, tile_bytes(tensor.dtype), self.num_tiles)
        else:
            axis = checked_count(axis, f"the axis of {tensor}", -len(shape), len(shape) - 1) % len(shape)
            splits = tuple(min(size, self.num_tiles) if at == axis else 1 for at, size in enumerate(shape))
            layout = mapping.grid(shape, splits, self.num_tiles)
        for box, tile in enumerate(layout.tile):
            self.map(tensor[layout.region(box)], tile)
        return tensor

    def _own(self, tensor: Tensor) -> Variable:
        if self._variables.get(tensor.variable.name) is not tensor.variable:
            raise Error(f"the tensor {tensor.variable.name!r} belongs to another graph.")
        return tensor.variable

    def _streamed(self, tensors: Sequence[Tensor] | Tensor, what: str) -> list[Variable]:
        tensors = listed(tensors, f"each {what}")
        for tensor in tensors:
            if tensor.index != Tensor.whole(tensor.variable).index:
                raise Error(f"the {what} {tensor} is a slice. Stream a whole tensor, and Copy the slice.")
        return [self._own(tensor) for tensor in tensors]

    def compile(
        self,
        program: programs.Program,
        inputs: Sequence[Tensor] | Tensor = (),
        outputs: Sequence[Tensor] | Tensor = (),
        host_io: bool = True,
    ) -> "Executable":
        """The host streams `inputs` in before the program, and `outputs` out after it."""
        builder, fed = Builder(ir.Graph(self.name)), self._streamed(inputs, "input")
        builder.origin = ir.Origin("tile mapping", "Map")
        first = {variable: self._place(builder, variable, variable in fed) for variable in self._variables.values()}
        translation = Translation(builder, first, self.num_tiles)
        translation.add(program)
        builder.graph.outputs = {x.name: translation.current[x] for x in self._streamed(outputs, "output")}
        # What is written by hand runs as it was written.
        options = Options(host_io=host_io, disable_passes=tuple(name for name in PASSES if name not in REQUIRED))
        return Executable(compile_graph(builder.graph, self.device, options))

    def _place(self, builder: Builder, variable: Variable, is_input: bool) -> ir.Tensor:
        name, shape, dtype = variable.name, variable.shape, variable.dtype
        if is_input:
            source = builder.graph.inputs[name] = builder.tensor(name, shape, dtype, kind=ir.Kind.STREAM)
        else:
            source = builder.variable(name, shape, dtype)
            if variable.value is not None:
                source.load = partial(from_host, variable.value, dtype)
        use = Use.ACTIVATIONS if is_input or variable.value is None else Use.WEIGHTS
        placed = builder.op("Map", source, home=variable.home(self.num_tiles), use=use)
        placed.name = name
        return placed


class Executable:
    """A compiled tile program. It profiles, runs and is watched as a compiled model is."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.device = program.device
        self.inputs: Mapping[str, ir.Tensor] = program.graph.inputs
        self._runner = Runner(program)

    def profile(self) -> Profile:
        return self._profile

    @cached_property
    def _profile(self) -> Profile:
        return profile_program(self.program, self.program.graph.name)

    def run(self, inputs: Mapping[str, Any] | None = None, *, tile_exact: bool = False) -> dict[str, np.ndarray]:
        if not (self.program.fits or self._runner.micro_batches_run):
            warnings.warn(self.profile().diagnosis(), DoesNotFitWarning, stacklevel=2)
        return self._runner.run({} if inputs is None else inputs, tile_exact)
