"""One description for every op that sums products over a shared dimension.

A matmul is a convolution with no windows. A gather is a matmul whose left operand is one-hot and kept as indices.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from ipucompiler.formats import Format
from ipucompiler.tiles.windows import Window

Axis = tuple[str, ...]
"""The dimensions that a tensor's axis runs over, outermost first."""


@dataclass(frozen=True)
class Problem:
    kind: Literal["matmul", "conv", "gather", "scatter"]
    groups: int
    batch: int
    in_channels: int
    out_channels: int
    inputs: Format
    partials: Format
    x_bytes: int
    w_bytes: int
    partial_bytes: int
    result_bytes: int
    windows: tuple[Window, ...] = ()

    @cached_property
    def sizes(self) -> dict[str, int]:
        sizes = {"group": self.groups, "batch": self.batch, "out": self.out_channels, "in": self.in_channels}
        for axis, window in enumerate(self.windows):
            sizes |= {f"field{axis}": window.outputs, f"tap{axis}": window.taps, f"input{axis}": window.inputs}
        return sizes

    def per_window(self, prefix: str) -> list[str]:
        return [f"{prefix}{axis}" for axis in range(len(self.windows))]

    @cached_property
    def position_dims(self) -> list[str]:
        return ["batch", *self.per_window("field")]

    @cached_property
    def summed_dims(self) -> list[str]:
        """Splitting these leaves partial sums. Only the outermost kernel dimension can be split."""
        return ["in", *self.per_window("tap")[:1]]

    @cached_property
    def split_dims(self) -> list[str]:
        return ["group", *self.summed_dims, *self.position_dims, "out"]

    @cached_property
    def axes(self) -> dict[str, list[Axis]]:
        """The axes of the operands `x` and `w`, and of the `result`."""
        names = {
            "matmul": (["group", "batch", "in"], ["group", "in", "out"], ["group", "batch", "out"]),
            "gather": (["batch"], ["in", "out"], ["batch", "out"]),
            "scatter": (["in"], ["in", "out"], ["batch", "out"]),
            "conv": (
                ["batch", "group in", *self.per_window("input")],
                ["group out", "in", *self.per_window("tap")],
                ["batch", "group out", *self.per_window("field")],
            ),
        }[self.kind]
        return {
            tensor: [tuple(axis.split()) for axis in axes]
            for tensor, axes in zip(("x", "w", "result"), names, strict=True)
        }

    def dims_of(self, tensor: str) -> list[str]:
        return [dim for axis in self.axes[tensor] for dim in axis]

    def replica_dims(self, operand: str) -> list[str]:
        """Tiles that differ only in these dimensions read the same part of the operand."""
        own = [dim.replace("input", "field") for dim in self.dims_of(operand)]
        return [dim for dim in self.split_dims if dim not in own]

    @property
    def is_lookup(self) -> bool:
        return self.kind in ("gather", "scatter")

    @cached_property
    def taps(self) -> int:
        return math.prod(window.taps for window in self.windows)

    @cached_property
    def macs(self) -> int:
        if self.is_lookup:
            return 0
        field = math.prod(window.outputs_per_tap(np.array(window.outputs)).item() for window in self.windows)
        return int(self.groups * self.batch * self.out_channels * self.in_channels * self.taps * field)
