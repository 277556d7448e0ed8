"""How long values take, against onnxruntime, both on one thread. Run it with `python benchmarks/values.py`.

Name built-in models or ONNX files to time those instead. If OPENBLAS_CORETYPE is set, NumPy may be held to older
instructions than onnxruntime uses; the first line printed says which kernels it runs.
"""

import sys
import warnings

import numpy as np
import onnxruntime
from threadpoolctl import threadpool_info, threadpool_limits
from timing import seconds

import ipusim
from ipusim.models import BUILT_IN, to_onnx

GOALS = {"bert-base": 1.5, "resnet50": 4}
HALF_GOAL = 3
ROUNDS = 9


def compare(name: str) -> None:
    model = to_onnx(name).SerializeToString() if name in BUILT_IN else name
    in_float, in_half = ipusim.compile(name), ipusim.compile(name, precision="fp16")
    rng = np.random.default_rng(0)
    inputs = {key: rng.uniform(0, 2, x.shape).astype(x.dtype) for key, x in in_float.inputs.items()}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options)
    calls = [lambda: session.run(None, inputs), lambda: in_float.run(inputs), lambda: in_half.run(inputs)]
    # The calls alternate, so that all meet the same noise. The minimum leaves out the first, cold round.
    reference, floats, halves = np.min([[seconds(call) for call in calls] for _ in range(ROUNDS)], axis=0)
    goal = f" (goal: {GOALS[name]}x at most)" if name in GOALS else ""
    print(f"{name}: onnxruntime {reference * 1e3:.0f} ms")
    print(f"  float {floats * 1e3:.0f} ms, {floats / reference:.2f}x onnxruntime{goal}")
    print(f"  half  {halves * 1e3:.0f} ms, {halves / floats:.2f}x float (goal: {HALF_GOAL}x at most)")


if __name__ == "__main__":
    warnings.simplefilter("ignore", ipusim.DoesNotFitWarning)
    print("BLAS:", ", ".join(f"{lib['internal_api']} {lib.get('architecture', '')}" for lib in threadpool_info()))
    with threadpool_limits(1):
        for model_name in sys.argv[1:] or GOALS:
            compare(model_name)
