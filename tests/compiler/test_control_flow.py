import numpy as np
import onnx.parser
import pytest

import ipusim
from oracles import assert_match, device, onnxruntime_outputs

rng = np.random.default_rng(0)
X, W = (rng.standard_normal(shape).astype(np.float32) for shape in [(6, 40), (40, 40)])
FOREVER = 2**63 - 1


def parse(text, opset=21):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}]> {text}')


def check(model, *feeds, target="tiny"):
    executable = ipusim.compile(model, target)
    for fed in feeds:
        fed = {name: np.asarray(value) for name, value in fed.items()}
        for tile_exact in False, True:
            assert_match(executable.run(fed, tile_exact=tile_exact), onnxruntime_outputs(model, fed))
    return executable


def op_types(executable):
    return [op.type for op in executable.graph.ops]


def row(executable, op_type):
    return next(row for row in executable.profile().to_dict()["ops"] if row["type"] == op_type)


def branching(condition="", first="Tanh(x)", second="MatMul(x, w)"):
    return parse(f"""g (float[6,40] x, float[40,40] w{"" if condition else ", bool c"}) => (y, z) {{
        {condition}
        r = Relu(x)
        y, z = If(c) <then_branch = a () => (p, q) {{ p = {first} q = Identity(r) }},
                      else_branch = b () => (s, t) {{ s = {second} t = Add(r, s) }}>
    }}""")


@pytest.mark.parametrize("target", ["tiny", device(23)], ids=["tiny", "23 tiles"])
def test_if_takes_either_side(target):
    check(branching(), {"x": X, "w": W, "c": True}, {"x": X, "w": W, "c": False}, target=target)


def test_if_charges_the_dearer_side_wherever_it_stands():
    for sides in [("Tanh(x)", "MatMul(x, w)"), ("MatMul(x, w)", "Tanh(x)")]:
        executable = ipusim.compile(branching("", *sides), "tiny")
        assert row(executable, "If")["estimated"]
        assert row(executable, "MatMul")["cycles"] > 0 == row(executable, "Tanh")["cycles"]


def test_a_condition_on_shapes_is_settled_at_import():
    condition = "n = Size(x) k = Constant<value = int64 {240}>() c = Equal(n, k)"
    assert not {"If", "MatMul"} & set(op_types(check(branching(condition), {"x": X, "w": W})))


def looping(body, trips="n", condition="", inputs="", stacks="", start=""):
    return parse(f"""g (float[6,40] x, float[40,40] w{inputs}) => (y{", ys" * bool(stacks)}) {{
        {start}
        y{", ys" * bool(stacks)} = Loop({trips or '""'}, {condition or '""'}, x)
            <body = b (int64 i, bool go, float[] s) => (bool more, float[] t{stacks}) {{ {body} }}>
    }}""")


def constant(trips):
    return f"n = Constant<value = int64 {{{trips}}}>()"


STEP = "more = Identity(go) m = MatMul(s, w) f = CastLike(i, s) a = Add(m, f) t = Tanh(a)"
DOUBLE = "t = Add(s, s) top = ReduceMax<keepdims = 0>(t) cap = Constant<value = float {99}>() more = Less(top, cap)"


@pytest.mark.parametrize("target", ["tiny", device(23)], ids=["tiny", "23 tiles"])
@pytest.mark.parametrize("trips", [1, 3])
def test_a_counted_loop_stays_a_loop(trips, target):
    model = looping(STEP + " u = Transpose(m)", stacks=", float[] u", start=constant(trips))
    executable = check(model, {"x": X, "w": W / 8}, target=target)
    assert "Loop" in op_types(executable) and not row(executable, "Loop")["estimated"]
    assert row(executable, "MatMul")["flops"] == trips * 2 * 6 * 40 * 40


def test_no_trips_give_back_the_state():
    outputs = ipusim.compile(looping(STEP + " u = Neg(m)", stacks=", float[] u", start=constant(0)), "tiny").run(
        {"x": X, "w": W}
    )
    assert_match(outputs, {"y": X, "ys": np.zeros((0, 6, 40), np.float32)})


@pytest.mark.parametrize(("trips", "charged"), [(3, 3), (50, 50), (FOREVER, 100)])
def test_a_while_loop_ends_by_its_condition_and_is_charged_a_stated_bound(trips, charged):
    model = looping(DOUBLE, condition="c", inputs=", bool c", start=constant(trips))
    executable = check(model, *({"x": X * scale, "w": W, "c": c} for scale, c in [(1, True), (9, True), (1, False)]))
    profile = executable.profile().to_dict()
    assert row(executable, "Loop")["estimated"] and str(charged) in profile["notes"][0]
    assert max(step["times"] for step in profile["steps"]) == charged


def test_a_trip_count_may_be_an_input():
    check(looping(STEP, inputs=", int64 n"), *({"x": X, "w": W / 8, "n": n} for n in (0, 1, 4)))


def test_stacked_results_follow_the_trips_that_ran():
    model = looping(DOUBLE + " u = Neg(t)", condition="c", inputs=", bool c", stacks=", float[] u", start=constant(50))
    check(model, *({"x": X * scale, "w": W, "c": True} for scale in (1, 9)))


def test_growing_state_is_unrolled():
    model = looping("more = Identity(go) t = Concat<axis = 0>(s, x)", start=constant(3))
    assert "Loop" not in op_types(check(model, {"x": X, "w": W}))


def test_loops_and_branches_nest():
    inner = """more = Identity(go) two = Constant<value = int64 {2}>() odd = Mod(i, two) c = Cast<to = 9>(odd)
        t = If(c) <then_branch = a () => (float[] p) { p = Sub(x, s) }, else_branch = b () => (float[] q) {
            q = Loop(two, go, s) <body = d (int64 j, bool on, float[] v) => (bool still, float[] e) {
                still = Identity(on) wt = Transpose(w) e = MatMul(v, wt) }> }>"""
    check(looping(inner, start=constant(3)), {"x": X, "w": W / 8}, target=device(7))


def test_endless_loops_are_refused():
    with pytest.raises(ipusim.Error, match="would never end"):
        ipusim.compile(looping(STEP, trips=""), "tiny")
    stuck = ipusim.compile(looping(DOUBLE, trips=""), "tiny")
    with pytest.raises(ipusim.Error, match="would never end"):
        stuck.run({"x": X * 0, "w": W})
    swinging = ipusim.compile(looping(DOUBLE.replace("Add(s, s)", "Neg(s)"), trips=""), "tiny")
    with pytest.raises(ipusim.Error, match="had not ended after"):
        swinging.run({"x": X, "w": W})


def test_each_trip_draws_its_own_random_numbers():
    body = """more = Identity(go) t = Identity(s) half = Constant<value = float {0.5}>() u = Dropout(x, half, go)"""
    model = looping(body, stacks=", float[] u", start=constant(3))
    whole, tiled = (
        ipusim.compile(model, "tiny").run({"x": X, "w": W}, tile_exact=exact)["ys"] for exact in (False, True)
    )
    np.testing.assert_array_equal(whole, tiled)
    assert len({(row == 0).tobytes() for row in whole}) == 3


def test_a_loop_that_ends_on_a_random_draw_stacks_the_draws_that_it_tested():
    body = """t = Identity(s) u = RandomUniform<shape = [1]>() most = Constant<value = float {0.8}>()
        below = Less(u, most) more = Squeeze(below)"""
    executable = ipusim.compile(looping(body, stacks=", float[] u", start=constant(500)), "tiny")
    for _ in range(5):
        *earlier, last = executable.run({"x": X, "w": W})["ys"].ravel()
        assert max(earlier, default=0) < 0.8 <= last


def test_scan_takes_any_axes_and_directions():
    model = parse("""g (float[6] h, float[6,5] a, float[5,6] b) => (last, p, q) {
        last, p, q = Scan(h, a, b) <num_scan_inputs = 2, scan_input_axes = [-1, 0], scan_input_directions = [0, 1],
            scan_output_axes = [1, 0], scan_output_directions = [1, 0],
            body = s (float[6] c, float[6] u, float[6] v) => (float[6] d, float[6] e, float[6] f) {
                m = Mul(c, u) d = Add(m, v) e = Neg(d) f = Identity(c) }>
    }""")
    check(model, {"h": X[0, :6], "a": X[:, :5], "b": W[:5, :6]})


def test_scan_of_opset_8_has_a_batch_and_lengths():
    text = """g (float[2,3] h, float[2,4,3] a) => (last, p) <int64[2] lengths = {4, 2}> {
        last, p = Scan(lengths, h, a) <num_scan_inputs = 1, directions = [1],
            body = s (float[3] c, float[3] u) => (float[3] d, float[3] e) { d = Add(c, u) e = Mul(c, u) }>
    }"""
    check(parse(text, opset=8), {"h": X[:2, :3], "a": W[:8, :3].reshape(2, 4, 3)})
