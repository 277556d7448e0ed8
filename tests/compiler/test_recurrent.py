import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import ipusim
from oracles import Net, assert_match, check, device

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def layer(kind, steps=5, batch=3, width=6, hidden=7, lengths=None, bare=False, dtype=np.float32, **attrs):
    net, ways = Net(dtype=dtype), 1 + (attrs.get("direction") == "bidirectional")
    rows, scale = GATES[kind] * hidden, hidden**-0.5
    order = (lambda a, b: (b, a)) if attrs.get("layout") else (lambda a, b: (a, b))
    inputs = [net.input(*order(steps, batch), width)]
    inputs += [net.weight(ways, rows, size, scale=scale) for size in (width, hidden)]
    if not bare:
        inputs += [net.weight(ways, 2 * rows), "" if lengths is None else net.feed(np.int32(lengths))]
        inputs += [net.input(*order(ways, batch), hidden)]
        if kind == "LSTM":
            inputs += [net.input(*order(ways, batch), hidden), net.weight(ways, 3 * hidden)]
    net.op(kind, *inputs, outputs=2 + (kind == "LSTM"), hidden_size=hidden, name="layer", **attrs)
    return net


@pytest.mark.parametrize("kind", GATES)
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("given", [{"bare": True}, {}, {"lengths": [5, 0, 2]}, {"clip": 0.4}], ids=str)
def test_layers_match_onnxruntime(kind, direction, given):
    check(layer(kind, direction=direction, **given))


@pytest.mark.parametrize(
    ("kind", "attrs"),
    [
        ("GRU", {"linear_before_reset": 1}),
        ("GRU", {"linear_before_reset": 1, "bare": True, "direction": "bidirectional"}),
        ("LSTM", {"input_forget": 1}),
        ("RNN", {"activations": ["Relu", "Softsign"], "direction": "bidirectional"}),
        ("GRU", {"activations": ["Softsign", "ScaledTanh"], "activation_alpha": [0.7], "activation_beta": [1.3]}),
        (
            "LSTM",
            {
                "activations": ["HardSigmoid", "LeakyRelu", "Affine"],
                "activation_alpha": [0.3, 0.1, 0.5],
                "activation_beta": [0.4, 0.2],
            },
        ),
    ],
    ids=str,
)
def test_attributes_match_onnxruntime(kind, attrs):
    check(layer(kind, **attrs))


@pytest.mark.parametrize("kind", GATES)
def test_batch_first_is_the_same_layer_transposed(kind):
    usual, turned = (layer(kind, direction="bidirectional", layout=layout) for layout in (0, 1))
    feeds = {name: value.swapaxes(0, 1) for name, value in usual.feeds.items()}
    expected = check(usual).run(usual.feeds)
    expected = {name: np.moveaxis(value, -2, 0) for name, value in expected.items()}
    assert_match(ipusim.compile(turned.model(), "tiny").run(feeds, tile_exact=True), expected)


def test_half_precision_follows_the_reference():
    net = layer("LSTM", bare=True, dtype=np.float16)
    model = net.model("layer:0")
    [expected] = ReferenceEvaluator(model).run(None, net.feeds)
    assert_match(ipusim.compile(model, "tiny").run(net.feeds), {"layer:0": expected})


def test_a_long_sequence_spreads_over_the_tiles():
    executable = check(layer("GRU", steps=40, batch=1, hidden=8), target=device(16, tile_bytes=32768))
    [loop] = [op for op in executable.graph.ops if op.type == "Loop"]
    stack, state = (executable.program.lowered.placed[x].layout for x in loop.outputs[::-1])
    assert np.count_nonzero(stack.elements) > np.count_nonzero(state.elements)


def test_steps_cost_time_but_no_code_and_every_product_is_counted():
    short, long = (ipusim.compile(layer("LSTM", steps, 8, 64, 64).model(), device(64)) for steps in (50, 100))
    assert 1.7 < long.profile().seconds / short.profile().seconds < 2.1
    assert len(list(long.graph.all_ops())) == len(list(short.graph.all_ops()))
    [row] = long.profile().to_dict()["ops"]
    assert row["flops"] == 2 * 100 * 8 * (64 + 64) * 4 * 64
    assert row["plan"] and not row["estimated"]


@pytest.mark.parametrize(
    ("attrs", "message"),
    [({"direction": "up"}, "direction must be"), ({"activations": ["Swish"]}, "'Swish' is none of")],
)
def test_bad_attributes_are_named(attrs, message):
    with pytest.raises(ipusim.Error, match=message):
        ipusim.compile(layer("RNN", **attrs).model(), "tiny")


def test_weights_of_the_wrong_shape_are_named():
    net = Net()
    net.op("GRU", net.input(4, 2, 3), net.weight(1, 20, 3), net.weight(1, 15, 5))
    with pytest.raises(ipusim.Error, match=r"W has the shape \[1, 20, 3\], where \[1, 15, 3\]"):
        ipusim.compile(net.model(), "tiny")
