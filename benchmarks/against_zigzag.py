"""ResNet-50 at batch 1 on a whole mk2, beside ZigZag on the same ONNX file. Takes about four minutes."""

import statistics
import sys

from timing import measure
from zigzag import RESNET50, time_zigzag

_COLD_PROFILE = """
import sys, time, ipusim
ipusim.compile("matmul:1x1x1", "tiny").profile()  # finishes the imports, and shares no plan with the model
start = time.perf_counter()
ipusim.compile(sys.argv[1], "mk2").profile()
print(time.perf_counter() - start)
"""


def main() -> None:
    peer = time_zigzag()
    runs = [measure(sys.executable, "-m", "ipusim", "run", RESNET50) for _ in range(7)]
    whole = statistics.median(run.seconds for run in runs)
    cold = statistics.median(float(measure(sys.executable, "-c", _COLD_PROFILE, RESNET50).out) for _ in range(7))
    help_seconds = statistics.median(measure(sys.executable, "-m", "ipusim", "--help").seconds for _ in range(7))
    print(
        f"whole process: {whole:.2f} s against {peer.whole_process:.0f} s, {peer.whole_process / whole:.0f}x (goal 50x)"
    )
    print(f"in process:    {cold:.3f} s against {peer.in_process:.0f} s, {peer.in_process / cold:.0f}x (goal 200x)")
    peak = max(run.peak_mib for run in runs)
    print(f"peak memory:   {peak:.0f} MiB, {peak - RESNET50.stat().st_size / 2**20:.0f} beyond the file (goal 300)")
    print(f"--help:        {help_seconds:.2f} s, {help_seconds / whole:.0%} of a run (goal 25%)")


if __name__ == "__main__":
    main()
