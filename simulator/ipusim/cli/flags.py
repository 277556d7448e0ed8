"""The flags that every command which compiles a model shares, and how their text becomes settings."""

import functools
import inspect
import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from ipucompiler.errors import Error

if TYPE_CHECKING:
    from ipusim import Executable
    from ipusim.studies.settings import Setup

ModelName = Annotated[
    str,
    Argument(metavar="MODEL", help="An ONNX file, or resnet18, resnet50, bert-base, bert-large, mlp or matmul:MxKxN."),
]


def _text(help: str, metavar: str, *names: str) -> Any:
    return Option(*names, help=help, metavar=metavar, show_default=False)


@dataclass(frozen=True)
class CompileFlags:
    """Values stay text here, so that a sweep can read a list or a range in any of them."""

    settings: Annotated[
        str | None, _text("Start from a file that `ipusim tune` saved. Other flags override it.", "FILE")
    ] = None
    device: Annotated[str | None, _text("A name from `ipusim devices`, or a TOML file. Default: mk2.", "NAME")] = None
    num_ipus: Annotated[str | None, _text("Chips in the system.", "N")] = None
    tiles_per_ipu: Annotated[str | None, _text("Tiles on each chip.", "N")] = None
    set_: Annotated[list[str] | None, _text("Change any figure of the device.", "KEY=VALUE", "--set")] = None
    memory_proportion: Annotated[
        list[str] | None,
        _text(
            "Share of a tile for one op's temporaries, in (0, 1]; for all, an IPU or an op. Default: 0.6.", "[SCOPE=]P"
        ),
    ] = None
    partials: Annotated[str | None, _text("The type of partial sums. Default: float.", "float|half")] = None
    precision: Annotated[str | None, _text("Convert the model's floats.", "fp32|fp16|fp8")] = None
    dim: Annotated[list[str] | None, _text("Bind a symbolic dimension.", "NAME=SIZE")] = None
    shape: Annotated[list[str] | None, _text("Give an input's shape.", "INPUT=8,3,224,224")] = None
    host_io: Annotated[bool | None, Option(help="Charge host transfers, as by default, or use synthetic data.")] = None
    iterations: Annotated[str | None, _text("Micro-batches for each replica in one run.", "N")] = None
    replicas: Annotated[str | None, _text("Copies of the model, each on its own IPUs.", "N")] = None
    pipeline: Annotated[bool | None, Option(help="Overlap micro-batches across a replica's IPUs.")] = None
    sharding: Annotated[
        str | None, _text("How ops get their IPU. Default: by annotations if any, else auto.", "off|manual|auto")
    ] = None
    cut: Annotated[list[str] | None, _text("Begin the next IPU at this node. Give one for each cut.", "NODE")] = None
    phased: Annotated[bool | None, Option(help="Keep weights in streaming memory, and load them for use.")] = None
    prefetch: Annotated[bool | None, Option(help="Have the host ready the next input early, as by default.")] = None
    io_tiles: Annotated[str | None, _text("Tiles on each chip that only stream to and from the host.", "N")] = None
    train: Annotated[str | None, _text("Profile a training step with this optimiser, such as adam.", "NAME")] = None
    accumulate: Annotated[str | None, _text("Micro-batches for each weight update.", "N")] = None
    recompute: Annotated[bool | None, Option(help="Recompute activations in the backward pass.")] = None
    stochastic_rounding: Annotated[bool | None, Option(help="Round to half at random, without bias.")] = None
    float_checks: Annotated[bool | None, Option(help="Stop at overflow or an invalid operation.")] = None
    seed: Annotated[str | None, _text("Seeds random ops and stochastic rounding.", "N")] = None
    disable_pass: Annotated[list[str] | None, _text("Switch off a compiler pass.", "NAME")] = None

    def typed(self) -> "Setup":
        from ipusim.studies.settings import Setup

        figures = pairs(self.set_, "--set") | given(num_ipus=self.num_ipus, tiles_per_ipu=self.tiles_per_ipu)
        return Setup(self.device, {key: scalar(text) for key, text in figures.items()}, self._typed_options())

    def stored(self) -> "Setup":
        from ipusim.studies.settings import Setup

        return Setup.load(self.settings) if self.settings else Setup()

    def setup(self) -> "Setup":
        return self.stored().updated(self.typed())

    def compile(self, model: str, **more: Any) -> "Executable":
        return self.setup().with_options(**more).compile(model)

    def _typed_options(self) -> dict[str, Any]:
        """The keywords for `ipusim.compile`, leaving out those that were not given."""
        counts = given(**{name: getattr(self, name) for name in _COUNTS})
        scoped = [text if "=" in text else f"default={text}" for text in self.memory_proportion or ()]
        proportions = {scope: scalar(text) for scope, text in pairs(scoped, "--memory-proportion").items()}
        shapes = {name: _sizes(text) for name, text in pairs(self.shape, "--shape").items()}
        return given(
            memory_proportion=proportions or None,
            dims={name: scalar(text) for name, text in pairs(self.dim, "--dim").items()} or None,
            shapes=shapes or None,
            cuts=self.cut or None,
            disable_passes=self.disable_pass or None,
            **{name: scalar(text) for name, text in counts.items()},
            **{name: getattr(self, name) for name in _PASSED_AS_GIVEN},
        )


_COUNTS = ("iterations", "replicas", "accumulate", "seed", "io_tiles")
_PASSED_AS_GIVEN = (
    "partials",
    "precision",
    "host_io",
    "pipeline",
    "sharding",
    "phased",
    "prefetch",
    "train",
    "recompute",
    "stochastic_rounding",
    "float_checks",
)


def with_compile_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Spread a command's `flags: CompileFlags` parameter into one command-line option for each field."""
    fields = inspect.signature(CompileFlags).parameters
    parameters = [
        spread.replace(kind=spread.KEYWORD_ONLY)
        for parameter in inspect.signature(command).parameters.values()
        for spread in (fields.values() if parameter.name == "flags" else [parameter])
    ]

    @functools.wraps(command)
    def run(**values: Any) -> None:
        command(flags=CompileFlags(**{name: values.pop(name) for name in fields}), **values)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def pairs(texts: list[str] | None, flag: str) -> dict[str, str]:
    for text in texts or ():
        if "=" not in text:
            raise Error(f"{flag} takes NAME=VALUE, not {text!r}.")
    return {name.strip(): value for name, _, value in (text.rpartition("=") for text in texts or ())}


def _sizes(text: str) -> list[Any]:
    """Also as Python prints a shape, or as 8x3x224x224. A scalar has none."""
    listed = text.strip("()[], ")
    return [scalar(size) for size in re.split("[,x]", listed)] if listed else []


def scalar(text: str) -> Any:
    """A number or a boolean if the text spells one; otherwise the text, for validation to judge."""
    for parse in int, float, {"true": True, "false": False}.__getitem__:
        try:
            return parse(text)
        except (ValueError, KeyError):
            continue
    return text


def working(message: str) -> AbstractContextManager[Any]:
    """A spinner while long work goes on, on a terminal only."""
    from rich.console import Console

    console = Console(stderr=True)
    return console.status(message) if console.is_terminal else nullcontext()
