import numpy as np
import pytest
import torch

import ipusim
from ipucompiler.importer.custom import register_op
from oracles import Net, assert_match, device

DOMAIN = "test.custom"


def warp(x, y, power=2):
    return x**power * y


def warp_gradient(g, x, y, power=2):
    return g * power * x ** (power - 1) * y, g * x**power


def moments(x):
    return x.mean(0), (x * x).mean(0)


register_op(DOMAIN, "Warp", warp, cycles_per_element=40, gradient=warp_gradient)
register_op(DOMAIN, "Reverse", lambda x: x[::-1])
register_op(
    DOMAIN,
    "Moments",
    moments,
    results=lambda x: [(x.shape[1:], x.dtype)] * 2,
    cycles=lambda device, x: 1000 + x.size / device.tiles_per_ipu,
    gradient=lambda first, second, x: (first + 2 * x * second) / len(x),
)


def network():
    net = Net()
    warped = net.op("Warp", net.input(8, 40), net.weight(40), domain=DOMAIN, power=3, name="warp")
    mean, square = net.op("Moments", warped, outputs=2, domain=DOMAIN, name="moments")
    return net, net.op("Mul", mean, square)


def in_torch(net):
    x, w = torch.tensor(net.feeds["x0"]), torch.frombuffer(bytearray(net.weights[0].raw_data), dtype=torch.float32)
    mean, square = moments(warp(x, w.requires_grad_(), 3))
    return mean * square, w


@pytest.mark.parametrize("tile_exact", [False, True])
def test_values_and_gradients_match_torch(tile_exact):
    net, loss = network()
    expected, w = in_torch(net)
    expected.sum().backward()
    train = {"optimiser": "sgd", "loss": loss, "weights": ["w0"]}
    executable = ipusim.compile(net.model(), device(7), train=train, outputs=[loss, "Gradient___w0"])
    wanted = {loss: expected.detach().numpy(), "Gradient___w0": w.grad.numpy()}
    assert_match(executable.run(net.feeds, tile_exact=tile_exact), wanted)


def test_costs_are_the_registered_ones_or_else_estimated():
    net, result = network()
    net.op("Reverse", result, domain=DOMAIN, name="reverse")
    rows = {row["name"]: row for row in ipusim.compile(net.model(), "tiny").profile().to_dict()["ops"]}
    assert rows["moments"]["cycles"] == 1000 + 8 * 40 / 4
    assert 40 * 80 < rows["warp"]["cycles_by_kind"]["compute"] < 2 * 40 * 80
    assert [name for name, row in rows.items() if row["estimated"]] == ["reverse"]


def test_popart_reaches_it():
    import popart

    builder, x = popart.Builder(), np.arange(6, dtype=np.float32)
    name = builder.addInputTensor(popart.TensorInfo("FLOAT", [6]))
    [y] = builder.customOp("Warp", 1, DOMAIN, [name, name], {"power": 3})
    builder.addOutputTensor(y)
    flow, ipu = popart.DataFlow(1, [y]), popart.DeviceManager().createIpuModelDevice({})
    session = popart.InferenceSession(builder.getModelProto(), flow, ipu)
    session.prepareDevice()
    anchors = session.initAnchorArrays()
    session.run(popart.PyStepIO({name: x}, anchors))
    np.testing.assert_allclose(anchors[y], x**4)


def test_poptorch_reaches_it():
    import poptorch

    class Model(torch.nn.Module):
        def forward(self, x):
            [warped] = poptorch.custom_op([x, x], "Warp", DOMAIN, 1, [x], {"power": 3})
            return poptorch.custom_op([warped], "Moments", DOMAIN, 1, [x[0], x[0]])

    x = torch.arange(6.0).reshape(2, 3)
    torch.testing.assert_close(tuple(poptorch.inferenceModel(Model())(x)), moments(x**4))


def test_a_kernel_cannot_spoil_its_input_for_other_ops():
    register_op(DOMAIN, "Wipe", lambda x: np.multiply(x, 0, out=x))
    net = Net()
    x = net.input(5)
    y = net.op("Add", net.op("Wipe", x, domain=DOMAIN), x)
    assert_match(ipusim.compile(net.model(), "tiny").run(net.feeds), {y: net.feeds[x]})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"domain": ""}, "a domain of your own"),
        ({"domain": "ai.graphcore", "name": "Scale"}, "is built in"),
        ({"kernel": None}, "`kernel` .* must be a function"),
        ({"cycles": 5}, "`cycles` .* must be a function"),
        ({"cycles_per_element": 0}, "positive number"),
        ({"cycles": lambda *_: 0}, "positive number"),
        ({"results": lambda x: x.shape}, r"list of \(shape, dtype\)"),
        ({"kernel": lambda x: x[1:]}, r"gave float32\[4\]"),
        ({"kernel": lambda x: None}, "gave object"),
    ],
)
def test_faulty_definitions_are_named(arguments, message):
    net = Net()
    net.op("Faulty", net.input(5), domain=DOMAIN)
    with pytest.raises(ipusim.Error, match=message):
        register_op(**{"domain": DOMAIN, "name": "Faulty", "kernel": np.abs, **arguments})
        ipusim.compile(net.model(), "tiny").run(net.feeds)


def test_training_through_an_op_without_a_gradient_is_refused():
    net = Net()
    loss = net.op("Reverse", net.op("Mul", net.input(5), net.weight(5)), domain=DOMAIN)
    with pytest.raises(ipusim.Error, match="Register it with a `gradient`"):
        ipusim.compile(net.model(), "tiny", train={"optimiser": "sgd", "loss": loss, "weights": ["w0"]})
