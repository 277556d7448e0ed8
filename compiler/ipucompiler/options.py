"""Everything that steers a compilation, other than the model and the device."""

import re
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from ipucompiler import limits
from ipucompiler.errors import Error, suggest
from ipucompiler.graph import Graph, Op
from ipucompiler.target import Device
from ipucompiler.training.settings import Training
from ipucompiler.validation import Settings, not_boolean

DEFAULT_PROPORTION = 0.6


def check_proportion(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < value <= 1:  # type: ignore[operator]
        raise ValueError(f"must lie in (0, 1], not {value!r}.")
    return float(value)


def _scoped(value: Any) -> dict[str, Any]:
    """A lone value is the default, and an integer key is an IPU."""
    if not isinstance(value, Mapping):
        return {"default": value}
    return {f"IPU{key}" if isinstance(key, int) else key: scoped for key, scoped in value.items()}


Proportion = Annotated[float, BeforeValidator(check_proportion)]
Size = Annotated[int, Field(ge=0, le=limits.TENSOR_ELEMENTS), BeforeValidator(not_boolean)]
Repeats = Annotated[int, Field(ge=1, le=limits.ITERATIONS)]


class Options(Settings):
    """The keywords of `ipusim.compile`; docs/api.md describes them."""

    memory_proportion: Annotated[dict[str, Proportion], BeforeValidator(_scoped)] = {}
    partials: Annotated[dict[str, Literal["float", "half"]], BeforeValidator(_scoped)] = {}
    precision: Literal["fp32", "fp16", "fp8"] | None = None

    dims: dict[str, Annotated[int, Field(ge=1, le=limits.TENSOR_ELEMENTS), BeforeValidator(not_boolean)]] = {}
    shapes: dict[str, tuple[Size, ...]] = {}
    outputs: tuple[str, ...] | None = None
    variables: tuple[str, ...] = ()
    updates: dict[str, str] = {}

    host_io: bool = True
    iterations: Repeats = 1
    replicas: Annotated[int, Field(ge=1, le=limits.IPUS)] = 1
    pipeline: bool = False
    sharding: Literal["off", "manual", "auto"] | None = None
    """None follows the model's annotations if it has any, and is "auto" if not."""
    cuts: tuple[str, ...] | None = None
    """The node at which each IPU after the first begins."""
    phased: bool = False
    off_chip: tuple[str, ...] | None = None
    """The initialisers that live in streaming memory. None means all of them if `phased`, and else none."""
    prefetch: bool = True
    io_tiles: Annotated[int, Field(ge=0, le=limits.TILES_PER_IPU)] = 0

    train: Training | None = None
    accumulate: Repeats = 1
    recompute: bool = False

    stochastic_rounding: bool = False
    float_checks: bool = False
    seed: Annotated[int, Field(ge=0, lt=2**64)] = 0

    disable_passes: tuple[str, ...] = ()
    on_pass: Callable[[str, Graph], None] | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_device_figures(cls, given: Any) -> Any:
        """The command line takes both kinds side by side, which makes this an easy slip."""
        for name in (name for name in given if name in Device.model_fields) if isinstance(given, Mapping) else ():
            raise ValueError(f"{name} is a figure of the device. Give it to Device.load, or under `figures`.")
        return given

    @property
    def micro_batches_per_update(self) -> int:
        return self.accumulate if self.train else 1

    @property
    def micro_batches(self) -> int:
        """Micro-batches for each replica in one run: `iterations`, rounded up to whole weight updates."""
        return -(-self.iterations // self.micro_batches_per_update) * self.micro_batches_per_update

    def proportion_for(self, op: Op) -> float:
        return _most_specific(self.memory_proportion, op, op.origin.memory_proportion) or DEFAULT_PROPORTION

    def partials_for(self, op: Op) -> str:
        return _most_specific(self.partials, op, op.origin.partials) or "float"

    def check_scopes(self, graph: Graph, num_ipus: int) -> None:
        """A scope that names nothing would be ignored in silence."""
        known = {"default", "Conv", "MatMul", "Gather", "LSTM"}
        known |= {name for op in graph.all_ops() for name in (op.origin.name, op.origin.type)}
        for scope in (*self.memory_proportion, *self.partials):
            if ipu := re.fullmatch(r"IPU(0|[1-9][0-9]{0,8})", scope):
                if int(ipu[1]) >= num_ipus:
                    raise Error(f"a setting names {scope}, but a replica has {num_ipus} IPU(s).")
            elif scope not in known:
                raise Error(f"a setting names the op {scope!r}, which the model lacks. {suggest(scope, known)}")


def _most_specific(by_scope: Mapping[str, Any], op: Op, annotated: Any) -> Any:
    wider = (f"IPU{op.ipu}", op.origin.type, op.type, "default")
    return by_scope.get(op.origin.name) or annotated or next((by_scope[s] for s in wider if s in by_scope), None)
