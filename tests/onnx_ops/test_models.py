"""What exporters and editors leave in a model, and what is refused."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, parser

import ipusim
import ipusim.backend
from ipucompiler.importer import model_files
from oracles import Net, assert_match, onnxruntime_outputs

F = np.float32
HEADER = '<ir_version: 10, opset_import: ["" : 18, "local" : 1]>'
FUNCTION = '<domain: "local", opset_import: ["" : 18, "local" : 1]>'


def test_functions_nest_and_take_attributes_and_defaults():
    model = parser.parse_model(f"""{HEADER}
        g (float[3,4] x, float[4,4] w) => (float[3,4] z) {{
            [first] y = local.Layer <slope = 0.5> (x, w)
            [second] z = local.Layer (y, w)
        }}
        {FUNCTION} Layer <slope: float = 0.1> (a, w) => (c) {{
            b = MatMul(a, w)
            c = local.Act <k: float = @slope> (b)
        }}
        {FUNCTION} Act <k> (a) => (b) {{ b = LeakyRelu <alpha: float = @k> (a) }}""")
    model.graph.node[0].attribute.append(helper.make_attribute("__available_memory", 0.1))
    x, w = Net().random(3, 4), Net(1).random(4, 4)
    executable = ipusim.compile(model, "tiny")
    y = np.maximum(x @ w, 0.5 * x @ w)
    assert_match(executable.run({"x": x, "w": w}), {"z": np.maximum(y @ w, 0.1 * y @ w)})
    first, second = (row for row in executable.profile().to_dict()["ops"] if row["plan"])
    assert (first["name"], second["name"], first["type"]) == ("first", "second", "Layer")
    assert first["plan"]["budget_bytes"] < second["plan"]["budget_bytes"]


def test_a_function_that_calls_itself_is_refused():
    text = f"{HEADER} g (float[3] x) => (float[3] y) {{ y = local.F(x) }} {FUNCTION} F (a) => (b) {{ b = local.F(a) }}"
    with pytest.raises(ipusim.Error, match=r"'y'.*deep"):
        ipusim.compile(parser.parse_model(text), "tiny")


def test_nodes_may_come_in_any_order_but_not_in_a_circle():
    net = Net()
    x = net.input(3)
    model = net.model(net.op("Add", net.op("Exp", net.op("Neg", x)), x))
    expected = onnxruntime_outputs(model, net.feeds)
    model.graph.node.reverse()
    assert_match(ipusim.compile(model, "tiny").run(net.feeds), expected)
    model.graph.node[-1].input[0] = "add2:0"
    with pytest.raises(ipusim.Error, match="depends on its own result"):
        ipusim.compile(model, "tiny")


def test_one_error_lists_all_that_is_unsupported():
    model = parser.parse_model(f"""{HEADER}
        g (float[3] x, string[3] s, bool c) => (float[3] y) {{
            [mine] a = local.Mystery(x)
            [words] b = Identity(s)
            y = If(c) <then_branch = t () => (float[3] p) {{ [inner] p = Nonesuch(x) }},
                       else_branch = e () => (float[3] q) {{ q = local.F(x) }}>
        }}
        {FUNCTION} F (a) => (b) {{ [called] b = local.Other(a) }}""")
    with pytest.raises(ipusim.Error, match=r"Mystery.*mine.*words.*string.*Nonesuch.*inner.*Other.*called"):
        ipusim.compile(model, "tiny")
    assert not ipusim.backend.is_compatible(model)


@pytest.mark.parametrize("op_type", ["GatherElements", "GatherND", "ScatterElements", "ScatterND"])
def test_an_index_out_of_range_is_an_error(op_type):
    net = Net()
    updates = [net.input(*((1, 2) if op_type == "ScatterElements" else (1,)))] * op_type.startswith("Scatter")
    net.op(op_type, net.input(3, 3), net.feed([[0, 3]]), *updates, name="pick")
    with pytest.raises(ipusim.Error, match=r"'pick'.*index 3"):
        ipusim.compile(net.model(), "tiny").run(net.feeds)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("ReduceSum<keepdims = 2>(x)", "'keepdims' should be 0 or 1, and not 2"),
        ('Softmax<axis = "last">(x)', "'axis' should be of type int, and not string"),
        ("ReduceMax(x, x)", "'axes' should hold integers"),
        ('MaxPool<kernel_shape = [2], auto_pad = "SAME">(x)', "auto_pad is 'SAME'"),
        ("MaxPool<kernel_shape = [2], pads = [0, 99999999999]>(x)", "past the limit"),
        ("ReverseSequence<batch_axis = 0, time_axis = 0>(x, n)", "are the same"),
    ],
)
def test_a_node_that_has_no_one_meaning_is_refused(node, message):
    model = parser.parse_model(f"{HEADER} g (float[2,3,4] x, int64[2] n) => (float y) {{ y = {node} }}")
    with pytest.raises(ipusim.Error, match=f"node 'y'.*{message}"):
        ipusim.compile(model, "tiny")


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ("(float[2] x) => (float y) { y = Neg(x) y = Abs(x) }", "two nodes give the tensor 'y'"),
        ("(float[2] x, float[3] x) => (float y) { y = Neg(x) }", "two inputs named 'x'"),
        ("(float[n] x, float[m] z) => (float y) { y = Add(x, z) }", "Pass --dim n=1 --dim m=1"),
    ],
)
def test_names_must_have_one_meaning(graph, message):
    with pytest.raises(ipusim.Error, match=message):
        ipusim.compile(parser.parse_model(f"{HEADER} g {graph}"), "tiny")


def test_a_name_that_is_not_text_is_refused():
    net = Net()
    net.op("Relu", net.input(2), name="cafe")
    with pytest.raises(ipusim.Error, match="not UTF-8"):
        ipusim.compile(net.model().SerializeToString().replace(b"cafe", b"caf\xe9"), "tiny")


def test_integers_go_through_a_chain_of_float_ops():
    net = Net()
    net.op("Sqrt", net.op("Abs", net.feed(np.int32([-4, 9]))))
    [roots] = ipusim.compile(net.model(), "tiny").run(net.feeds).values()
    assert roots.tolist() == [2, 3]


def test_sparse_initialisers():
    net = Net()
    model = net.model(net.op("Add", net.input(2, 3), "sparse"))
    values, places = onnx.numpy_helper.from_array(F([5, 7]), "sparse"), onnx.numpy_helper.from_array(np.array([1, 5]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [2, 3]))
    assert_match(ipusim.compile(model, "tiny").run(net.feeds), onnxruntime_outputs(model, net.feeds))


@pytest.mark.parametrize("is_mapped", [False, True])
def test_external_data(tmp_path, monkeypatch, is_mapped):
    net = Net()
    odd = net.op("Cast", np.arange(3, dtype=np.int8), to=1)
    model = net.model(net.op("Add", net.op("MatMul", net.input(2, 5), net.weight(5, 3)), odd))
    expected = onnxruntime_outputs(model, net.feeds)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    if is_mapped:
        monkeypatch.setattr(model_files, "_MAPPED_FILE_BYTES", 0)
    assert_match(ipusim.compile(tmp_path / "m.onnx", "tiny").run(net.feeds), expected)
    (tmp_path / "m.data").write_bytes(b"cut short")
    with pytest.raises(ipusim.Error, match="cannot read the data of 'w1'"):
        ipusim.compile(tmp_path / "m.onnx", "tiny").run(net.feeds)


def test_the_backend_compiles_for_the_shapes_that_it_meets():
    model = parser.parse_model(f"{HEADER} g (float[n,2] x) => (float[n,2] y) {{ y = Neg(x) }}")
    prepared = ipusim.backend.prepare(model, target="tiny")
    for rows in 1, 3:
        x = Net().random(rows, 2)
        np.testing.assert_array_equal(prepared.run([x])["y"], -x)
    [total] = ipusim.backend.run_node(helper.make_node("Add", ["a", "a"], ["b"]), [x, x])
    np.testing.assert_array_equal(total, 2 * x)


def test_onnx_s_runner_drives_the_backend():
    import unittest

    from onnx.backend.test import BackendTest

    runner = BackendTest(ipusim.backend).include(r"^test_(conv|gemm|sequence_model|single_relu|expand|sign).*_cpu$")
    result = runner.test_suite.run(unittest.TestResult())
    assert result.testsRun - len(result.skipped) > 30
    assert not result.failures
    assert all("ipucompiler.errors.Error" in trace and "sequence" in trace for _, trace in result.errors)


def test_the_docs_list_every_op():
    # In a process of its own, without the ops that other tests register.
    table = subprocess.check_output([sys.executable, "-m", "ipucompiler.importer.op_table"], text=True)
    assert "| ai.onnx | native |" in table
    assert table in (Path(__file__).parents[2] / "docs" / "ops.md").read_text()
