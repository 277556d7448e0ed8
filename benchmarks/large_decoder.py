"""Profiles a 7-billion-parameter decoder whose weights are absent. Run it with `python benchmarks/large_decoder.py`.

It has the sizes of LLaMA 7B (Touvron et al., 2023), and is written in plain ops, as exporters write it.
"""

import json
import sys
import tempfile
from itertools import count
from pathlib import Path

import numpy as np
import onnx
from timing import measure

from ipusim.models.sketch import Sketch

LAYERS, WIDTH, HEADS, HIDDEN, VOCABULARY, TOKENS = 32, 4096, 32, 11008, 32000, 128
TIME_GOAL, MEMORY_GOAL_MIB = 5, 1024
ROUNDS = 3


def decoder() -> onnx.ModelProto:
    net, numbers, head = Sketch("decoder"), count(), WIDTH // HEADS

    def op(op_type: str, *inputs: object, **attrs: object) -> str:
        names = [x if isinstance(x, str) else net.constant(f"constant{next(numbers)}", x) for x in inputs]
        return net.node(op_type, f"{op_type}{next(numbers)}", *names, **attrs)

    def weight(*shape: int) -> str:
        stored = net.graph.initializer.add(name=f"weight{next(numbers)}", dims=shape, data_type=onnx.TensorProto.FLOAT)
        stored.data_location = onnx.TensorProto.EXTERNAL
        stored.external_data.add(key="location", value="absent.bin")
        return stored.name

    def norm(x: str) -> str:
        deviation = op("Sqrt", op("Add", op("ReduceMean", op("Pow", x, 2.0), [-1]), 1e-6))
        return op("Mul", weight(WIDTH), op("Mul", x, op("Div", 1.0, deviation)))

    def heads(x: str) -> str:
        projected = op("MatMul", x, weight(WIDTH, WIDTH))
        return op("Transpose", op("Reshape", projected, [1, TOKENS, HEADS, head]), perm=[0, 2, 1, 3])

    def rotate(x: str) -> str:
        low, high = op("Slice", x, [0], [head // 2], [3]), op("Slice", x, [head // 2], [head], [3])
        return op("Add", op("Mul", x, cos), op("Mul", op("Concat", op("Neg", high), low, axis=3), sin))

    cos, sin = weight(TOKENS, head), weight(TOKENS, head)
    mask = net.constant("mask", np.triu(np.full((TOKENS, TOKENS), -3.4e38), 1))
    x = op("Gather", weight(VOCABULARY, WIDTH), net.input("input_ids", [1, TOKENS], onnx.TensorProto.INT64))
    for _ in range(LAYERS):
        y = norm(x)
        scores = op("MatMul", rotate(heads(y)), op("Transpose", rotate(heads(y)), perm=[0, 1, 3, 2]))
        context = op("MatMul", op("Softmax", op("Add", op("Mul", scores, head**-0.5), mask)), heads(y))
        merged = op("Reshape", op("Transpose", context, perm=[0, 2, 1, 3]), [1, TOKENS, WIDTH])
        x = op("Add", x, op("MatMul", merged, weight(WIDTH, WIDTH)))
        y = norm(x)
        gate, up = op("MatMul", y, weight(WIDTH, HIDDEN)), op("MatMul", y, weight(WIDTH, HIDDEN))
        x = op("Add", x, op("MatMul", op("Mul", op("Mul", gate, op("Sigmoid", gate)), up), weight(HIDDEN, WIDTH)))
    return net.finish({op("MatMul", norm(x), weight(WIDTH, VOCABULARY)): [1, TOKENS, VOCABULARY]}).proto


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        path, proto = Path(folder, "decoder.onnx"), decoder()
        path.write_bytes(proto.SerializeToString())
        command = (sys.executable, "-m", "ipusim", "run", "--json", "-")
        rounds = [(measure(*command, "bert-base"), measure(*command, path)) for _ in range(ROUNDS)]
    bert, large = map(min, zip(*rounds, strict=True))
    parameters = sum(np.prod(stored.dims) for stored in proto.graph.initializer)
    print(f"{parameters / 1e9:.1f} billion parameters; fits: {json.loads(large.out)['memory']['fits']}")
    print(f"time:   {large.seconds:.1f} s, {large.seconds / bert.seconds:.1f}x bert-base (goal: {TIME_GOAL}x at most)")
    print(f"memory: {large.peak_mib:.0f} MiB (goal: under {MEMORY_GOAL_MIB})")
