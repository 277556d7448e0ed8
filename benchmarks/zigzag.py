"""Times ZigZag, the open peer that the speed goals are stated against. It gets a venv of its own."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import onnx

VENV = Path(__file__).parents[1] / ".venv" / "zigzag"
RESNET50 = Path(onnx.__file__).parent / "backend/test/data/light/light_resnet50.onnx"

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


def time_zigzag(model: Path = RESNET50) -> Seconds:
    """One run on its bundled `tpu_like` hardware and mapping."""
    python = VENV / "bin" / "python"
    if not (VENV / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", VENV], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "zigzag-dse"], check=True)
        (VENV / "ready").touch()
    with tempfile.TemporaryDirectory() as scratch:
        start = time.perf_counter()
        done = subprocess.run([python, "-c", _SCRIPT, model], cwd=scratch, capture_output=True, text=True, check=True)
        return Seconds(time.perf_counter() - start, float(done.stdout.split()[-1]))
