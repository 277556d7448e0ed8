"""Turns a row of measurements into a model, a device and options, and reads the row's metric off the profile."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ipucompiler.errors import Error, suggest
from ipucompiler.importer.model_files import Model
from ipucompiler.target import Device
from ipusim import models
from ipusim.accuracy.measurements import Row
from ipusim.executable import compile
from ipusim.models.sketch import Sketch


class NotModelled(Exception):
    """The row is sound, but describes something that cannot be built or measured here."""


@dataclass(frozen=True)
class Experiment:
    model: Model | str
    device: Device
    options: Mapping[str, Any]
    label: str
    samples: int = 1
    """In a micro-batch; 0 leaves it to the first axis of the model's first input."""

    def profile(self, **figures: Any) -> dict[str, Any]:
        """`figures` override the device's."""
        return compile(self.model, Device.load(self.device, **figures), **self.options).profile().data


def experiment(row: Row) -> Experiment:
    device = Device.load(
        row.text("device").replace("Mk2-FP8", "c600"),
        num_ipus=row.count("ipus", 0) or None,
        tiles_per_ipu=row.count("tiles", 0) or None,
        clock_hz=row.number("clock_mhz", 0) * 1e6 or None,
    )
    precision = row.text("dtype", row.text("precision", "fp32")).lower()
    if row.text("amp", "") == "plan forced" or " " in precision:
        raise NotModelled("a forced plan or a mixed precision")
    passes = row.text("passes", row.text("mode", "fwd")).lower()
    # Where the partials of a half run are not stated, measured rates show that they were half.
    partials = row.text("partials", "fp32" if precision == "fp32" else "fp16").lower()
    io = row.text("io", "none").lower()
    options: dict[str, Any] = {
        "precision": precision,
        "partials": {"fp16": "half", "fp32": "float"}.get(partials, partials),
        "memory_proportion": row.number("amp", 0) or None,
        "host_io": not io.startswith(("none", "synthetic", "excluded")),
        "train": "sgd" if "bwd" in passes or "train" in passes else None,
    }
    if "model" in row.cells:
        return _network(row, device, options)
    if "m" in row.cells or "field_h" not in row.cells:
        groups, m, k, n = row.count("groups", 1), row.count("m"), row.count("k"), row.count("n")
        label = f"{groups}x " * (groups > 1) + f"{m}x{k}x{n}"
        return Experiment(_matmul(groups, m, k, n, scaled_add="add" in passes), device, options, f"{label} {precision}")
    return Experiment(_convolution(row), device, options, row.cells.get("name", "convolution"))


def _matmul(groups: int, m: int, k: int, n: int, scaled_add: bool) -> Model:
    net = Sketch("matmul")
    y = net.node("MatMul", "product", net.input("x", [groups, m, k]), net.weight("w", [groups, k, n], 1))
    y = net.node("Add", "sum", net.input("c", [groups, m, n]), y) if scaled_add else y
    return net.finish({y: [groups, m, n]})


def _convolution(row: Row) -> Model:
    net, groups = Sketch("convolution"), row.count("groups", 1)
    inputs, outputs = row.count("in_ch_per_group"), row.count("out_ch_per_group")
    x = net.input("x", [row.count("batch", 1), groups * inputs, row.count("field_h"), row.count("field_w")])
    w = net.weight("w", [groups * outputs, inputs, row.count("kernel_h"), row.count("kernel_w")], 1)
    pads = [row.count(f"pad_{side}_{axis}", 0) for side in ("lower", "upper") for axis in "hw"]
    y = net.node("Conv", "y", x, w, group=groups, pads=pads, strides=[row.count("stride", 1)] * 2)
    return net.finish({y: ["n", "c", "h", "w"]})


def _network(row: Row, device: Device, options: dict[str, Any]) -> Experiment:
    name, batch = row.text("model"), row.count("batch", 0)
    spelt = name.lower().split()[0].replace("resnet-", "resnet")
    if not name.endswith(".onnx") and spelt not in models.BUILT_IN:
        raise NotModelled(f"{name} is not a built-in model")
    if device.num_ipus > 1:
        raise NotModelled("the split of the batch over replicas and accumulation is not stated")
    columns = {"batch": "batch", "sequence": "seq_len"}
    dims = {dim: row.count(column) for dim, column in columns.items() if row.text(column, "")}
    label = f"{name}{f' batch {batch}' * bool(batch)} {options['precision']}"
    return Experiment(name if name.endswith(".onnx") else spelt, device, options | {"dims": dims}, label, batch)


_UNITS = {
    "throughput": {"tflop/s": 1e12, "gflop/s": 1e9, "samples/s": 1, "images/s": 1, "sequences/s": 1, "items/s": 1},
    "time": {"s": 1, "ms": 1e-3, "us": 1e-6, "\N{MICRO SIGN}s": 1e-6},
}


def predicted(row: Row, run: Experiment, profile: dict[str, Any]) -> float:
    metric, memory = row.text("metric").lower(), profile["memory"]
    if metric in _UNITS:
        unit = row.text("unit").lower()
        if unit not in _UNITS[metric]:
            raise Error(f"{row.where}: {metric} cannot be in {unit!r}. {suggest(unit, _UNITS[metric])}")
        samples = run.samples or next((shape[0] for shape in profile["inputs"].values() if shape), 1)
        rate = profile["flops_per_second"] if "flop" in unit else samples * profile["micro_batches_per_second"]
        return (profile["seconds"] if metric == "time" else rate) / _UNITS[metric][unit]
    figures = {
        "cycles": profile["cycles"]["total"],
        "total_memory": memory["total_bytes"],
        "max_tile_memory": memory["max_tile_bytes"],
        "fits": memory["fits"],
    }
    if metric not in figures:
        raise NotModelled(f"the metric {metric!r} is not one of {', '.join([*_UNITS, *figures])}")
    return float(figures[metric])
