"""An ONNX model compiled for a script: what PopART's sessions and PopTorch's executors have in common."""

import functools
import math
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import ipusim
from popart import reporting
from popart.dataflow import DataFlow
from popart.devices import DeviceInfo
from popart.enums import SyntheticDataMode
from popart.exceptions import DeviceFault, OutOfMemoryException, errors_as, popart_exception
from popart.model_files import make_folder
from popart.options import SessionOptions, refuse_unsupported, set_without_effect
from popart.synthetic import synthetic_data
from popart.translation import PLANNER_KEYS, compile_keywords


class CompiledModel:
    """Compiles at construction; `prepare` is the moment at which hardware would find that the model does not fit.

    `compile_options` go to `ipusim.compile`, over what `options` say. `anchor_sources` gives the compiler's name for
    each anchor that the device is to return, if that is not all of them under their own names.
    """

    def __init__(
        self,
        model: Any,
        device: DeviceInfo,
        dataflow: DataFlow,
        options: SessionOptions,
        name: str = "inference",
        anchor_sources: Mapping[str, str] | None = None,
        **compile_options: Any,
    ) -> None:
        refuse_unsupported(options)
        self.name = name
        self.device = device
        self.dataflow = dataflow
        self.anchor_sources = {x: x for x in dataflow.anchors()} if anchor_sources is None else anchor_sources
        self.without_effect = set_without_effect(options, "train" in compile_options) + _keys_without_effect(options)
        self._engine_options = reporting.engine_options(options.engineOptions)
        self._synthetic_mode = options.syntheticDataMode
        self._usage: reporting.Usage | None = None
        keywords = compile_keywords(options, dataflow.batchesPerStep(), compile_options)
        is_short_of_tiles = not device.is_hardware_like and keywords["io_tiles"] >= device.tilesPerIPU
        if is_short_of_tiles:  # A script for whole chips, on a model device with a few tiles.
            keywords["io_tiles"] = 0
            self.without_effect.append("numIOTiles")
        with errors_as():
            outputs = list(dict.fromkeys(self.anchor_sources.values()))
            self.executable = ipusim.compile(model, device.device, outputs=outputs, **keywords)
        self.accumulation: int = keywords["accumulate"]
        self.replicas: int = keywords["replicas"]
        self._step_axes = (dataflow.batchesPerStep(), self.accumulation, self.replicas)
        self.batches = math.prod(self._step_axes)
        """The micro-batches of one run, on all replicas."""

    def anchor_axes(self, name: str) -> list[int]:
        """The axes before an anchor's own. As in PopART, those of size 1 are left out."""
        return [size for size in self.dataflow.art(name).returned_axes(*self._step_axes) if size > 1]

    @property
    def is_synthetic(self) -> bool:
        return self._synthetic_mode is not SyntheticDataMode.Off

    @functools.cached_property
    def profile(self) -> "ipusim.Profile":
        if self.without_effect:
            self.executable.graph.note(f"Options without effect on a simulator: {', '.join(self.without_effect)}.")
        with errors_as():
            return self.executable.profile()

    def summary_report(self) -> str:
        return str(self.profile)

    @property
    def random_state(self) -> tuple[int, int]:
        """The seed, and the number of micro-batches that have run since it was set."""
        return self.executable.random_state

    @random_state.setter
    def random_state(self, state: tuple[int, int]) -> None:
        self.executable.random_state = state

    def prepare(self) -> None:
        """Writes the profiles that were asked for, then raises if hardware would."""
        is_refused = self.device.is_hardware_like and not self.profile.fits
        paths = reporting.report_paths(self.name, self._engine_options, is_refused)
        for path in paths:
            self._write_profile(path)
        if reporting.summary_is_wanted() and self._usage is None:
            self._usage = self._new_usage()
            reporting.summarise_at_exit(self._usage)
        if is_refused:
            raise OutOfMemoryException(
                f"Out of memory in popart::Session::prepareDevice: Poplar compilation\n{self.profile.diagnosis()}",
                self.summary_report(),
                str(paths[0]) if paths else "",
            )

    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Takes arrays of shape (batches, ...), and returns each anchor as (values returned, ...).

        With synthetic data the inputs are ignored. The results are computed all the same, so that tensors print.
        """
        if _values_are_off():
            outputs = {
                name: np.zeros((self.batches, *spec.shape), spec.dtype)
                for name, spec in self.executable.outputs.items()
            }
        else:
            outputs = self._compute(self._synthetic_inputs if self.is_synthetic else inputs)
        if self._usage:
            self._usage.runs += 1
        return {name: self._returned(name, outputs[source]) for name, source in self.anchor_sources.items()}

    def _returned(self, anchor: str, values: np.ndarray) -> np.ndarray:
        shape, kind = values.shape[1:], self.dataflow.art(anchor)
        selected = kind.select(values.reshape(*self._step_axes, *shape))
        return selected.reshape(math.prod(self.anchor_axes(anchor)), *shape)

    def _compute(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        with errors_as(DeviceFault):
            if self.batches > 1:
                return self.executable.run(dict(inputs))
            outputs = self.executable.run({name: array[0, ...] for name, array in inputs.items()})
        return {name: np.asarray(array)[np.newaxis] for name, array in outputs.items()}

    @functools.cached_property
    def _synthetic_inputs(self) -> dict[str, np.ndarray]:
        random = np.random.default_rng(0)
        return {
            name: np.broadcast_to(
                synthetic_data(self._synthetic_mode, tuple(spec.shape), np.dtype(spec.dtype), random),
                (self.batches, *spec.shape),
            )
            for name, spec in self.executable.inputs.items()
        }

    def _write_profile(self, path: Path) -> None:
        make_folder(path.parent)
        with errors_as():
            self.profile.save(path)
            if path.name != reporting.AUTO_REPORT_FILE:
                self.profile.save_html(path.with_suffix(".html"))

    def _new_usage(self) -> reporting.Usage:
        leading = {spec.shape[0] for spec in self.executable.inputs.values() if spec.shape}
        return reporting.Usage(
            name=self.name,
            device=self.device.device.name,
            fits=self.profile.fits,
            seconds_per_run=self.profile.seconds,
            micro_batches_per_run=self.batches,
            batch_size=leading.pop() if len(leading) == 1 else None,
            without_effect=self.without_effect,
        )


def _values_are_off() -> bool:
    setting = os.environ.get("IPUSIM_VALUES", "on").lower() or "on"
    if setting not in ("on", "off"):
        raise popart_exception(f"IPUSIM_VALUES must be 'on' or 'off', not '{setting}'.")
    if setting == "off":
        _say_values_are_off()
    return setting == "off"


@functools.cache
def _say_values_are_off() -> None:
    print("ipusim: IPUSIM_VALUES=off, so nothing is computed and every output is zero.", file=sys.stderr)


def _keys_without_effect(options: SessionOptions) -> list[str]:
    planner_maps = ("convolutionOptions", "matmulOptions", "lstmOptions")
    keys = [f"{name}.{key}" for name in planner_maps for key in getattr(options, name) if key not in PLANNER_KEYS]
    engine = reporting.engine_options(options.engineOptions)
    return keys + [
        f"engineOptions.{key}" for key in engine if not key.startswith(("autoReport.", reporting.KEEP_REFUSED_PROFILE))
    ]
