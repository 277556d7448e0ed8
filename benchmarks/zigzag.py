"""Times ZigZag, the open peer that the speed goals are stated against. It gets a venv of its own."""

import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import onnx

from ipusim.models import to_onnx

VENV = Path(__file__).parents[1] / ".venv" / "zigzag"
RESNET50 = VENV / "resnet50.onnx"

_SCRIPT = """
import pathlib, sys, time, zigzag
from zigzag.api import get_hardware_performance_zigzag
inputs = pathlib.Path(zigzag.__file__).parent / "inputs"
start = time.perf_counter()
get_hardware_performance_zigzag(sys.argv[1], f"{inputs}/hardware/tpu_like.yaml", f"{inputs}/mapping/tpu_like.yaml")
print(time.perf_counter() - start)
"""


class Seconds(NamedTuple):
    whole_process: float
    in_process: float


def save_resnet50() -> None:
    model = to_onnx("resnet50")
    for declared in (*model.graph.input, *model.graph.output):
        declared.type.tensor_type.shape.dim[0].dim_value = 1
    # ZigZag reads each layer's shape from the file.
    onnx.save(onnx.shape_inference.infer_shapes(model), RESNET50)


def time_zigzag() -> Seconds:
    """One run on RESNET50, with its bundled `tpu_like` hardware and mapping."""
    python = VENV / "bin" / "python"
    if not (VENV / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", VENV], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "zigzag-dse"], check=True)
        (VENV / "ready").touch()
    # This process stays small, because Linux starts a child's peak memory at its parent's.
    with ProcessPoolExecutor(1) as pool:
        pool.submit(save_resnet50).result()
    with tempfile.TemporaryDirectory() as scratch:
        start = time.perf_counter()
        done = subprocess.run(
            [python, "-c", _SCRIPT, RESNET50], cwd=scratch, capture_output=True, text=True, check=True
        )
        return Seconds(time.perf_counter() - start, float(done.stdout.split()[-1]))
