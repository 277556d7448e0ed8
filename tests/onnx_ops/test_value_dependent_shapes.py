import numpy as np
import pytest
from onnx import helper

import ipusim
from oracles import Net, assert_match, check, onnxruntime_outputs

F = np.float32


def assert_follows(net, executable, **changed):
    feeds = net.feeds | changed
    assert_match(executable.run(feeds), onnxruntime_outputs(net.model(), feeds))


def test_a_shape_fed_as_an_input_specialises_on_each_change():
    net = Net()
    net.op("Softmax", net.op("Reshape", net.input(12), net.feed([3, 4]), name="fold"))
    executable = ipusim.compile(net.model(), "tiny")
    assert list(executable.inputs) == ["x0", "x1"]
    with pytest.raises(ipusim.Error, match=r"'fold'.*'x1'"):
        executable.profile()
    assert_follows(net, executable)
    first = executable.program
    assert_follows(net, executable, x0=net.random(12))
    assert executable.program is first
    assert_follows(net, executable, x1=np.array([2, -1]))
    assert executable.outputs["softmax1:0"].shape == (2, 6)
    with pytest.raises(ipusim.Error, match="'fold'"):
        executable.run(net.feeds | {"x1": np.array([5, 5])})
    assert_follows(net, executable)


def test_the_profile_charges_an_upper_bound_until_there_are_inputs():
    net = Net()
    x = net.input(40, 50)
    found = net.op("Transpose", net.op("NonZero", net.op("Greater", x, F(2)), name="find"))
    net.op("Exp", net.op("GatherND", x, found))
    executable = ipusim.compile(net.model(), "tiny")
    bound = executable.profile().to_dict()
    assert next(row for row in bound["ops"] if row["name"] == "find")["estimated"]
    assert any("'find'" in note and "2,000" in note for note in executable.graph.notes)
    for value in net.feeds[x], np.zeros((40, 50), F), np.full((40, 50), 3, F), net.random(40, 50):
        assert_follows(net, executable, x0=value)
    assert executable.profile().to_dict()["cycles"]["total"] < bound["cycles"]["total"]


def test_a_model_that_is_not_valid_at_the_bound_still_runs():
    net = Net()
    rows = net.op("Transpose", net.op("NonZero", net.feed([True, False, True, False])))
    net.op("ScatterND", net.input(4, 3), rows, net.input(2, 3))
    check(net)


def test_one_selection_feeds_another():
    net = Net()
    corners = net.rng.uniform(0, 9, (2, 40, 2))
    boxes = net.feed(np.concatenate([corners, corners + 4], axis=2).astype(F))
    chosen = net.op("NonMaxSuppression", boxes, net.input(2, 3, 40), np.array([9]), F([0.3]), F([0.2]))
    net.op("Unique", chosen, outputs=4, sorted=0)
    check(net, chosen, *net.nodes[-1].output)


def test_the_count_is_that_of_the_device_s_own_arithmetic():
    net = Net()
    net.op("NonZero", net.op("Sub", net.feed(F([1, 1.0001, 2])), F(1)))
    [found] = ipusim.compile(net.model(), "tiny", precision="fp16").run(net.feeds).values()
    assert found.tolist() == [[2]]


def test_a_count_that_follows_a_random_draw():
    net = Net()
    drawn = net.op("Bernoulli", net.feed(np.full(200, 0.5, F)))
    executable = ipusim.compile(net.model(drawn, net.op("NonZero", drawn)), "tiny")
    for _ in range(3):
        values, found = executable.run(net.feeds).values()
        np.testing.assert_array_equal(found, np.nonzero(values))


def test_variables_outlive_a_new_compilation():
    net = Net()
    total = net.op("Add", net.constant(F(0)), net.op("ReduceSum", net.op("Tile", F([1]), net.feed([1])), keepdims=0))
    executable = ipusim.compile(net.model(), "tiny", updates={"w0": total})
    variables = executable.variables
    variables["w0"] = F(100)
    for count in 2, 2, 5:
        executable.run({"x0": np.array([count])})
    assert variables["w0"] == 109


def test_a_shape_cannot_change_between_the_micro_batches_of_a_run():
    net = Net()
    net.op("NonZero", net.input(3), name="find")
    executable = ipusim.compile(net.model(), "tiny", iterations=2)
    assert executable.run({"x0": F([[1, 0, 1], [0, 1, 1]])})["find:0"].tolist() == [[[0, 2]], [[1, 2]]]
    with pytest.raises(ipusim.Error, match=r"'find'.*change within the run"):
        executable.run({"x0": F([[1, 0, 1], [0, 0, 1]])})


def test_an_initialiser_that_is_also_an_input_can_be_fed():
    net = Net()
    net.op("Mul", net.input(3), net.op("Neg", net.constant(F([1, 2, 3]))))
    model = net.model()
    model.graph.input.append(helper.make_tensor_value_info("w0", 1, [3]))
    executable = ipusim.compile(model, "tiny")
    for feeds in net.feeds, net.feeds | {"w0": F([5, 6, 7])}, net.feeds:
        assert_match(executable.run(feeds), onnxruntime_outputs(model, feeds))
