"""The names of Graphcore's PopVision analysis library, on the simulator's profiles."""

from os import PathLike

import ipusim
from pva.report import IPU, OperationAnalysis, Program, ProgramVisitor, Report

__all__ = ["IPU", "OperationAnalysis", "Program", "ProgramVisitor", "Report", "openReport"]


def openReport(profile: str | PathLike[str], debug: str = "") -> Report:
    """Opens any stored profile: a `profile.pop` from the autoReport options, or the JSON of `ipusim run`."""
    return Report(ipusim.Profile.load(profile))
