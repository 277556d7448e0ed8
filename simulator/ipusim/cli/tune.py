"""`ipusim tune`"""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from ipusim import files
from ipusim.cli.alternatives import Both, varied
from ipusim.cli.flags import CompileFlags, ModelName, with_compile_flags, working
from ipusim.cli.run import DOES_NOT_FIT


@with_compile_flags
def tune(
    model: ModelName,
    flags: CompileFlags,
    both: Both = None,
    move_cuts: Annotated[bool, Option("--move-cuts", help="Also search for the cuts between IPUs.")] = False,
    save: Annotated[Path | None, Option(help="Write the settings, for `run --settings`.", metavar="FILE")] = None,
) -> None:
    """Find the fastest settings that fit, with a memory proportion for each op.

    It also picks from any setting that is given as a list or a range, such as --dim batch=1:64 or --both recompute.
    Exit status: 0 done, 2 bad input, 3 nothing fits (the nearest settings are still saved).
    """
    from rich.console import Console

    from ipusim.reports import tuning
    from ipusim.studies.tune import tune_grid

    files.check_destinations([save], (model, flags.device))
    with working("Tuning"):
        tuned = tune_grid(model, varied(flags, both), flags.stored(), move_cuts)
    if save:
        tuned.save(save)
    Console().print(tuning.report(tuned))
    # Code is printed as it is, since wrapping would break it.
    print("\n# popart", *tuning.popart_lines(tuned), "\n# poptorch", *tuning.poptorch_lines(tuned), sep="\n")
    if not tuned.profile.fits:
        raise typer.Exit(DOES_NOT_FIT)
