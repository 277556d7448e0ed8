"""What many IPUs gain, and what they cost the simulator. Run it with `python benchmarks/systems.py`."""

import resource
from typing import Any

from onnx import TensorProto, helper
from timing import seconds

import ipusim

REPEATS = 3


def profiling_seconds(model: str, device: str, **options: Any) -> float:
    """To compile and profile. The best of a few, so the planner's caches are warm on both sides of each ratio."""

    return min(seconds(lambda: ipusim.compile(model, device, **options).profile()) for _ in range(REPEATS))


def compare(what: str, base: float, other: float, goal: float) -> None:
    print(f"{what}: {base:.3f} s and {other:.3f} s, {other / base:.2f}x (goal: at most {goal}x)")


def long_runs(model: str, device: str, **options: Any) -> None:
    short, long = (profiling_seconds(model, device, iterations=count, **options) for count in (100, 100_000))
    compare(f"{model} on {device} {options}, 100 and 100,000 iterations", short, long, 2)


def many_replicas(model: str, **options: Any) -> None:
    one, many = profiling_seconds(model, "m2000", **options), profiling_seconds(model, "pod256", replicas=64, **options)
    compare(f"{model} {options}, 1 and 64 replicas of 4 IPUs", one, many, 3)


def speed_ups() -> None:
    """What the simulated system gains, on 48 equal float layers."""
    nodes = []
    for layer in range(48):
        nodes.append(helper.make_node("ConstantOfShape", ["shape"], [f"w{layer}"]))
        nodes.append(helper.make_node("MatMul", [f"x{layer}", f"w{layer}"], [f"x{layer + 1}"]))
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [512, 1536]) for name in ("x0", "x48"))
    shape = helper.make_tensor("shape", TensorProto.INT64, [2], [1536, 1536])
    model = helper.make_model(helper.make_graph(nodes, "layers", [x], [y], [shape]))

    def throughput(device: str, **options: Any) -> float:
        return (
            ipusim.compile(model, device, iterations=200, host_io=False, **options).profile().micro_batches_per_second
        )

    for name, options in ("sharded", {}), ("pipelined", {"pipeline": True}), ("replicated", {"replicas": 4}):
        print(f"48 layers on four IPUs, {name}: {throughput('m2000', **options) / throughput('mk2'):.2f}x one IPU")


if __name__ == "__main__":
    speed_ups()
    long_runs("resnet50", "mk2")
    long_runs("resnet50", "pod16", pipeline=True, replicas=4, io_tiles=32)
    long_runs("mlp", "pod16", replicas=16)
    many_replicas("mlp", pipeline=True, iterations=100)
    many_replicas("bert-large", pipeline=True, iterations=100)
    many_replicas("resnet50", pipeline=True, train="sgd", accumulate=16, iterations=1600)
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB (goal: under 1 GiB)")
