"""The hardware, as data. Every figure comes from a file in configs/."""

from os import PathLike
from typing import Annotated, Any

from pydantic import Field, model_validator

from ipucompiler import device_files, limits
from ipucompiler.formats import Format
from ipucompiler.topology import IpuCount, Topology, Wires, topology
from ipucompiler.validation import Settings, validate

Count = Annotated[int, Field(ge=1, le=4096)]
Rate = Annotated[float, Field(ge=1e-3, le=1e15)]
Amount = Annotated[int, Field(ge=0, le=10**9)]
Seconds = Annotated[float, Field(ge=0, le=1e3)]


class Fabric(Settings):
    """The all-to-all exchange inside one chip."""

    bytes_per_cycle: Rate
    shared_bytes_per_cycle: Rate
    """What each of two neighbouring tiles receives when both take the same data."""
    efficiency: Annotated[float, Field(ge=0.01, le=1)]
    """The share of those rates that a scheduled exchange reaches."""
    latency_cycles: Amount
    sync_cycles: Amount


class MatrixUnit(Settings):
    """Holds a block of in_channels x out_channels weights, and streams positions through it."""

    in_channels: Count
    out_channels: Count
    cycles_per_position: Count

    @property
    def macs_per_cycle(self) -> float:
        return self.in_channels * self.out_channels / self.cycles_per_position


class MatrixUnits(Settings):
    """The matrix unit in each of its modes, named for the formats of the inputs and the partials."""

    float_float: MatrixUnit
    half_float: MatrixUnit
    half_half: MatrixUnit
    quarter_half: MatrixUnit | None = None

    def mode(self, inputs: Format, partials: Format) -> MatrixUnit | None:
        return getattr(self, f"{inputs}_{partials}", None)


class CodeSizes(Settings):
    """What the program itself takes of each tile's memory."""

    base_bytes: Amount
    codelet_bytes: Amount
    vertex_bytes: Amount
    exchange_bytes: Amount
    message_bytes: Amount


class Link(Settings):
    """Carries `bytes_per_second` in each direction at once."""

    bytes_per_second: Rate
    latency_seconds: Seconds


class ChipLink(Link):
    """`latency_seconds` is that of a route's first hop."""

    hop_seconds: Seconds
    """What the link adds as a further hop of a route."""
    sync_seconds: Seconds
    """What a sync signal takes to cross it."""


class HostLink(Link):
    ipus_per_link: IpuCount
    """This many neighbouring IPUs share one link."""


class StreamingMemory(HostLink):
    """DRAM beside the chips, which they load from and store to explicitly."""

    bytes_per_ipu: Annotated[int, Field(ge=0, le=2**60)]


class Device(Settings):
    """One or more identical chips."""

    name: str
    description: str = ""
    num_ipus: IpuCount = 1
    max_ipus: IpuCount | None = None
    """A system's size. A chip has none, and can be had in any number."""
    tiles_per_ipu: Annotated[int, Field(ge=1, le=limits.TILES_PER_IPU)]
    tile_bytes: Annotated[int, Field(ge=1, le=2**40)]
    clock_hz: Annotated[float, Field(ge=1e3, le=1e13)]
    workers: Count
    launch_cycles: Amount
    block_copy_cycles: Annotated[float, Field(ge=0, le=1e6)]
    subword_copy_cycles: Annotated[float, Field(ge=0, le=1e6)]
    exchange: Fabric
    matrix_unit: MatrixUnits
    code: CodeSizes
    host: HostLink
    streaming_memory: StreamingMemory
    ipu_link: ChipLink
    gateway_link: ChipLink
    wiring: tuple[Wires, ...]

    @model_validator(mode="after")
    def _check_system(self) -> "Device":
        if self.max_ipus and self.num_ipus > self.max_ipus:
            raise ValueError(
                f"{self.num_ipus} IPUs were asked for, but it has {self.max_ipus}."
                " Choose a larger system or a chip, or raise max_ipus."
            )
        if lost := self.topology.unreachable():
            raise ValueError(
                f"no route leads from IPU 0 to IPU {lost[0]}: {len(lost)} of its {self.num_ipus} IPUs are unreachable."
                " Add their links to `wiring`."
            )
        return self

    @property
    def topology(self) -> Topology:
        return topology(self.num_ipus, self.wiring)

    @classmethod
    def load(cls, source: "str | PathLike[str] | Device" = "mk2", /, **overrides: Any) -> "Device":
        """Load a built-in name or a TOML file. Overrides may be dotted: `**{"exchange.sync_cycles": 90}`."""
        if isinstance(source, Device):
            figures, label = source.model_dump(), source.name
        else:
            figures, label = device_files.read(source), str(source)
        return validate(
            cls, device_files.override(figures, overrides), f"device {label!r}", ("extends", "format_version")
        )

    def peak_flops(self, inputs: Format, partials: Format) -> float | None:
        """One chip's peak in this mode, counting a multiply and an add as two; None if it lacks the mode."""
        unit = self.matrix_unit.mode(inputs, partials)
        return 2 * unit.macs_per_cycle * self.tiles_per_ipu * self.clock_hz if unit else None
