"""The ways in which a tile can do its share of a problem."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ipucompiler.costs import products
from ipucompiler.costs.vertices import copy_cycles
from ipucompiler.formats import VECTOR_BYTES
from ipucompiler.planner.problem import Problem
from ipucompiler.target import Device, MatrixUnit


def product(arrays: Iterable[np.ndarray]) -> np.ndarray:
    return np.asarray(math.prod(arrays))


def round_up(size: np.ndarray, grain: int) -> np.ndarray:
    return size if grain == 1 else np.ceil(size / grain) * grain


@dataclass
class Work:
    """One tile's share in one pass: the size of each dimension, as arrays over tiles or over candidates."""

    problem: Problem
    sizes: Mapping[str, np.ndarray]

    def __getitem__(self, dim: str) -> np.ndarray:
        return self.sizes[dim]

    def count(self, dims: Iterable[str]) -> np.ndarray:
        return product(self.sizes[dim] for dim in dims)

    def elements(self, tensor: str) -> np.ndarray:
        return self.count(self.problem.dims_of(tensor))

    @cached_property
    def positions(self) -> np.ndarray:
        return self.count(self.problem.position_dims)

    @cached_property
    def live_positions(self) -> np.ndarray:
        """Those at which one tap meets a real input. Vertices skip padding, and the zeros of an input dilation."""
        fields = zip(self.problem.windows, self.problem.per_window("field"), strict=True)
        return np.ceil(self["batch"] * product(window.outputs_per_tap(self[dim]) for window, dim in fields))

    @cached_property
    def rows(self) -> np.ndarray:
        return np.minimum(self.count(self.problem.position_dims[:-1]), self.live_positions)

    @cached_property
    def taps(self) -> np.ndarray:
        return self.count(self.problem.per_window("tap"))

    @cached_property
    def kernel_width(self) -> np.ndarray:
        return self.count(self.problem.per_window("tap")[-1:])


@dataclass(frozen=True, eq=False)
class Method:
    name: str
    macs_per_cycle: float
    """An upper bound, with which the search rules a method out."""
    cycles: Callable[[Work], np.ndarray] = field(repr=False)
    grains: Mapping[str, int] = field(default_factory=dict)
    """Dimensions are split in whole grains, and padded to them."""
    swapped: bool = False
    """`w` is streamed through the unit while `x` is held in it."""
    unrolled: bool = False
    """The tile first copies each window of `x` into a row (im2col)."""

    def grain(self, dim: str) -> int:
        return self.grains.get(dim, 1)

    def pad(self, work: Work) -> Work:
        return Work(work.problem, {dim: round_up(size, self.grain(dim)) for dim, size in work.sizes.items()})

    @property
    def held_dim(self) -> str:
        """The result's dimension that the held operand runs over. It varies fastest from tile to tile."""
        return "batch" if self.swapped else "out"


def is_rearranged(problem: Problem, method: Method) -> bool:
    """Tensors are blocked for matmuls to be swapped and for convolutions not to be. The other way costs extra."""
    return method.swapped != (problem.kind != "conv")


def unrolled_elements(work: Work) -> np.ndarray:
    return work["group"] * work.positions * work["in"] * work.taps


def methods(problem: Problem, device: Device) -> Iterator[Method]:
    """Fastest first, for large problems."""
    if problem.is_lookup:
        yield _lookup(problem, device.workers)
        return
    unit = device.matrix_unit.mode(problem.inputs, problem.partials)
    assert unit
    # With few output channels, half of the unit loads its weights sooner.
    narrow = unit.model_copy(update={"out_channels": unit.out_channels // 2})
    can_narrow = unit.out_channels >= 16 and problem.inputs != "quarter"
    for variant in [unit, narrow] if can_narrow else [unit]:
        if problem.taps > 1:
            yield from _matrix_unit_windows(problem, variant, device.workers)
        for swapped in (False, True) if problem.kind == "conv" else (True, False):
            yield _matrix_unit(problem, variant, device.workers, swapped)
    if problem.inputs != "float" and problem.windows and max(problem.in_channels, problem.out_channels) <= 4:
        yield from _small_groups(problem, unit, device.workers)
    yield _dot_products(problem, device.workers, swapped=False)
    if not problem.windows:
        yield _dot_products(problem, device.workers, swapped=True)
    if problem.in_channels == problem.taps == 1:
        yield _outer_product(problem, device.workers)


def _matrix_unit(problem: Problem, unit: MatrixUnit, workers: int, swapped: bool) -> Method:
    unrolled = problem.taps > 1

    def cycles(work: Work) -> np.ndarray:
        positions = work.positions if unrolled else work.live_positions
        streamed, held = (work["out"], positions) if swapped else (positions, work["out"])
        depth = round_up(work["in"] * work.taps, unit.in_channels)
        formats = (problem.inputs, problem.partials)
        held = round_up(held, unit.out_channels)
        multiply = products.matrix_unit_cycles(streamed, depth, held, work["group"], unit, formats, workers)
        # Windows are short runs, which are copied at half the full rate.
        return multiply + copy_cycles(2 * unrolled_elements(work), problem.x_bytes) if unrolled else multiply

    in_grain = unit.in_channels // math.gcd(unit.in_channels, problem.taps)
    grains = {"in": in_grain if problem.in_channels >= in_grain or not unrolled else 1}
    if not (swapped and problem.windows):
        grains["batch" if swapped else "out"] = unit.out_channels
    return Method("matrix unit", unit.macs_per_cycle, cycles, grains, swapped, unrolled)


def _matrix_unit_windows(problem: Problem, unit: MatrixUnit, workers: int) -> Iterator[Method]:
    """With few input channels, the unit takes two or four kernel rows at once."""
    for rows_at_once in 1, 2, 4:
        in_grain = unit.in_channels // rows_at_once

        def cycles(work: Work, rows_at_once: int = rows_at_once, in_grain: int = in_grain) -> np.ndarray:
            kernel_passes = np.ceil(work["tap0"] / rows_at_once) * work.taps / work["tap0"]
            passes = work["group"] * kernel_passes * work["in"] * work["out"] / (in_grain * unit.out_channels)
            return products.matrix_unit_window_cycles(
                work.live_positions, work.rows, passes, work.elements("result"), rows_at_once, unit, workers
            )

        if rows_at_once == 1 or (in_grain and problem.in_channels % (2 * in_grain)):
            yield Method("matrix unit", unit.macs_per_cycle, cycles, {"in": in_grain, "out": unit.out_channels})


def _small_groups(problem: Problem, unit: MatrixUnit, workers: int) -> Iterator[Method]:
    channels = 1 << (max(problem.in_channels, problem.out_channels) - 1).bit_length()
    group_grain = 4 // channels
    stride = problem.windows[-1].stride

    def sliding(work: Work) -> np.ndarray:
        passes = work["group"] / group_grain * np.ceil(work.kernel_width / 4) * work.taps / work.kernel_width
        slots_each = 16 / unit.out_channels
        return products.sliding_window_cycles(work.live_positions * stride, work.rows, passes, slots_each, workers)

    def across_groups(work: Work) -> np.ndarray:
        passes = work["group"] / 4 * work["in"] * work["out"] * work.taps / work.kernel_width
        return products.across_groups_cycles(work.live_positions, work.kernel_width, passes, problem.partials, workers)

    if stride <= 2 and problem.windows[-1].dilation == 1:
        grains = {"group": group_grain, "in": channels, "out": channels}
        yield Method("sliding window", channels * unit.out_channels, sliding, grains)
    yield Method("across groups", 2, across_groups, {"group": 4})


def _dot_products(problem: Problem, workers: int, swapped: bool) -> Method:
    pair = 2 if problem.partials == "half" else 1

    def cycles(work: Work) -> np.ndarray:
        streamed, held = (work["out"], work["batch"]) if swapped else (work.live_positions, work["out"])
        passes = work["group"] * held / pair * work.taps / work.kernel_width
        formats = (problem.inputs, problem.partials)
        return products.dot_product_cycles(
            streamed, work.rows, work["in"] * work.kernel_width, passes, formats, workers
        )

    width = 2 if problem.inputs == "float" else 4
    grains = {"in": width if problem.in_channels >= width else 1, "batch" if swapped else "out": pair}
    return Method("dot products", width * pair, cycles, grains, swapped)


def _outer_product(problem: Problem, workers: int) -> Method:
    width = VECTOR_BYTES // problem.w_bytes

    def cycles(work: Work) -> np.ndarray:
        vectors = work["group"] * work["out"] / width
        return products.outer_product_cycles(work.live_positions, vectors, problem.inputs, workers)

    return Method("outer product", width / 14, cycles, {"out": width})


def _lookup(problem: Problem, workers: int) -> Method:
    indices, rows = ("batch", "in") if problem.kind == "gather" else ("in", "batch")

    def cycles(work: Work) -> np.ndarray:
        hit_rate = work[rows] / problem.sizes[rows]
        row_slots = work["out"] if problem.kind == "gather" else 3 * work["out"] * problem.w_bytes / 4
        clear = work.elements("result") * problem.partial_bytes / VECTOR_BYTES
        return clear + products.lookup_cycles(work[indices], hit_rate, row_slots, workers)

    return Method("row lookup", math.inf, cycles, {"out": VECTOR_BYTES // problem.w_bytes}, swapped=True)
