"""Small models, each written twice: as ONNX and as a torch function of the same weights."""

from itertools import pairwise

import numpy as np
import onnx
import torch
from torch.nn import functional as F

import ipusim
from oracles import Net


class Twin:
    """`forward(weights, x)` gives torch's scores; the loss is their cross entropy."""

    def __init__(self, net, scores, forward, classes, statistics=()):
        labels = net.feed(np.zeros(len(net.feeds["x0"]), np.int64))
        picked = net.op("GatherElements", net.op("LogSoftmax", scores), net.op("Unsqueeze", labels, [1]), axis=1)
        self.loss = net.op("Neg", net.op("ReduceMean", picked, keepdims=0))
        self.net, self.forward, self.classes, self.model = net, forward, classes, net.model()
        stored = {x.name: onnx.numpy_helper.to_array(x) for x in net.weights}
        self.start = {name: x for name, x in stored.items() if x.dtype.kind == "f" and x.ndim}
        self.trained = [name for name in self.start if name not in statistics]

    def batches(self, *leading):
        rng, example = np.random.default_rng(1), self.net.feeds["x0"]
        shape = (*leading, *example.shape)
        x = (
            rng.integers(0, 20, shape)
            if example.dtype.kind == "i"
            else rng.standard_normal(shape).astype(example.dtype)
        )
        return {"x0": x, "x1": rng.integers(0, self.classes, (*leading, len(example)))}

    def compile(self, train, device="tiny", **options):
        return ipusim.compile(self.model, device, train={"loss": self.loss, **train}, **options)

    def tensors(self):
        return {name: torch.tensor(x, requires_grad=name in self.trained) for name, x in self.start.items()}

    def torch_loss(self, tensors, x, labels):
        return F.cross_entropy(self.forward(tensors, torch.tensor(x)), torch.tensor(labels))

    def train_in_torch(self, make_optimiser, batches, before_step=lambda step, optimiser: None):
        tensors = self.tensors()
        optimiser = make_optimiser([tensors[name] for name in self.trained])
        for step, batch in enumerate(zip(*batches.values(), strict=True)):
            optimiser.zero_grad()
            self.torch_loss(tensors, *batch).backward()
            before_step(step, optimiser)
            optimiser.step()
        return {name: x.detach().numpy() for name, x in tensors.items()}

    def weights_of(self, executable):
        return {name: executable.variables[name] for name in self.start}


def dense(net, x, inputs, outputs, bias=True):
    weight = net.weight(inputs, outputs, scale=inputs**-0.5)
    y = net.op("MatMul", x, weight)
    if not bias:
        return y, lambda w, x: x @ w[weight]
    shift = net.weight(outputs, scale=0.1)
    return net.op("Add", y, shift), lambda w, x: x @ w[weight] + w[shift]


def mlp(widths=(9, 17, 13, 11, 5), batch=6, dtype=np.float32):
    net = Net(dtype=dtype)
    x, layers = net.feed(np.zeros((batch, widths[0]), dtype)), []
    for inputs, outputs in pairwise(widths):
        x, layer = dense(net, x, inputs, outputs)
        x = net.op("Tanh", x)
        layers.append(layer)

    def forward(w, x):
        for layer in layers:
            x = layer(w, x).tanh()
        return x

    return Twin(net, x, forward, widths[-1])


def cnn():
    net = Net()
    first, second, bias = net.weight(6, 3, 3, 3, scale=0.3), net.weight(8, 3, 3, 3, scale=0.2), net.weight(8, scale=0.1)
    scale, shift, mean, variance = net.weight(6), net.weight(6), net.weight(6), net.constant(np.ones(6, "f4"))
    y = net.op("Conv", net.input(5, 3, 10, 10), first, pads=[1] * 4)
    y = net.op("BatchNormalization", y, scale, shift, mean, variance, training_mode=1, momentum=0.8)
    y = net.op("MaxPool", net.op("Relu", y), kernel_shape=[2, 2], strides=[2, 2])
    y = net.op("Flatten", net.op("Tanh", net.op("Conv", y, second, bias, strides=[2, 2], group=2)))
    scores, head = dense(net, y, 32, 4)

    def forward(w, x):
        x = F.conv2d(x, w[first], padding=1)
        # ONNX keeps the biased variance, where torch would keep the unbiased one.
        w[variance].lerp_(x.detach().var((0, 2, 3), False), 0.2)
        x = F.batch_norm(x, w[mean], torch.ones(6), w[scale], w[shift], True, 0.2)
        return head(w, F.conv2d(F.max_pool2d(x.relu(), 2), w[second], w[bias], 2, groups=2).tanh().flatten(1))

    return Twin(net, scores, forward, 4, statistics=(mean, variance))


def transformer(batch=3, length=5, width=8, heads=2):
    """Keys have no bias: its true gradient is zero, and adaptive optimisers would amplify the rounding noise."""
    net = Net()
    table, scale, shift = net.weight(20, width), net.weight(width), net.weight(width)
    x = net.op("Gather", table, net.feed(np.zeros((batch, length), np.int64)))
    parts = [dense(net, x, width, width, bias) for bias in (True, False, True)]
    query, key, value = (
        net.op("Transpose", net.op("Reshape", y, [batch, length, heads, -1]), perm=perm)
        for (y, _), perm in zip(parts, [(0, 2, 1, 3), (0, 2, 3, 1), (0, 2, 1, 3)], strict=True)
    )
    attention = net.op("Softmax", net.op("Mul", net.op("MatMul", query, key), np.float32((width // heads) ** -0.5)))
    mixed = net.op("Transpose", net.op("MatMul", attention, value), perm=[0, 2, 1, 3])
    x = net.op("LayerNormalization", net.op("Add", x, net.op("Reshape", mixed, [batch, length, width])), scale, shift)
    hidden, up = dense(net, x, width, 2 * width)
    y, down = dense(net, net.op("Gelu", hidden), 2 * width, width)
    # The output layer shares the embedding table.
    scores = net.op("Gemm", net.op("ReduceMean", net.op("Add", x, y), [1], keepdims=0), table, transB=1, alpha=0.3)

    def forward(w, tokens):
        x = w[table][tokens]
        by_head = [layer(w, x).reshape(batch, length, heads, -1).transpose(1, 2) for _, layer in parts]
        x = x + F.scaled_dot_product_attention(*by_head).transpose(1, 2).flatten(2)
        x = F.layer_norm(x, [width], w[scale], w[shift])
        return 0.3 * (x + down(w, F.gelu(up(w, x)))).mean(1) @ w[table].T

    return Twin(net, scores, forward, 20)
