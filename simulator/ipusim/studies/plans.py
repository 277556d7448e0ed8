"""What the proportion can do to one op: the plans that it selects, and the values at which they change."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from fractions import Fraction

from ipucompiler.graph import Graph, Op
from ipucompiler.planner.plan import Plan
from ipucompiler.planner.problem import Problem
from ipucompiler.planner.search import choose, frontier
from ipucompiler.program import Program
from ipucompiler.target import Device


def planned_ops(graph: Graph) -> dict[str, list[Op]]:
    """By the name that a proportion is set for. One name may cover several ops, such as a matmul and its gradients."""
    by_name = defaultdict(list)
    for op in graph.all_ops():
        if op.plan:
            by_name[op.name].append(op)
    return dict(by_name)


def effect_of(proportion: float, program: Program) -> Hashable:
    """Two default proportions with the same effect compile to the same program."""
    problems = dict.fromkeys(op.plan.plan.problem for op in program.graph.all_ops() if op.plan)
    choices = (choose(problem, program.device, proportion) for problem in problems)
    return tuple((choice.plan, choice.budget_relaxed) for choice in choices)


def least_proportion(temp_bytes: int, device: Device) -> float:
    """The least proportion whose bound admits so many bytes, in just enough decimals to tell bytes apart."""
    scale = 10 ** len(str(device.tile_bytes))
    units = math.ceil(Fraction(max(temp_bytes, 1), device.tile_bytes) * scale)
    # The planner multiplies in floating point, which can land just short.
    return (units + (int(units / scale * device.tile_bytes) < temp_bytes)) / scale


def roundest(low: float, high: float) -> float:
    """The number in [low, high) with the fewest decimals."""
    for digits in range(1, 15):
        if low <= (rounded := math.ceil(low * 10**digits) / 10**digits) < high:
            return rounded
    return low


def turning_points(problems: Iterable[Problem], device: Device) -> list[float]:
    """One proportion for each combination of plans that these problems can have, the lowest first."""
    frontiers = [frontier(problem, device) for problem in problems]
    floor = max(plans[0].temp_bytes for plans in frontiers)
    sizes = {plan.temp_bytes for plans in frontiers for plan in plans if floor <= plan.temp_bytes <= device.tile_bytes}
    edges = sorted({least_proportion(size, device) for size in sizes})
    return [min(roundest(low, high), 1.0) for low, high in zip(edges, [*edges[1:], 1.01], strict=False)]


@dataclass(frozen=True)
class Cut:
    """One side of a matrix, and the number of parts that the tiles divide it into."""

    name: str
    size: int
    parts: int


def matrices(plan: Plan) -> dict[str, tuple[Cut, Cut]]:
    """A plan as result = input x weights, each with its rows and columns. A convolution has a row for each position."""
    problem = plan.problem

    def cut(dims: list[str]) -> Cut:
        dims = [dim for dim in dims if problem.sizes[dim] > 1] or dims[:1]
        return Cut(
            " x ".join(map(plan.dim_name, dims)),
            math.prod(problem.sizes[dim] for dim in dims),
            math.prod(plan.splits[dim] for dim in dims),
        )

    rows, summed, columns = cut(problem.position_dims), cut(problem.summed_dims), cut(["out"])
    left, right = ("indices", "table") if problem.is_lookup else ("input", "weights")
    return {left: (rows, summed), right: (summed, columns), "result": (rows, columns)}
