"""Seeded random graphs with awkward shapes: primes, 1s, groups, uneven padding and skip connections."""

import math

import numpy as np

from oracles import Net, onnxruntime_outputs

SIZES = [1, 2, 3, 5, 7, 8, 13, 16, 17, 31]


class RandomGraph(Net):
    def __init__(self, seed, layers=6, dtype=np.float32):
        super().__init__(seed, dtype=dtype)
        self.shape = (self.pick(SIZES[:4]), *(self.pick(SIZES) for _ in range(self.pick([1, 2, 3, 3]))))
        self.x = self.input(*self.shape)
        earlier = {}
        for _ in range(layers):
            if self.shape in earlier and self.pick([False, True]):
                self.x = self.op("Add", self.x, earlier[self.shape])
            earlier[self.shape] = self.x
            self.x = self.pick(self.layers())()
            self.shape = onnxruntime_outputs(self.model(self.x), self.feeds)[self.x].shape

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def layers(self):
        shrinking = [self.slice, self.reduce, self.reshape, self.transpose, self.elementwise, self.norm]
        if math.prod(self.shape) > 20_000:
            return shrinking
        windows = [self.conv, self.conv, self.conv, self.pool] * (len(self.shape) > 2)
        return [*shrinking, *windows, self.matmul, self.matmul, self.concat, self.pad, self.gather]

    def axis(self):
        return self.pick(range(len(self.shape)))

    def window(self):
        field = self.shape[2:]
        kernel = [self.pick(range(1, min(size, 4) + 1)) for size in field]
        pads = [self.pick(range(taps)) for taps in kernel * 2]
        return {"kernel_shape": kernel, "pads": pads, "strides": [self.pick([1, 1, 2, 3]) for _ in field]}

    def conv(self):
        channels, window = self.shape[1], self.window()
        groups = self.pick([1, *(count for count in range(1, channels + 1) if channels % count == 0)])
        outputs = groups * self.pick(SIZES if groups == 1 else SIZES[:3])
        kernel = window["kernel_shape"]
        dilations = [self.pick([1, 2]) if 2 * k <= n else 1 for k, n in zip(kernel, self.shape[2:], strict=True)]
        weight = self.weight(
            outputs, channels // groups, *kernel, scale=(channels // groups * math.prod(kernel)) ** -0.5
        )
        return self.op("Conv", self.x, weight, self.weight(outputs), group=groups, dilations=dilations, **window)

    def pool(self):
        if self.pick([False, True]):
            return self.op("MaxPool", self.x, **self.window())
        return self.op("AveragePool", self.x, count_include_pad=self.pick([0, 1]), **self.window())

    def matmul(self):
        batch = [self.pick([1, size]) for size in self.shape[:-2]][self.pick([0, 1, 2]) :]
        return self.op(
            "MatMul", self.x, self.weight(*batch, self.shape[-1], self.pick([*SIZES, 67]), scale=self.shape[-1] ** -0.5)
        )

    def elementwise(self):
        shape = [self.pick([1, size]) for size in self.shape][self.axis() :]
        other = self.pick([self.input, self.weight])(*shape)
        return self.op(
            self.pick(["Relu", "Tanh", "Gelu", "Abs"]), self.op(self.pick(["Add", "Mul", "Sub", "Max"]), self.x, other)
        )

    def norm(self):
        if self.shape[-1] < 5 or self.pick([False, True]):
            return self.op("Softmax", self.x, axis=self.axis())
        return self.op(
            "LayerNormalization", self.x, self.weight(self.shape[-1]), self.weight(self.shape[-1]), epsilon=0.1
        )

    def reduce(self):
        return self.op(self.pick(["ReduceSum", "ReduceMax", "ReduceMean"]), self.x, sorted({self.axis(), self.axis()}))

    def transpose(self):
        return self.op("Transpose", self.x, perm=self.rng.permutation(len(self.shape)).tolist())

    def reshape(self):
        sizes = self.rng.permutation(self.shape).tolist()
        return self.op("Reshape", self.x, [sizes[0] * sizes[1], *sizes[2:]] if len(sizes) > 3 else sizes)

    def slice(self):
        axis, step = self.axis(), self.pick([1, 2, -1, -3])
        return self.op("Slice", self.x, [self.pick(range(self.shape[axis]))], [step * 999], [axis], [step])

    def concat(self):
        return self.op("Concat", self.x, self.op("Neg", self.x), self.x, axis=self.axis())

    def pad(self):
        mode = self.pick(["constant", "edge", "reflect"])
        pads = [self.pick(range(min(size, 3))) for size in self.shape * 2]
        return self.op("Pad", self.x, pads, mode=mode)

    def gather(self):
        axis = self.axis()
        indices = self.rng.integers(-self.shape[axis], self.shape[axis], self.pick(SIZES))
        return self.op("Gather", self.x, self.pick([self.feed, self.constant])(indices), axis=axis)
