"""Times every feature through every interface: on a small input, with 10x the ops, and with 10x the tiles.

Each cell is the CPU time of a process of its own, so no plan is cached. The command line's cells include start-up;
the others leave imports out.
"""

import argparse
import multiprocessing
import os
import resource
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import networks
import numpy as np
import onnxruntime
import torch
from timing import measure, seconds

import ipusim
import popart
import poptorch

DEPTH, TILES = 4, 1472
FEW_TILES = 6
"""Tile-exact runs visit each tile in Python, and the step-through page is for small chips."""
PIPELINE = {"pipeline": True, "iterations": 64}
IMAGE = np.random.default_rng(0).standard_normal(networks.IMAGE, np.float32)


@dataclass(frozen=True)
class Job:
    network: str
    depth: int
    scale_of_tiles: int = 1

    @property
    def path(self) -> str:
        return f"{self.network}-{self.depth}.onnx"

    def module(self) -> torch.nn.Module:
        return networks.build(self.network, self.depth)

    def device(self, ipus: int = 1, tiles: int = TILES) -> str:
        """A file, which every interface takes. Its tiles are large, so that scripts run whatever the depth."""
        figures = f"num_ipus = {ipus}\ntiles_per_ipu = {tiles * self.scale_of_tiles}\ntile_bytes = {2**30 // tiles}"
        Path("device.toml").write_text(f'extends = "mk2"\n{figures}\n')
        os.environ["IPUSIM_DEVICE"] = "device.toml"
        return "device.toml"

    def compile(self, ipus: int = 1, tiles: int = TILES, **options) -> ipusim.Executable:
        return ipusim.compile(self.path, self.device(ipus, tiles), **options)


def warm(action, *arguments, **keywords) -> float:
    action(*arguments, **keywords)
    return min(seconds(action, *arguments, **keywords) for _ in range(3))


def command(words: str, job: Job, **device) -> float:
    verb, *flags = words.split()
    measure(sys.executable, "-m", "ipusim", verb, job.path, "--device", job.device(**device), *flags)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def profile(job: Job, **options) -> float:
    return seconds(lambda: job.compile(**options).profile())


def values(job: Job, tile_exact: bool = False, **options) -> float:
    return warm(job.compile(**options).run, {"x": IMAGE}, tile_exact=tile_exact)


def popart_session(job: Job, ipus: int = 1, train: bool = False):
    job.device(ipus)
    builder, options = popart.Builder(job.path), popart.SessionOptions()
    if ipus > 1:
        options.enablePipelining, options.virtualGraphMode = True, popart.VirtualGraphMode.Auto
    shared = {
        "dataFlow": popart.DataFlow(PIPELINE["iterations"] if ipus > 1 else 1, ["y"]),
        "deviceInfo": popart.DeviceManager().acquireAvailableDevice(ipus),
        "userOptions": options,
    }
    if train:
        loss = builder.aiGraphcore.l1loss(["y"], 1.0)
        session = popart.TrainingSession(builder.getModelProto(), loss=loss, optimizer=popart.Adam({}), **shared)
    else:
        session = popart.InferenceSession(builder.getModelProto(), **shared)
    session.prepareDevice()
    session.weightsFromHost()
    return session


def popart_step(job: Job, train: bool = False) -> float:
    session = popart_session(job, train=train)
    return warm(session.run, popart.PyStepIO({"x": IMAGE}, session.initAnchorArrays()))


class WithLoss(torch.nn.Sequential):
    def forward(self, x):
        return poptorch.identity_loss(super().forward(x).abs(), "mean")


def poptorch_model(job: Job, ipus: int = 1, train: bool = False) -> poptorch.PoplarExecutor:
    job.device(ipus)
    module, options = job.module(), poptorch.Options()
    if ipus > 1:
        options.deviceIterations(PIPELINE["iterations"])
        for ipu in range(1, ipus):
            poptorch.BeginBlock(module[len(module) - 2 - job.depth * (ipus - ipu) // ipus], ipu_id=ipu)
    if not train:
        return poptorch.inferenceModel(module, options)
    module = WithLoss(*module).train()
    return poptorch.trainingModel(module, options, poptorch.optim.Adam(module.parameters()))


def poptorch_compile(job: Job, ipus: int = 1, train: bool = False) -> float:
    batches = torch.from_numpy(IMAGE).repeat(PIPELINE["iterations"] if ipus > 1 else 1, 1, 1, 1)
    return seconds(poptorch_model(job, ipus, train).compile, batches)


def onnxruntime_values(job: Job) -> float:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return warm(onnxruntime.InferenceSession(job.path, options).run, None, {"x": IMAGE})


def torch_step(job: Job) -> float:
    module = job.module().train()
    optimiser = torch.optim.Adam(module.parameters())
    return warm(
        lambda: (optimiser.zero_grad(), module(torch.from_numpy(IMAGE)).abs().mean().backward(), optimiser.step())
    )


def export(job: Job) -> None:
    arguments = job.module(), (torch.from_numpy(IMAGE),), job.path
    torch.onnx.export(*arguments, input_names=["x"], output_names=["y"], dynamo=False)


CELLS = {
    ("profile", "command line"): partial(command, "run --json profile.json"),
    ("profile", "API"): profile,
    ("profile", "popart"): partial(seconds, popart_session),
    ("profile", "poptorch"): poptorch_compile,
    ("profile", "(torch.export alone)"): lambda job: seconds(torch.export.export, job.module(), (torch.tensor(IMAGE),)),
    ("values", "command line"): partial(command, "run --inputs x.npz --outputs y.npz"),
    ("warm values", "API"): values,
    ("warm values", "API, in half"): partial(values, precision="fp16"),
    ("warm values", "popart"): popart_step,
    ("warm values", "poptorch"): lambda job: warm(poptorch_model(job), torch.from_numpy(IMAGE)),
    ("warm values", "(onnxruntime)"): onnxruntime_values,
    ("tile-exact values", "API"): partial(values, tile_exact=True, tiles=FEW_TILES),
    ("training profile", "command line"): partial(command, "run --train adam --recompute"),
    ("training profile", "API"): partial(profile, train="adam"),
    ("training profile", "popart"): partial(seconds, popart_session, train=True),
    ("training profile", "poptorch"): partial(poptorch_compile, train=True),
    ("warm training step", "API"): partial(values, train="adam"),
    ("warm training step", "popart"): partial(popart_step, train=True),
    ("warm training step", "poptorch"): lambda job: warm(poptorch_model(job, train=True), torch.from_numpy(IMAGE)),
    ("warm training step", "(torch)"): torch_step,
    ("pipeline of 4", "command line"): partial(command, "run --pipeline --iterations 64", ipus=4),
    ("pipeline of 4", "API"): partial(profile, ipus=4, **PIPELINE),
    ("pipeline of 4", "popart"): partial(seconds, popart_session, ipus=4),
    ("pipeline of 4", "poptorch"): partial(poptorch_compile, ipus=4),
    ("16 replicas training", "API"): partial(profile, ipus=16, replicas=16, train="sgd"),
    ("sweep of 9", "command line"): partial(command, "sweep --memory-proportion 0.1:0.9:0.1 --workers 1"),
    ("sweep of 9", "API"): lambda job: seconds(
        ipusim.sweep, job.path, job.device(), memory_proportion=[tenth / 10 for tenth in range(1, 10)], workers=1
    ),
    ("tune", "command line"): partial(command, "tune"),
    ("tune", "API"): lambda job: seconds(ipusim.tune, job.path, job.device()),
    ("explain", "command line"): partial(command, "explain"),
    ("HTML report", "command line"): partial(command, "run --html report.html"),
    ("HTML report", "API"): lambda job: seconds(job.compile().profile().to_html),
    ("trace", "command line"): partial(command, "run --trace trace.json"),
    ("watch", "command line"): partial(command, "run --watch watch.html", tiles=FEW_TILES),
}


def time_cell(cell: tuple[str, str], job: Job) -> str:
    try:
        return f"{CELLS[cell](job):.3g}"
    except Exception as failure:
        print(f"{cell} on {job}: {failure}", file=sys.stderr)
        return "failed"


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=["mixer"], help=f"any of {', '.join(networks.NETWORKS)}")
    parser.add_argument("--only", default="", help="the rows whose feature or interface has this text")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        np.savez("x.npz", x=IMAGE)
        poptorch.inferenceModel(torch.nn.ReLU())(torch.ones(1))  # finishes the imports
        for name in arguments.networks:
            jobs = Job(name, DEPTH), Job(name, 10 * DEPTH), Job(name, DEPTH, scale_of_tiles=10)
            for job in jobs[:2]:
                in_new_process(export, job)
            print(f"\n| {name}: seconds | through | small | 10x ops | 10x tiles |\n|---|---|---|---|---|")
            for cell in (cell for cell in CELLS if arguments.only in " ".join(cell)):
                print(
                    "|", " | ".join([*cell, *(in_new_process(time_cell, cell, job) for job in jobs)]), "|", flush=True
                )


if __name__ == "__main__":
    main()
