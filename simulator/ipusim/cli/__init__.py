"""The command line. Each command has a module, which imports what it needs only when it runs."""

import io
import sys

import typer

from ipucompiler.errors import Error, printable
from ipusim.cli.devices import devices
from ipusim.cli.diff import diff
from ipusim.cli.explain import explain
from ipusim.cli.run import run
from ipusim.cli.sweep import sweep
from ipusim.cli.tune import tune
from ipusim.cli.validate import validate

BAD_INPUT = 2

app = typer.Typer(
    help="Does a model fit on an IPU, how fast does it run, and why? An approximate model of the chip.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in run, sweep, explain, tune, diff, devices, validate:
    app.command()(command)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A model's names may not fit the terminal's encoding.
    try:
        app(prog_name="ipusim")
    except (Error, OSError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(BAD_INPUT)
