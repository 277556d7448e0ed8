import numpy as np
import onnx
import onnx.parser
import pytest
import torch

import ipusim
from oracles import Net, assert_match, device

ONNX_GATE_ORDER = {"RNN": [0], "GRU": [1, 0, 2], "LSTM": [0, 3, 1, 2]}


def check_gradients(model, feeds, loss, expected, **options):
    weights = [name for name in expected if name not in feeds]
    wanted = {f"Gradient___{name}": gradient for name, gradient in expected.items()}
    train = {"optimiser": "sgd", "loss": loss, "weights": weights}
    for tile_exact in False, True:
        executable = ipusim.compile(model, device(5), train=train, outputs=list(wanted), **options)
        assert_match(executable.run(feeds, tile_exact=tile_exact), wanted)


@pytest.mark.parametrize("kind", ONNX_GATE_ORDER)
@pytest.mark.parametrize(("lengths", "recompute"), [([4, 4, 4], False), ([4, 1, 3], False), ([4, 1, 3], True)])
def test_recurrent_layers_match_torch(kind, lengths, recompute):
    torch.manual_seed(0)
    layer, order = getattr(torch.nn, kind)(5, 6, bidirectional=True), ONNX_GATE_ORDER[kind]
    x, emphasis = torch.randn(4, 3, 5, requires_grad=True), torch.randn(4, 2, 3, 6)
    packed, last = layer(torch.nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False))
    y = torch.nn.utils.rnn.pad_packed_sequence(packed)[0].reshape(4, 3, 2, 6).transpose(1, 2)
    (y * emphasis + (last[1] if kind == "LSTM" else last)).sum().backward()

    def stacked(read):
        def one(name, way):
            gates = read(getattr(layer, f"{name}_l0{way}")).chunk(len(order))
            return torch.cat([gates[at] for at in order])

        groups = [["weight_ih"], ["weight_hh"], ["bias_ih", "bias_hh"]]
        return [
            np.stack([np.concatenate([one(n, way) for n in names]) for way in ("", "_reverse")]) for names in groups
        ]

    net, attrs = Net(), {"linear_before_reset": 1} if kind == "GRU" else {}
    inputs = [net.feed(x.detach()), *map(net.constant, stacked(torch.detach))]
    outputs = net.op(kind, *inputs, np.int32(lengths), outputs=2 + (kind == "LSTM"), direction="bidirectional", **attrs)
    loss = net.op("Add", net.op("Mul", outputs[0], net.feed(emphasis)), outputs[-1])
    expected = dict(zip(inputs, [x.grad.numpy(), *stacked(lambda weight: weight.grad)], strict=True))
    check_gradients(net.model(), net.feeds, loss, expected, recompute=recompute)


def nested(trips="n", condition="go"):
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["" : 21]>
    g (float[3,4] x, bool c) => (y) <int64 n = {{3}}, int64 two = {{2}}, bool go = {{1}}> {{
        y = Loop({trips}, {condition}, x) <body = b (int64 i, bool on, float[] s) => (bool more, float[] t) {{
            more = Identity(on) odd = Mod(i, two) flip = Cast<to = 9>(odd)
            t = If(flip) <then_branch = p () => (float[] u) {{ m = Mul(s, x) u = Softmax(m) }},
                else_branch = q () => (float[] v) {{
                    v = Loop(two, go, s) <body = d (int64 j, bool o, float[] e) => (bool still, float[] f) {{
                        still = Identity(o) k = MatMul(e, w) f = Tanh(k) }}> }}> }}>
    }}""")
    torch.manual_seed(0)
    x, w = torch.randn(3, 4, requires_grad=True), torch.randn(4, 4, requires_grad=True)
    model.graph.initializer.append(onnx.numpy_helper.from_array(w.detach().numpy(), "w"))
    return model, x, w


def test_nested_loops_and_branches_match_torch():
    model, x, w = nested()
    state = x
    for trip in range(3):
        state = (state * x).softmax(-1) if trip % 2 else ((state @ w).tanh() @ w).tanh()
    state.sum().backward()
    check_gradients(model, {"x": x.detach().numpy(), "c": True}, "y", {"x": x.grad.numpy(), "w": w.grad.numpy()})


def test_dropout_in_a_loop_drops_the_same_elements_on_the_way_back():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 21]>
    g (float[200] x) => (y) <int64 n = {2}, bool go = {1}, float half = {0.5}> {
        y = Loop(n, go, x) <body = b (int64 i, bool on, float[] s) => (bool more, float[] t) {
            more = Identity(on) t = Dropout(s, half, go) }>
    }""")
    train = {"optimiser": "sgd", "loss": "y", "weights": []}
    outputs = ipusim.compile(model, "tiny", train=train, outputs=["y", "Gradient___x"]).run({"x": np.ones(200, "f")})
    np.testing.assert_array_equal(outputs["Gradient___x"], outputs["y"])
    assert 25 < np.count_nonzero(outputs["y"]) < 75


def test_a_branch_trains_in_a_pipeline_as_on_one_ipu():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 21]>
    g (float[2] x, bool c) => (y) <float[2] w = {1, 2}> {
        r = Mul(x, w)
        y = If(c) <then_branch = a () => (float[] p) { p = Tanh(r) }, else_branch = b () => (float[] q) { q = Exp(r) }>
    }""")
    feeds = {"x": np.linspace(0, 1, 8, dtype="f").reshape(4, 2), "c": np.array([True, False] * 2)}
    train = {"optimiser": "sgd", "loss": "y", "weights": ["w"], "learning_rate": 1}
    alone, piped = (
        ipusim.compile(model, device(4, num_ipus=ipus), train=train, accumulate=4, pipeline=ipus > 1) for ipus in (1, 2)
    )
    assert_match(piped.run(feeds, tile_exact=True), alone.run(feeds))
    assert_match({"w": piped.variables["w"]}, {"w": alone.variables["w"]})


def test_a_while_loop_is_refused():
    with pytest.raises(ipusim.Error, match="cannot be trained"):
        ipusim.compile(nested(condition="c")[0], "tiny", train={"optimiser": "sgd", "loss": "y", "weights": ["w"]})
