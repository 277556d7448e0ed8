"""The architectures of the built-in models."""

from collections.abc import Sequence
from itertools import pairwise

from onnx import TensorProto

from ipucompiler.importer.model_files import Model
from ipusim.models.sketch import Sketch


def matmul(name: str, m: int, k: int, n: int, batched: bool = False) -> Model:
    net, batch = Sketch(name), ["batch"] * batched
    net.node("MatMul", "y", net.input("x", [*batch, m, k]), net.weight("w", [k, n], k**-0.5))
    net.graph.node[0].name = "matmul"
    return net.finish({"y": [*batch, m, n]})


def _dense(net: Sketch, name: str, x: str, inputs: int, outputs: int) -> str:
    product = net.node("MatMul", f"{name}.matmul", x, net.weight(f"{name}.weight", [inputs, outputs], inputs**-0.5))
    return net.node("Add", name, product, net.weight(f"{name}.bias", [outputs], 0.02))


def mlp(name: str, widths: Sequence[int] = (784, 1024, 1024, 10)) -> Model:
    net = Sketch(name)
    x = net.input("x", ["batch", widths[0]])
    for layer, (inputs, outputs) in enumerate(pairwise(widths[:-1])):
        x = net.node("Relu", f"relu{layer}", _dense(net, f"fc{layer}", x, inputs, outputs))
    return net.finish({_dense(net, "logits", x, widths[-2], widths[-1]): ["batch", widths[-1]]}, batch=1)


def resnet(name: str, blocks: Sequence[int], bottleneck: bool, norm_groups: int | None = None) -> Model:
    """He et al. (2016), with the stride on a bottleneck's 3x3 convolution ("v1.5"). Batch norm, or group norm."""
    net = Sketch(name)

    def conv(name: str, x: str, inputs: int, outputs: int, kernel: int, stride: int = 1, gain: float = 1) -> str:
        weight = net.weight(f"{name}.weight", [outputs, inputs, kernel, kernel], (2 / inputs) ** 0.5 / kernel)
        geometry = {"kernel_shape": [kernel] * 2, "strides": [stride] * 2, "pads": [kernel // 2] * 4}
        x = net.node("Conv", name, x, weight, **geometry)
        means = {"scale": gain, "bias": 0} | ({} if norm_groups else {"mean": 0, "variance": 1})
        parameters = [net.weight(f"{name}.norm.{key}", [outputs], 0.05, mean) for key, mean in means.items()]
        if norm_groups:
            return net.node("GroupNormalization", f"{name}.norm", x, *parameters, num_groups=norm_groups)
        return net.node("BatchNormalization", f"{name}.norm", x, *parameters)

    x = net.node("Relu", "stem.relu", conv("stem", net.input("x", ["batch", 3, 224, 224]), 3, 64, 7, stride=2))
    x, channels = net.node("MaxPool", "stem.pool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), 64
    for stage, count in enumerate(blocks):
        width = 64 << stage
        for block in range(count):
            prefix, stride = f"layer{stage + 1}.{block}", 2 if stage and not block else 1
            layers = (
                [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
                if bottleneck
                else [(width, 3, stride), (width, 3, 1)]
            )
            y, inputs = x, channels
            for number, (outputs, kernel, step) in enumerate(layers, start=1):
                is_last = number == len(layers)
                y = conv(f"{prefix}.conv{number}", y, inputs, outputs, kernel, step, gain=0.25 if is_last else 1)
                y, inputs = y if is_last else net.node("Relu", f"{prefix}.relu{number}", y), outputs
            if stride > 1 or channels != inputs:
                x = conv(f"{prefix}.shortcut", x, channels, inputs, 1, stride)
            x, channels = net.node("Relu", f"{prefix}.relu", net.node("Add", f"{prefix}.add", y, x)), inputs
    x = net.node("Flatten", "flatten", net.node("GlobalAveragePool", "pool", x))
    return net.finish({_dense(net, "logits", x, channels, 1000): ["batch", 1000]}, batch=1)


def bert(name: str, layers: int, width: int, heads: int, vocabulary: int = 30522, gelu: str = "tanh") -> Model:
    """Devlin et al. (2019): the embeddings and the encoder, with GELU in the tanh form of the original code."""
    net = Sketch(name)

    def layer_norm(name: str, x: str) -> str:
        scale, bias = net.weight(f"{name}.scale", [width], 0.05, 1), net.weight(f"{name}.bias", [width], 0.02)
        return net.node("LayerNormalization", name, x, scale, bias, epsilon=1e-12)

    def split_heads(name: str, x: str, perm: list[int]) -> str:
        by_head = net.node("Reshape", f"{name}.split", _dense(net, name, x, width, width), "head_shape")
        return net.node("Transpose", f"{name}.heads", by_head, perm=perm)

    net.constant("head_shape", [0, 0, heads, width // heads])
    net.constant("model_shape", [0, 0, width])
    net.constant("score_scale", (width // heads) ** -0.5)
    tokens = net.input("input_ids", ["batch", "sequence"], TensorProto.INT64)
    words = net.node("Gather", "embed.words", net.weight("embed.words.table", [vocabulary, width], 0.02), tokens)
    length = net.node("Shape", "embed.length", tokens, start=1)
    table = net.weight("embed.positions.table", [512, width], 0.02)
    positions = net.node("Slice", "embed.positions", table, net.constant("zero", [0]), length)
    x = layer_norm("embed.norm", net.node("Add", "embed.add", words, positions))
    for layer in range(layers):
        prefix = f"layer{layer}"
        query = split_heads(f"{prefix}.query", x, [0, 2, 1, 3])
        scores = net.node("MatMul", f"{prefix}.scores", query, split_heads(f"{prefix}.key", x, [0, 2, 3, 1]))
        weights = net.node("Softmax", f"{prefix}.softmax", net.node("Mul", f"{prefix}.scale", scores, "score_scale"))
        context = net.node("MatMul", f"{prefix}.context", weights, split_heads(f"{prefix}.value", x, [0, 2, 1, 3]))
        context = net.node("Transpose", f"{prefix}.tokens", context, perm=[0, 2, 1, 3])
        attended = _dense(
            net, f"{prefix}.project", net.node("Reshape", f"{prefix}.merge", context, "model_shape"), width, width
        )
        x = layer_norm(f"{prefix}.norm1", net.node("Add", f"{prefix}.add1", attended, x))
        hidden = net.node("Gelu", f"{prefix}.gelu", _dense(net, f"{prefix}.up", x, width, 4 * width), approximate=gelu)
        x = layer_norm(
            f"{prefix}.norm2",
            net.node("Add", f"{prefix}.add2", _dense(net, f"{prefix}.down", hidden, 4 * width, width), x),
        )
    return net.finish({net.node("Identity", "hidden_states", x): ["batch", "sequence", width]}, batch=1, sequence=128)
