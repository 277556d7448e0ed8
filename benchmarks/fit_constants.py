"""Fits the constants that configs/mk2.toml marks as fitted, and reports their cross-validated error.

    python benchmarks/fit_constants.py [MEASUREMENTS.csv ...] [--plot docs/images/accuracy.png]

Around a given point, each prediction is close to linear in the constants. So the script measures those slopes once,
and fits on them. The loss is flat near its minimum, so compare the errors before changing the config.
"""

import argparse
from functools import reduce

import numpy as np
from scipy.optimize import least_squares

from ipusim import Device
from ipusim.accuracy.comparison import compare
from ipusim.accuracy.measurements import PUBLISHED, read_measurements

# The range that each quantity could physically have.
RANGES = {
    "launch_cycles": (0, 600),
    "block_copy_cycles": (0.25, 2.5),
    "subword_copy_cycles": (2.5, 22),
    "exchange.efficiency": (0.6, 1),
    "code.base_bytes": (256, 4400),
}
FOLDS = 5
TYPICAL_ERROR = 0.05


def log_errors(rows, figures):
    return np.log([one.predicted / one.measured for one in compare(rows, **figures).comparisons])


def family(row):
    """Rows that differ only in batch, device, type or metric are held out together."""
    varied = "n" if row.text("set").startswith("bow") else "batch"
    shape = ("model", "groups", "m", "k", "n", "field_h", "kernel_h", "kernel_w", "in_ch_per_group", "out_ch_per_group")
    return tuple(row.cells.get(column) for column in shape if column != varied)


def fit(errors, slopes, weights, bounds):
    """The change in the constants that minimises a robust loss, with every set counting equally."""

    def residuals(change):
        return weights * np.sqrt(2 * np.hypot(1, (errors + slopes @ change) / TYPICAL_ERROR) - 2 + 1e-9)

    return least_squares(residuals, np.zeros(slopes.shape[1]), bounds=bounds, x_scale=bounds[1] - bounds[0]).x


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurements", nargs="*", default=[PUBLISHED])
    parser.add_argument("--plot", metavar="FILE")
    arguments = parser.parse_args()
    rows = [row for path in arguments.measurements for row in read_measurements(path) if row.text("metric") != "fits"]
    results = compare(rows).comparisons
    assert len(results) == len(rows), "every row must be one that can be simulated"

    start = np.array([reduce(getattr, key.split("."), Device.load("mk2")) for key in RANGES], float)
    low, high = np.array(list(RANGES.values())).T
    errors, slopes = log_errors(rows, {}), []
    for key, value, least, most in zip(RANGES, start, low, high, strict=True):
        step = (most - least) / 10 * (1 if value < (least + most) / 2 else -1)
        moved = value + step if most <= 22 else round(value + step)
        slopes.append((log_errors(rows, {key: moved}) - errors) / (moved - value))
    slopes, bounds = np.transpose(slopes), (low - start - 1e-9, high - start + 1e-9)

    sets = np.array([f"{one.set} {one.metric}" for one in results])
    weights = np.array([np.count_nonzero(sets == name) ** -0.5 for name in sets])
    for key, old, change in zip(RANGES, start, fit(errors, slopes, weights, bounds), strict=True):
        print(f"{key:24} {old:8.3g} -> {old + change:.3g}")

    families = list(dict.fromkeys(map(family, rows)))
    folds, held_out = np.array([families.index(family(row)) % FOLDS for row in rows]), np.empty_like(errors)
    for fold in range(FOLDS):
        kept, out = folds != fold, folds == fold
        held_out[out] = errors[out] + slopes[out] @ fit(errors[kept], slopes[kept], weights[kept], bounds)
    print(f"\n{'median, 90th percentile':32} {'rows':>4} {'held out':>15} {'as shipped':>15}")
    for name in dict.fromkeys(sets):
        shares = [np.percentile(np.abs(np.expm1(found[sets == name])), [50, 90]) for found in (held_out, errors)]
        print(f"{name:32} {np.count_nonzero(sets == name):4}", *(f"{share:7.1%}" for share in np.ravel(shares)))
    if arguments.plot:
        plot(results, arguments.plot)


def plot(results, path):
    from matplotlib import pyplot

    panels = {
        "Hardware: matmuls (TFLOP/s)": ("bow",),
        "Hardware: networks (samples/s)": ("c600",),
        "Graphcore's estimates (cycles)": ("poplibs",),
    }
    pyplot.style.use("tableau-colorblind10")
    figure, axes = pyplot.subplots(1, len(panels), figsize=(12, 4.2), layout="constrained")
    for panel, (title, prefix) in zip(axes, panels.items(), strict=True):
        shown = [one for one in results if one.set.startswith(prefix) and one.metric != "total_memory"]
        for name, marker in zip(dict.fromkeys(one.set for one in shown), "os^", strict=False):
            points = np.transpose([(one.measured, one.predicted) for one in shown if one.set == name])
            panel.loglog(*points, marker, markersize=5, alpha=0.8, label=name)
        ends = np.array(panel.get_xlim())
        panel.fill_between(ends, 0.9 * ends, 1.1 * ends, color="0.88", zorder=0, label="within 10%")
        panel.set(title=title, xlabel="published", ylabel="ipusim", xlim=ends, ylim=ends)
        panel.legend(frameon=False)
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    main()
