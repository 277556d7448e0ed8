"""Measures a call, or a whole process."""

import os
import subprocess
import time
from typing import NamedTuple


def seconds(action, *arguments, **keywords) -> float:
    """CPU time, which other work on the machine disturbs least."""
    start = time.process_time()
    action(*arguments, **keywords)
    return time.process_time() - start


class Measured(NamedTuple):
    seconds: float
    peak_mib: float
    out: str


def measure(*command: object) -> Measured:
    start = time.perf_counter()
    with subprocess.Popen([str(word) for word in command], stdout=subprocess.PIPE, text=True) as process:
        out = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    # Status 3 only says that the model does not fit.
    if os.waitstatus_to_exitcode(status) not in (0, 3):
        raise RuntimeError(f"{command} failed")
    return Measured(time.perf_counter() - start, usage.ru_maxrss / 1024, out)
