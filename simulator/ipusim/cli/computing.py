"""The part of `ipusim run` that computes values."""

import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ipucompiler.errors import Error
from ipusim.arrays import read_arrays, write_arrays
from ipusim.executable import DoesNotFitWarning, Executable
from ipusim.values.float_check import check_against_float


@dataclass
class ValueFiles:
    inputs: Path | None
    outputs: Path | None
    checkpoint: Path | None
    watch: Path | None
    tile_exact: bool
    check: bool

    def __post_init__(self) -> None:
        if (self.inputs or self.tile_exact) and not (self.outputs or self.checkpoint or self.watch or self.check):
            raise Error("computing values needs --outputs FILE, to say where the results go.")
        self.arrays = read_arrays(self.inputs) if self.inputs else {}

    def compute(self, executable: Executable) -> str:
        """Writes the files, and returns what `--check` found."""
        if self.checkpoint and not executable.options.train:
            raise Error("--checkpoint keeps the state of training. Pass --train as well.")
        # The report and the exit status already say whether the model fits.
        with warnings.catch_warnings(action="ignore", category=DoesNotFitWarning):
            if self.checkpoint and self.checkpoint.exists():
                executable.training.load(self.checkpoint)
            findings = str(check_against_float(executable, self.arrays)) if self.check else ""
            if self.watch or self.outputs or self.checkpoint:
                results = self._run(executable)
                if self.checkpoint:
                    executable.training.save(self.checkpoint)
                if self.outputs:
                    write_arrays(self.outputs, results)
        return findings

    def _run(self, executable: Executable) -> dict[str, np.ndarray]:
        if not self.watch:
            return executable.run(self.arrays, tile_exact=self.tile_exact)
        from ipusim.watch.page import check_drawable
        from ipusim.watch.recording import record

        check_drawable(executable.device.tiles_per_ipu)
        # Made-up inputs are good enough to watch, but not for results that are kept.
        recording = record(executable, self.arrays if self.inputs or self.outputs or self.checkpoint else None)
        recording.save_html(self.watch)
        return recording.outputs
