"""`ipusim devices`"""

from typing import Annotated

from typer import Argument


def devices(
    names: Annotated[list[str] | None, Argument(help="Names or TOML files. Default: all built in.")] = None,
) -> None:
    """List devices with their derived peak rates."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from ipucompiler.device_files import built_in_names
    from ipucompiler.errors import printable
    from ipucompiler.formats import Format
    from ipucompiler.target import Device
    from ipusim.reports import words

    modes: dict[str, tuple[Format, Format]] = {
        "fp32": ("float", "float"),
        "fp16.32": ("half", "float"),
        "fp16.16": ("half", "half"),
        "fp8": ("quarter", "half"),
    }
    table = Table("device", box=None, caption="Peak TFLOP/s; fp16.32 is half inputs with float partials.")
    for heading in "IPUs", "tiles", "per tile", "GHz", *modes:
        table.add_column(heading, justify="right")
    for device in map(Device.load, names or built_in_names()):
        peaks = [device.peak_flops(*mode) for mode in modes.values()]
        table.add_row(
            Text(printable(device.name)),
            str(device.num_ipus),
            str(device.tiles_per_ipu),
            words.size(device.tile_bytes),
            f"{device.clock_hz / 1e9:g}",
            *(f"{peak * device.num_ipus / 1e12:,.{1 if peak > 1e12 else 2}f}" if peak else "-" for peak in peaks),
        )
    Console().print(table)
