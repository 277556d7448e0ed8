import runpy
from pathlib import Path

import numpy as np
import pytest

import ipusim
from ipusim.tiles import ComputeSet, Copy, Graph, Repeat
from oracles import device

EXAMPLES = Path(__file__).parents[2] / "examples"


def example(name):
    return runpy.run_path(EXAMPLES / f"tile_{name}.py")


def both_depths(executable, inputs=None):
    whole, tiled = (executable.run(inputs, tile_exact=exact) for exact in (False, True))
    np.testing.assert_equal(whole, tiled)
    return whole


@pytest.mark.parametrize("name", ["prefix_sum", "matvec", "heat"])
def test_examples_run(name, capsys):
    runpy.run_path(EXAMPLES / f"tile_{name}.py", run_name="__main__")
    printed = capsys.readouterr().out
    assert "Matches NumPy: True" in printed and "False" not in printed


@pytest.mark.parametrize("tiles", [1, 7, 64])
def test_prefix_sum_on_any_number_of_tiles(tiles):
    x = np.random.default_rng(tiles).integers(99, size=(tiles, 5), dtype=np.int32)
    result = both_depths(example("prefix_sum")["prefix_sum"](device(tiles), block=5), {"x": x})
    np.testing.assert_array_equal(result["x"].ravel(), np.cumsum(x))


def test_a_poor_mapping_costs_exchange_and_memory_but_no_compute():
    poor, good = (example("matvec")["matvec"](np.ones((64, 64)), by).profile().data for by in ("columns", "rows"))
    assert poor["cycles"]["exchange"] > 5 * good["cycles"]["exchange"]
    assert poor["memory"]["max_tile_bytes"] > good["memory"]["max_tile_bytes"]


def test_a_repeat_multiplies_time_but_not_memory():
    once, often = (example("heat")["heat"](4, 8, steps).profile() for steps in (1, 10**6))
    assert (often.cycles, often.max_tile_bytes) == (10**6 * once.cycles, once.max_tile_bytes)


@pytest.fixture
def graph():
    return Graph("tiny")


def pair(graph, shape=8):
    return (graph.spread(graph.tensor(name, shape), axis=0) for name in "xy")


def test_a_compute_set_lasts_as_long_as_its_busiest_tile(graph):
    (x, y), work = pair(graph), ComputeSet("work")
    for tile, element, cycles in (0, 0, 300), (0, 1, 400), (1, 2, 500):
        work.add(tile, np.negative, x[element], y[element], cycles=cycles)
    assert graph.compile(work, host_io=False).profile().cycles == 700


def test_only_independent_copies_share_an_exchange(graph):
    x, y = pair(graph)

    def syncs(*program):
        return graph.compile(program).profile().data["cycles"]["sync"] / graph.device.exchange.sync_cycles

    assert syncs(Copy(x[0], y[2]), Copy(x[2], y[4])) == 1
    assert syncs(Copy(x[0], y[2]), Copy(y[2], y[4])) == 2
    assert syncs(Copy(x[0], y[1])) == 0


@pytest.mark.parametrize("seed", range(25))
def test_random_programs_match_numpy(seed):
    rng, graph = np.random.default_rng(seed), Graph(device(5))
    arrays = {name: rng.integers(9, size=(6, 7)).astype(np.int32) for name in "abc"}
    tensors = {name: graph.tensor(name, (6, 7), np.int32, value) for name, value in arrays.items()}
    for tensor, axis in zip(tensors.values(), [0, 1, None], strict=True):
        graph.spread(tensor, axis)

    def place(lengths):
        starts = [rng.integers(size - length + 1) for size, length in zip((6, 7), lengths, strict=True)]
        return tuple(slice(start, start + length) for start, length in zip(starts, lengths, strict=True))

    def step(depth):
        """A piece of program, and a function that does the same to `arrays`."""
        source, target = rng.permutation(list(arrays))[:2]
        if (choice := rng.integers(5 if depth < 2 else 4)) == 4:
            (parts, effects), count = zip(*(step(depth + 1) for _ in range(3)), strict=True), int(rng.integers(3))
            return Repeat(count, parts), lambda: [effect() for _ in range(count) for effect in effects]
        if choice == 3:
            at, work = tuple(rng.integers((6, 7))), ComputeSet("increment")
            work.add(int(tensors[target][at].tiles), lambda x: x + 1, tensors[target][at], tensors[target][at])
            return work, lambda: np.add.at(arrays[target], at, 1)
        lengths, way = rng.integers(1, (7, 8)), slice(None, None, rng.choice([1, -1]))
        read, written = place(np.where(rng.random(2) < 0.3, 1, lengths)), place(lengths)
        copy = Copy(tensors[source][read][way], tensors[target][written])
        return copy, lambda: np.copyto(arrays[target][written], arrays[source][read][way])

    program, effects = zip(*(step(0) for _ in range(8)), strict=True)
    outputs = both_depths(graph.compile(program, outputs=list(tensors.values())))
    for effect in effects:
        effect()
    np.testing.assert_equal(outputs, arrays)


def test_halves_are_rounded_and_several_outputs_come_as_a_tuple(graph):
    x, work = graph.tensor("x", 3, np.float16, value=2048), ComputeSet("work")
    graph.map(x, 2)
    work.add(2, lambda v: (v + 1, v + 2), x[0], [x[1], x[2]])
    assert both_depths(graph.compile(work, outputs=x))["x"].tolist() == [2048, 2048, 2050]


def vertices(*wired):
    work = ComputeSet("work")
    for tile, inputs, outputs in wired:
        work.add(tile, lambda *_: 0, inputs, outputs)
    return work


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (lambda x, y: vertices((0, x[:3], y[0])), r"tile 0, but reads x\[2\], which is on tile 1.*only its own memory"),
        (lambda x, y: vertices((0, x[0], y[7])), r"writes y\[7\], which is on tile 3.*then Copy"),
        (
            lambda x, y: vertices((0, [], y[:2]), (0, [], y[1])),
            r"vertex 0 .* and vertex 1 both write y\[1\].*one writer",
        ),
        (lambda x, y: vertices((0, y[1], y[0]), (0, [], y[1])), r"reads y\[1\] while vertex 1 writes it"),
        (lambda x, y: vertices((4, [], y[0])), "tiles 0 to 3"),
        (lambda x, y: vertices((0, np.ones(2), y[0])), "must be a tensor"),
        (lambda x, y: Copy(x[:4], x[2:6]), "overwrites its own source"),
        (lambda x, y: Copy(x[:3], y), r"cannot fit the shape \[3\] into \[8\]"),
        (lambda x, y: Copy(x[8], y), "cannot be indexed by 8"),
        (lambda x, y: Copy(Graph().tensor("z", 8), y), "another graph"),
        (lambda x, y: Repeat(-1, []), "whole number"),
        (lambda x, y: [x], "a program is"),
    ],
)
def test_broken_rules_are_explained(graph, program, message):
    with pytest.raises(ipusim.Error, match=message):
        graph.compile(program(*pair(graph)))


def test_every_element_needs_exactly_one_home(graph):
    x = graph.tensor("x", (2, 3))
    graph.map(x[0], 1)
    with pytest.raises(ipusim.Error, match=r"3 of the 6 elements of 'x' are on no tile, the first being x\[1, 0\]"):
        graph.compile([])
    with pytest.raises(ipusim.Error, match=r"x\[0, 2\] is already on tile 1"):
        graph.map(x[:, 2], 0)


@pytest.mark.parametrize(
    ("function", "message"), [(lambda x: None, "returned 0"), (np.diff, r"shape \[3\]"), (lambda x: x * 1j, "complex")]
)
def test_a_vertex_must_return_what_it_declared(graph, function, message):
    (x, y), work = pair(graph, 16), ComputeSet("work")
    work.add(0, function, x[:4], y[:4])
    with pytest.raises(ipusim.Error, match=message):
        graph.compile(work).run()


def test_a_crowded_tile_does_not_fit(graph):
    x = graph.tensor("x", 200_000, value=1)
    graph.map(x, 3)
    with pytest.warns(ipusim.DoesNotFitWarning, match="tile 3"):
        graph.compile([], outputs=x).run()


def test_it_has_the_reports_of_a_model(tmp_path):
    profile = example("heat")["heat"](4, 8, 3).profile()
    profile.save_html(tmp_path / "report.html")
    profile.save_trace(tmp_path / "trace.json")
    assert all("relax" in text for text in (str(profile), *(path.read_text() for path in tmp_path.iterdir())))
