"""`ipusim diff`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def diff(
    before: Annotated[Path, Argument(help="A profile from `ipusim run --json`.")],
    after: Annotated[Path, Argument(help="Another.")],
    top: Annotated[int, Option(help="The most ops to list.", metavar="N", min=0)] = 20,
) -> None:
    """Say which ops and which memory changed between two profiles."""
    from rich.console import Console

    from ipusim.profile import Profile
    from ipusim.reports.difference import report
    from ipusim.studies import diff

    Console(highlight=False).print(report(diff.diff(Profile.load(before), Profile.load(after)), top))
