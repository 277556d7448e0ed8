import json

import numpy as np
import pytest

import ipusim
from ipucompiler.graph_export import to_dot, to_json
from ipucompiler.passes.order import PASSES, REQUIRED
from oracles import Net, check
from random_graphs import RandomGraph


def op_types(net, *outputs, **options):
    return [op.type for op in check(net, *outputs, **options).graph.ops]


def test_constants_fold():
    net = Net()
    net.op("Add", net.input(4, 5), net.op("Exp", net.op("Transpose", net.weight(5, 4))))
    assert op_types(net) == ["Add"]
    assert op_types(net, disable_passes=["fold_constants"]) == ["Transpose", "Exp", "Add"]
    assert op_types(net, variables=["w0"]) == ["Transpose", "Exp", "Add"]


def conv_and_batch_norm(bias):
    net = Net()
    conv = net.op("Conv", net.input(2, 3, 6, 6), net.weight(5, 3, 3, 3), *[net.weight(5)] * bias)
    return net, conv, net.op("BatchNormalization", conv, *(net.weight(5) for _ in range(3)), np.abs(net.random(5)))


@pytest.mark.parametrize("bias", [False, True])
def test_batch_norm_folds_into_the_convolution(bias):
    net, *_ = conv_and_batch_norm(bias)
    assert op_types(net) == ["Conv", "Add"]
    assert "Mul" in op_types(net, disable_passes=["fold_batch_norm"])


def test_batch_norm_stays_if_the_convolution_is_read_or_its_weights_can_change():
    net, conv, norm = conv_and_batch_norm(bias=False)
    assert op_types(net, conv, norm) == op_types(net, variables=["w0"]) == ["Conv", "Mul", "Add"]


def test_dead_code_goes():
    net = Net()
    x = net.input(3)
    kept = net.op("Relu", x)
    net.op("Exp", x)
    assert op_types(net, kept) == ["Relu"]
    assert op_types(net, kept, disable_passes=["remove_dead_code"]) == ["Relu", "Exp"]


def test_in_place_saves_memory_and_spares_what_a_view_still_shows():
    net = Net()
    first = net.op("Exp", net.input(64, 256))
    view = net.op("Transpose", first)
    net.op("Add", net.op("Transpose", net.op("Tanh", net.op("Neg", first))), view)
    assert [op.in_place for op in check(net).graph.ops if op.type != "Transpose"] == [0, None, 0, 0]
    assert check(net).profile().max_tile_bytes < check(net, disable_passes=["in_place"]).profile().max_tile_bytes


@pytest.mark.parametrize(
    ("shape", "first", "between", "second", "expected"),
    [
        ((4, 6), [1, 0], None, [1, 0], ["Identity"]),
        ((2, 3, 4), [1, 2, 0], None, [2, 0, 1], ["Identity"]),
        ((4, 6), [1, 0], [6, 1, 4], [2, 1, 0], ["Reshape"]),
        ((4, 1, 6), [2, 1, 0], [6, 4], [1, 0], ["Reshape"]),
        ((3, 3, 3), [0, 2, 1], None, [1, 2, 0], ["Transpose", "Transpose"]),
        ((4, 6), [1, 0], [2, 12], [1, 0], ["Transpose", "Reshape", "Transpose"]),
    ],
)
def test_only_inverse_transposes_cancel(shape, first, between, second, expected):
    net = Net()
    x = net.op("Transpose", net.input(*shape), perm=first)
    net.op("Transpose", net.op("Reshape", x, between) if between else x, perm=second)
    assert op_types(net) == expected


@pytest.mark.parametrize("seed", range(10))
def test_values_do_not_depend_on_the_optional_passes(seed):
    check(RandomGraph(1000 + seed), disable_passes=[name for name in PASSES if name not in REQUIRED])


def test_the_graph_can_be_written_after_each_pass():
    net, *_ = conv_and_batch_norm(bias=False)
    net.nodes[0].name = 'a "quoted" <b>\\name'
    seen = {}
    ipusim.compile(
        net.model(), "tiny", on_pass=lambda name, graph: seen.update({name: (to_json(graph), to_dot(graph))})
    )
    assert list(seen) == ["import", *PASSES]
    before, after = (len(json.loads(seen[name][0])["ops"]) for name in ("fuse_patterns", "fold_batch_norm"))
    assert (before, after) == (3, 2)
    assert r"a \"quoted\" <b>\\name" in seen["import"][1]


def test_an_unknown_pass_is_refused():
    with pytest.raises(ipusim.Error, match="Did you mean 'in_place'"):
        ipusim.compile("mlp", disable_passes=["inplace"])
