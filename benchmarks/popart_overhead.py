"""What the popart front end adds to the native API. Run it with `python benchmarks/popart_overhead.py`."""

import numpy as np
from timing import seconds

import ipusim
import popart
from ipusim.models import to_onnx

GOAL = 1.2
REPEATS = 5


def build_chain(ops: int) -> bytes:
    """Layers with a weight, an annotation and a shape query each, as model code has."""
    builder = popart.Builder()
    x, weights = builder.addInputTensor("FLOAT", [4, 16]), np.eye(16, dtype=np.float32)
    for _ in range(ops // 2):
        x = builder.aiOnnx.matmul([x, builder.addInitializedInputTensor(weights)])
        builder.setAvailableMemoryProportion(x, 0.3)
        x = builder.aiOnnx.relu([x])
        builder.getTensorShape(x)
    builder.addOutputTensor(x)
    return builder.getModelProto()


def builder_scaling() -> None:
    small, large = (min(seconds(lambda ops=ops: build_chain(ops)) for _ in range(REPEATS)) for ops in (500, 5000))
    print(f"Builder: 5,000 ops in {large:.3f} s; time an op is {large / small / 10:.2f}x that of 500 (linear is 1)")


def warm_call(name: str) -> None:
    model = to_onnx(name)
    native = ipusim.compile(name)
    inputs = {key: np.ones(tensor.shape, tensor.dtype) for key, tensor in native.inputs.items()}
    shapes = popart.InputShapeInfo()
    for key, array in inputs.items():
        shapes.add(key, popart.TensorInfo(array))
    device = popart.DeviceManager().acquireAvailableDevice()
    session = popart.InferenceSession(
        model.SerializeToString(), popart.DataFlow(1, native.outputs.keys()), device, shapes
    )
    session.prepareDevice()
    anchors = session.initAnchorArrays()
    calls = [lambda: native.run(inputs), lambda: session.run(popart.PyStepIO(inputs, anchors))]
    # The calls alternate, so that both meet the same noise. The minimum leaves out the first, cold round.
    direct, through = np.min([[seconds(call) for call in calls] for _ in range(REPEATS + 1)], axis=0)
    print(f"{name}: a warm run takes {through:.3f} s, {through / direct:.2f}x the native run (goal: {GOAL}x at most)")


if __name__ == "__main__":
    builder_scaling()
    warm_call("bert-base")
