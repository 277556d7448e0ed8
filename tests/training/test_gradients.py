"""Each op's gradient against torch's autograd, on seeded random shapes."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import ipusim
from oracles import Net, assert_match

SEEDS = range(3)


def check_gradients(net, outputs, function, **options):
    """The loss is a random weighting of the outputs, and every float input has its gradient compared."""
    tensors = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in net.feeds.values()]
    results = function(*tensors)
    outputs, results = ([outputs], [results]) if isinstance(outputs, str) else (outputs, results)
    weights = [net.random(*result.shape) for result in results]
    sum((result * torch.tensor(weight)).sum() for result, weight in zip(results, weights, strict=True)).backward()
    terms = [net.op("ReduceSum", net.op("Mul", y, w), keepdims=0) for y, w in zip(outputs, weights, strict=True)]
    loss = net.op("Sum", *terms)
    expected = {
        f"Gradient___{name}": (torch.zeros_like(x) if x.grad is None else x.grad).numpy()
        for name, x in zip(net.feeds, tensors, strict=True)
        if x.requires_grad
    }
    step = ipusim.compile(
        net.model(loss), "tiny", train={"loss": loss, "weights": []}, outputs=expected.keys(), **options
    )
    for tile_exact in False, True:
        assert_match(step.run(net.feeds, tile_exact=tile_exact), expected)


def random_shape(net, rank=None, smallest=1):
    return net.rng.integers(smallest, 6, rank or net.rng.integers(1, 5)).tolist()


def broadcastable(net, shape):
    return [size if net.rng.random() < 0.6 else 1 for size in shape[net.rng.integers(len(shape) + 1) :]]


ANY, POSITIVE, UNIT, ABOVE_ONE = (-2, 2), (0.2, 3), (-0.9, 0.9), (1.2, 3)
UNARY = [
    *((name, getattr(torch, name.lower()), ANY, {}) for name in "Abs Neg Exp Erf Sin Cos Sinh Cosh Tanh Atan".split()),
    *((name, getattr(torch, name.lower()), ANY, {}) for name in "Asinh Relu Sigmoid Floor Ceil Round Sign".split()),
    *((name, getattr(torch, name.lower()), POSITIVE, {}) for name in "Log Sqrt Reciprocal".split()),
    *((name, getattr(torch, name.lower()), UNIT, {}) for name in "Tan Asin Acos Atanh".split()),
    *((name, getattr(F, name.lower()), ANY, {}) for name in "Softplus Softsign Elu Selu Celu Gelu Mish".split()),
    ("Acosh", torch.acosh, ABOVE_ONE, {}),
    ("Gelu", lambda x: F.gelu(x, approximate="tanh"), ANY, {"approximate": "tanh"}),
    ("LeakyRelu", lambda x: F.leaky_relu(x, 0.2), ANY, {"alpha": 0.2}),
    ("HardSwish", F.hardswish, (-4, 4), {}),
    ("HardSigmoid", F.hardsigmoid, (-4, 4), {"alpha": 1 / 6}),
    ("Softmax", lambda x: x.softmax(-1), ANY, {}),
    ("LogSoftmax", lambda x: x.log_softmax(0), ANY, {"axis": 0}),
    ("Identity", lambda x: x, ANY, {}),
]


@pytest.mark.parametrize(("op_type", "function", "interval", "attrs"), UNARY, ids=[case[0] for case in UNARY])
def test_unary(op_type, function, interval, attrs):
    net = Net(len(op_type))
    x = net.feed(net.rng.uniform(*interval, random_shape(net, smallest=2)).astype("f4"))
    check_gradients(net, net.op(op_type, x, **attrs), function)


@pytest.mark.parametrize("op_type", ["Relu", "Elu", "Selu", "LeakyRelu", "Abs"])
def test_at_a_kink(op_type):
    net = Net()
    function = {"LeakyRelu": F.leaky_relu, "Abs": torch.abs}.get(op_type) or getattr(F, op_type.lower())
    check_gradients(net, net.op(op_type, net.feed(np.float32([-1, 0, 0, 2]))), function)


BINARY = {
    **{name: (getattr(torch, name.lower()), {}) for name in ("Add", "Sub", "Mul", "Div", "Pow")},
    "Max": (torch.maximum, {}),
    "Min": (torch.minimum, {}),
    "Mod": (torch.fmod, {"fmod": 1}),
    "Mean": (lambda x, y: (x + y) / 2, {}),
}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("op_type", BINARY)
def test_binary_with_broadcasting(op_type, seed):
    net, (function, attrs) = Net(seed), BINARY[op_type]
    shape = random_shape(net)
    # Few distinct values, so that Max and Min meet ties.
    x, y = (net.feed(net.rng.choice([0.7, 1.1, 2.3], broadcastable(net, shape)).astype("f4")) for _ in range(2))
    check_gradients(net, net.op(op_type, x, y, **attrs), function)


def test_powers_of_zero():
    net = Net()
    x, y = net.feed(np.float32([0, 0, 0, 2])), net.feed(np.float32([0, 1, 2.5, 0]))
    check_gradients(net, net.op("Pow", x, y), torch.pow)


@pytest.mark.parametrize("seed", SEEDS)
def test_selections(seed):
    net = Net(seed)
    shape = random_shape(net, smallest=2)
    chosen = net.feed(net.random(*broadcastable(net, shape)) > 0)
    x, y, low = net.input(*shape), net.input(*broadcastable(net, shape)), net.feed(np.float32(-0.3))
    outputs = [net.op("Where", chosen, x, y), net.op("Clip", x, low, np.float32(0.5)), net.op("PRelu", x, y)]

    def function(chosen, x, y, low):
        return torch.where(chosen, x, y), x.clamp(low, torch.tensor(0.5)), torch.where(x > 0, x, x * y)

    check_gradients(net, outputs, function)


def product(x, axes, keep):
    for axis in axes:
        x = x.prod(axis, True)
    return x if keep else x.squeeze(axes)


REDUCTIONS = {
    "Sum": torch.sum,
    "Mean": torch.mean,
    "Max": torch.amax,
    "Min": torch.amin,
    "Prod": product,
    "LogSumExp": torch.logsumexp,
    "SumSquare": lambda x, *where: (x * x).sum(*where),
    "L1": lambda x, *where: torch.linalg.vector_norm(x, 1, *where),
    "L2": lambda x, *where: torch.linalg.vector_norm(x, 2, *where),
}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", REDUCTIONS)
def test_reductions_with_ties_and_zeros(kind, seed):
    net = Net(seed)
    shape = random_shape(net)
    axes, keep = net.rng.permutation(len(shape))[: seed + 1].tolist(), bool(seed % 2)
    x = net.feed(net.rng.choice([-1.5, -1, 0, 0.5, 1, 2], shape).astype("f4"))
    check_gradients(net, net.op("Reduce" + kind, x, axes, keepdims=keep), lambda x: REDUCTIONS[kind](x, axes, keep))


def test_the_norm_of_zeros():
    net = Net()
    check_gradients(net, net.op("ReduceL2", net.feed(np.float32([[0, 0], [3, 4]])), [1]), lambda x: x.norm(2, 1, True))


@pytest.mark.parametrize("seed", range(8))
def test_matmul(seed):
    net = Net(seed)
    (m, k, n), batch = net.rng.integers(1, 20, 3).tolist(), random_shape(net, 2)
    x = net.input(*([k] if seed == 0 else [*broadcastable(net, batch), m, k]))
    w = net.input(*([k] if seed == 1 else [*broadcastable(net, batch), k, n]))
    check_gradients(net, net.op("MatMul", x, w), torch.matmul)


def test_gemm():
    net = Net()
    y = net.op("Gemm", net.input(7, 5), net.input(3, 7), net.input(3), transA=1, transB=1, alpha=0.5, beta=2.0)
    check_gradients(net, y, lambda x, w, bias: 0.5 * x.T @ w.T + 2 * bias)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_convolution(seed, transposed):
    net, rank = Net(seed), (2, 1, 2, 3)[seed % 4]
    groups, ins, outs, batch = net.rng.integers(1, 4, 4).tolist()
    kernel, strides, dilations, pads = (net.rng.integers(low, 3 + low, rank).tolist() for low in (1, 1, 1, 0))
    x = net.input(batch, groups * ins, *net.rng.integers(7, 10, rank))
    w = net.input(*((groups * ins, outs) if transposed else (groups * outs, ins)), *kernel)
    attrs = {"strides": strides, "dilations": dilations, "pads": pads * 2, "group": groups}
    y = net.op("ConvTranspose" if transposed else "Conv", x, w, net.input(groups * outs), **attrs)
    convolve = getattr(F, f"conv{'_transpose' * transposed}{rank}d")
    check_gradients(net, y, lambda *xs: convolve(*xs, stride=strides, padding=pads, dilation=dilations, groups=groups))


@pytest.mark.parametrize("seed", range(8))
def test_pooling(seed):
    net = Net(seed)
    kernel, strides = net.rng.integers(2, 4, 2).tolist(), net.rng.integers(1, 4, 2).tolist()
    pad, ceil, dilation = seed % 2, bool(seed & 2), 1 + seed // 6
    # Whole numbers, so that windows have ties.
    x = net.feed(net.random(2, 3, *net.rng.integers(6, 11, 2)).round())
    attrs = {"kernel_shape": kernel, "strides": strides, "pads": [pad] * 4, "ceil_mode": ceil}
    outputs = [
        net.op("MaxPool", x, dilations=[dilation] * 2, **attrs),
        net.op("AveragePool", x, count_include_pad=seed > 3, **attrs),
        net.op("GlobalAveragePool", x),
    ]

    def function(x):
        largest = F.max_pool2d(x, kernel, strides, pad, dilation, ceil)
        return largest, F.avg_pool2d(x, kernel, strides, pad, ceil, seed > 3), x.mean((2, 3), True)

    check_gradients(net, outputs, function)


NORMS = {
    "BatchNormalization": (lambda x, *affine: F.batch_norm(x, None, None, *affine, True), {"training_mode": 1}),
    "InstanceNormalization": (lambda x, *affine: F.instance_norm(x, None, None, *affine), {}),
    "GroupNormalization": (lambda x, *affine: F.group_norm(x, 2, *affine), {"num_groups": 2}),
    "LayerNormalization": (lambda x, *affine: F.layer_norm(x, [6], *affine), {}),
}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("op_type", NORMS)
def test_norms(op_type, seed):
    net, (function, attrs) = Net(seed), NORMS[op_type]
    inputs = [net.input(seed + 2, 6, *random_shape(net, 2)[:seed], 6), net.input(6), net.input(6)]
    statistics = [np.zeros(6, "f4"), np.ones(6, "f4")] if op_type == "BatchNormalization" else []
    check_gradients(net, net.op(op_type, *inputs, *statistics, **attrs), function)


def test_a_norms_statistics():
    net = Net()
    outputs = net.op("LayerNormalization", net.input(4, 7), np.ones(7, "f4"), outputs=3)
    check_gradients(
        net, outputs, lambda x: (F.layer_norm(x, [7]), x.mean(1, True), (x.var(1, False, True) + 1e-5).rsqrt())
    )


def test_local_response_norm():
    net = Net()
    y = net.op("LRN", net.input(2, 7, 3, 3), size=3, alpha=0.5)
    check_gradients(net, y, lambda x: F.local_response_norm(x, 3, alpha=0.5))


ROWS = np.array([[2, 0, 2], [3, -1, 1]])
PICKS = np.arange(4 * 2 * 6).reshape(4, 2, 6) % 3
MOVES = {
    "Transpose": ([], {"perm": [2, 0, 1]}, lambda x: x.permute(2, 0, 1)),
    "Reshape": ([[10, -1]], {}, lambda x: x.reshape(10, -1)),
    "Slice": ([[1, -1], [5, -9], [2, 1], [3, -2]], {}, lambda x: x[:, :, 1:5:3].flip(1)[:, ::2]),
    "Expand": ([[2, 1, 1, 1]], {}, lambda x: x.expand(2, -1, -1, -1)),
    "Tile": ([[2, 1, 3]], {}, lambda x: x.repeat(2, 1, 3)),
    "Gather": ([ROWS], {"axis": 1}, lambda x: x[:, ROWS]),
    "GatherElements": ([PICKS], {"axis": 1}, lambda x: x.gather(1, torch.tensor(PICKS))),
    "GatherND": ([[[0, 1], [3, 4], [0, 1]]], {}, lambda x: x[[0, 3, 0], [1, 4, 1]]),
    "Pad": ([[0, 0, 2, 0, 0, 1]], {"mode": "reflect"}, lambda x: F.pad(x, (2, 1), "reflect")),
    "CumSum": ([1], {}, lambda x: x.cumsum(1)),
    "Trilu": ([], {}, torch.triu),
    "Resize": (["", np.float32([1, 1, 2])], {"mode": "linear"}, lambda x: F.interpolate(x, None, 2, "linear")),
    "Einsum": ([], {"equation": "abc->ca"}, lambda x: x.sum(1).T),
    "LpNormalization": ([], {}, lambda x: F.normalize(x, dim=-1)),
    "Cast": ([], {"to": 1}, lambda x: x),
}


@pytest.mark.parametrize("op_type", MOVES)
def test_moving_elements(op_type):
    net, (settings, attrs, function) = Net(), MOVES[op_type]
    check_gradients(net, net.op(op_type, net.input(4, 5, 6), *settings, **attrs), function)


def test_splitting_and_joining():
    net = Net()
    first, _, last = net.op("Split", net.input(3, 9), [2, 3, 4], axis=1, outputs=3)
    joined = net.op("Concat", last, net.input(3, 0), first, last, axis=1)
    check_gradients(net, joined, lambda x, empty: torch.cat([x[:, 5:], empty, x[:, :2], x[:, 5:]], 1))


def test_top_k():
    net = Net()
    check_gradients(net, net.op("TopK", net.input(4, 9), [3], outputs=2)[0], lambda x: x.topk(3)[0])


@pytest.mark.parametrize("reduction", ["none", "add"])
def test_scatter(reduction):
    net = Net()
    places = np.array([[2, 0, 1], [0, 3, 2]])
    y = net.op("ScatterElements", net.input(4, 3), places, net.input(2, 3), reduction=reduction)
    scatter = torch.scatter_add if reduction == "add" else torch.scatter
    check_gradients(net, y, lambda x, updates: scatter(x, 0, torch.tensor(places), updates))


def test_embedding_with_repeated_rows():
    net = Net()
    y = net.op("Gather", net.input(30, 8), net.feed(net.rng.integers(0, 30, (5, 9))))
    check_gradients(net, y, lambda table, rows: table[rows])


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize(
    ("op_type", "loss"), [("SoftmaxCrossEntropyLoss", F.cross_entropy), ("NegativeLogLikelihoodLoss", F.nll_loss)]
)
def test_losses(op_type, loss, reduction):
    net = Net()
    class_weights = np.float32([1, 2, 0.5, 3, 1])
    inputs = net.input(6, 5, 2), net.feed(net.rng.integers(0, 5, (6, 2)))
    y = net.op(op_type, *inputs, class_weights, reduction=reduction, ignore_index=1)
    check_gradients(net, y, lambda *xs: loss(*xs, torch.tensor(class_weights), reduction=reduction, ignore_index=1))


@pytest.mark.parametrize("recompute", [False, True])
def test_dropout_passes_the_gradient_where_it_passed_the_value(recompute):
    net = Net()
    x = y = net.input(40, 50)
    for _ in range(4):
        y = net.op("Dropout", y, np.float32(0.25))
    step = ipusim.compile(net.model(), "tiny", train="sgd", outputs=[y, f"Gradient___{x}"], recompute=recompute)
    result, gradient = step.run(net.feeds).values()
    assert np.mean(result != 0) == pytest.approx(0.75**4, abs=0.04)
    assert_match({x: gradient}, {x: result / np.float32(0.75**4)})


def test_gradients_of_results_on_the_way():
    net = Net()
    x = net.input(5)
    same = net.op("Identity", x)
    aside = net.op("Exp", x)
    loss = net.op("Add", net.op("Mul", same, same), x)
    names = [f"Gradient___{name}" for name in (x, same, aside, loss)]
    step = ipusim.compile(net.model(), "tiny", train={"loss": loss, "loss_scaling": 4}, outputs=names)
    values = net.feeds[x]
    assert_match(
        step.run(net.feeds), dict(zip(names, [8 * values + 4, 8 * values, 0 * values, 0 * values + 4], strict=True))
    )
