"""Ten times the layers, or the tiles, should take at most twelve times the time and memory."""

import sys

from timing import measure

_SCRIPT = """
import resource, sys, time, ipusim
from ipusim.models import networks
family, scale, tiles = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
model = {
    "transformer": lambda: networks.bert("bert", 24 * scale, 512, 8),
    "resnet": lambda: networks.resnet("resnet", [12 * scale] * 4, bottleneck=True),
    "unequal layers": lambda: networks.mlp("mlp", range(300, 300 + 7 * 40 * scale, 7)),
}[family]()
ipusim.compile("matmul:1x1x1", "tiny").profile()
before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
ipusim.compile(model, ipusim.Device.load("mk2", tiles_per_ipu=tiles)).profile()
print(time.perf_counter() - start, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024)
"""


def cost(family: str, scale: int, tiles: int) -> list[float]:
    """Seconds and MiB, imports left out."""
    return [float(word) for word in measure(sys.executable, "-c", _SCRIPT, family, scale, tiles).out.split()]


def main() -> None:
    for family in "transformer", "resnet", "unequal layers":
        seconds, mib = cost(family, 1, 1472)
        line = f"{family:15} {seconds:5.2f} s {mib:4.0f} MiB"
        for label, larger in ("layers", cost(family, 10, 1472)), ("tiles", cost(family, 1, 14720)):
            line += f" | 10x {label}: {larger[0] / seconds:4.1f}x time, {larger[1] / mib:4.1f}x memory"
        print(line)


if __name__ == "__main__":
    main()
