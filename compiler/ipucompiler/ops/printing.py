"""Ops for debugging on the device: printing a tensor, and stopping the run."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ipucompiler.builder import Builder
from ipucompiler.costs.vertices import copy_cycles
from ipucompiler.errors import Error, printable
from ipucompiler.formats import tile_bytes
from ipucompiler.graph import Op, Tensor
from ipucompiler.lowering import Lowering
from ipucompiler.ops.registry import OpDefinition, like_input, register
from ipucompiler.program import Placed

AUTOMATIC, FIXED, SCIENTIFIC, UNFORMATTED = range(4)
_SMALLEST_FIXED = 1e-4


@dataclass(frozen=True)
class PrintFormat:
    """A threshold, width or digit count of zero turns off summarising, wrapping or alignment."""

    title: str
    summarise_threshold: int = 1000
    edge_items: int = 3
    line_width: int = 75
    digits: int = 8
    float_format: int = AUTOMATIC
    separator: str = " "
    open_bracket: str = "["
    close_bracket: str = "]"

    def render(self, values: np.ndarray) -> str:
        values = values.astype(np.uint8) if values.dtype.kind == "b" else values
        threshold = self.summarise_threshold or sys.maxsize
        shown = self._edges(values) if values.size > threshold else values
        spell = self._speller(shown)
        width = max((len(spell(value)) for value in shown.flat), default=0) if self.digits else 0
        heading = f"{printable(self.title)}: "
        text = np.array2string(
            values,
            max_line_width=self.line_width or sys.maxsize,
            threshold=threshold,
            edgeitems=self.edge_items,
            separator=self.separator,
            prefix=heading,
            formatter={"all": lambda value: spell(value).rjust(width)},
        )
        return heading + text.translate(str.maketrans({"[": self.open_bracket, "]": self.close_bracket}))

    def _edges(self, values: np.ndarray) -> np.ndarray:
        for axis, size in enumerate(values.shape):
            values = np.delete(values, slice(self.edge_items, max(size - self.edge_items, 0)), axis)
        return values

    def _speller(self, shown: np.ndarray) -> Callable[[object], str]:
        """`digits` counts those on both sides of the point, in the largest value."""
        if shown.dtype.kind != "f":
            return str
        if not self.digits or self.float_format == UNFORMATTED:
            return f"{{:.{self.digits or 6}g}}".format
        sizes = np.abs(shown[np.isfinite(shown) & (shown != 0)])
        whole_digits = len(str(int(sizes.max(initial=0))))
        out_of_reach = whole_digits > self.digits or sizes.min(initial=1) < _SMALLEST_FIXED
        if self.float_format == SCIENTIFIC or (self.float_format == AUTOMATIC and out_of_reach):
            return f"{{:.{self.digits - 1}e}}".format
        return f"{{:.{max(self.digits - whole_digits, 0)}f}}".format


def _print(op: Op, x: np.ndarray) -> np.ndarray:
    print(op.attrs["format"].render(np.asarray(x)), file=sys.stderr)
    return x


def _print_gradient(builder: Builder, op: Op, gradient: Tensor, _: int) -> Tensor:
    if op.attrs["gradient_title"] is None:
        return gradient
    layout = replace(op.attrs["format"], title=op.attrs["gradient_title"])
    return builder.op("PrintTensor", gradient, format=layout, gradient_title=None)


def _abort(op: Op, condition: np.ndarray) -> np.ndarray:
    if condition.any():
        raise Error(f"{op.origin} aborted the run.")
    return condition


def _lower_copy(lowering: Lowering, op: Op) -> list[Placed]:
    x = op.inputs[0]
    source = lowering.place(x)
    return lowering.compute_whole(op.type, [source], copy_cycles(source.layout.elements, tile_bytes(x.dtype)))


# Both return a copy of their input. Abort stops the run if any element of it is not zero.
register(
    "PrintTensor",
    OpDefinition(like_input, _print, _lower_copy, gradient=_print_gradient, is_exact=True, has_effect=True),
)
register("Abort", OpDefinition(like_input, _abort, _lower_copy, is_exact=True, has_effect=True))
