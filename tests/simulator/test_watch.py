import numpy as np
import pytest

import ipusim
from browser import chromium, opened
from command_line import ipusim_command
from ipucompiler.program import Exchange, walk
from ipusim.tiles import ComputeSet, Copy, Graph, Repeat
from oracles import Net, assert_match, device, onnxruntime_outputs
from random_graphs import RandomGraph

HOSTILE = "</script><img src=x onerror=alert(1)>{{7*7}}"


def layers():
    net = Net()
    hidden = net.op("Relu", net.op("MatMul", net.input(48, 16), net.weight(16, 64)))
    net.op("Softmax", net.op("MatMul", net.op("Transpose", hidden), net.weight(48, 8)))
    return net


@pytest.mark.parametrize("tiles", [4, 13])
def test_a_recording_is_the_real_run(tiles):
    net = layers()
    executable = ipusim.compile(net.model(), device(tiles), host_io=False)
    run = ipusim.record(executable, net.feeds)
    assert_match(run.outputs, onnxruntime_outputs(net.model(), net.feeds))
    assert sum(step.cycles for step in run) == run.profile.cycles

    charged = [step.received_bytes for step, _ in walk(executable.program.trees[0]) if isinstance(step, Exchange)]
    exchanges = [step.moves for step in run if step.kind == "exchange"]
    moved = [np.bincount([x.destination for x in moves], [x.bytes for x in moves], tiles) for moves in exchanges]
    assert moved
    np.testing.assert_array_equal(moved, charged)

    for tile, peak in enumerate(run.profile.data["memory"]["tile_bytes"][0]):
        assert max(sum(piece.bytes for piece in step.tile(tile)) for step in run) < peak


@pytest.mark.parametrize("name", ["x0", "softmax4:0"])
def test_the_tiles_pieces_make_up_the_tensor(name):
    net = layers()
    run = ipusim.record(ipusim.compile(net.model(), "tiny"), net.feeds)
    expected, step = (net.feeds[name], run[0]) if name in net.feeds else (run.outputs[name], run[-1])
    whole = np.full_like(expected, np.nan)
    for piece in (piece for tile in range(4) for piece in step.tile(tile) if piece.name == name):
        whole[piece.region] = piece.values
    np.testing.assert_array_equal(whole, expected)


def relay(trips=3, name="x"):
    graph, double = Graph("tiny", name), ComputeSet(name)
    x = graph.spread(graph.tensor(name, 4, value=[1, 0, 0, 0]), axis=0)
    double.add(0, lambda v: 2 * v, x[0], x[0], cycles=500)
    return graph.compile(Repeat(trips, [double, Copy(x[0], x[3])]), outputs=x, host_io=False)


def test_each_trip_of_a_repeat_is_seen():
    run = ipusim.record(relay())
    assert [step.kind for step in run] == ["start", *["compute", "exchange"] * 3]
    assert [step.tile(3)[0].values.item() for step in run] == [0, 0, 2, 2, 4, 4, 8]
    assert run[1].tile_cycles.tolist() == [500, 0, 0, 0]
    assert [(move.source, move.destination, move.bytes) for move in run[2].moves] == [(0, 3, 4)]
    assert sum(step.cycles for step in run) == run.profile.cycles


def test_many_micro_batches_are_recorded_once_with_their_update():
    def ops(**options):
        executable = ipusim.compile(layers().model(), device(4, num_ipus=2), train="sgd", accumulate=2, **options)
        return [step.op for step in ipusim.record(executable)]

    assert ops(iterations=2) == ops(iterations=6)
    assert "update" in ops(iterations=2, replicas=2)[-1]


def test_limits_are_stated(tmp_path):
    with pytest.raises(ipusim.Error, match="too many to watch"):
        ipusim.record(relay(10**6))
    done = ipusim_command("run", "mlp", "--watch", str(tmp_path / "out.html"))
    assert (done.status, list(tmp_path.iterdir())) == (2, []) and "--device tiny" in done.err


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


def test_the_page_steps_through_the_run(browser, tmp_path):
    path = tmp_path / "out.html"
    assert ipusim_command("run", "matmul:16x32x24", "--device", "tiny", "--watch", str(path)).status == 0
    run = ipusim.record(ipusim.compile("matmul:16x32x24", "tiny"))
    with opened(browser, path) as page:
        assert page.is_disabled("#back")
        for step in run[1:]:
            page.click("#next")
            assert page.inner_text("#summary") == step.summary
            assert page.is_visible("#exchange") == (step.kind == "exchange")
            assert page.locator("#flows path").count() == len({(x.source, x.destination) for x in step.moves})
        assert page.is_disabled("#next")
        page.keyboard.press("ArrowLeft")
        assert page.inner_text("#position") == f"Step {len(run) - 2} of {len(run) - 1}"
        page.locator("#timeline rect").nth(1).click()
        assert page.input_value("#slider") == "1"


def test_the_page_shows_who_waits_and_what_a_tile_holds(browser, tmp_path):
    ipusim.record(relay(name=HOSTILE)).save_html(tmp_path / "out.html")
    with opened(browser, tmp_path / "out.html") as page:
        page.fill("#slider", "5")
        assert page.locator(".status").all_inner_texts() == [
            "Computes for 500 cycles, waits 0",
            *["Waits 500 cycles"] * 3,
        ]
        page.click("#next")
        held = page.locator(".tile").nth(3).locator(".held")
        held.locator("summary").click()
        assert held.locator("pre").inner_text() == "[3:4]\n[8.]"
        pixels = held.locator("canvas").evaluate("map => [...map.getContext('2d').getImageData(0, 0, 4, 1).data]")
        assert pixels[3::4] == [0, 0, 0, 255]
        assert HOSTILE in page.inner_text("h1") and HOSTILE in held.inner_text()


@pytest.mark.parametrize("seed", range(6))
def test_every_step_of_any_small_model_can_be_drawn(browser, tmp_path, seed):
    graph = RandomGraph(seed)
    run = ipusim.record(ipusim.compile(graph.model(), device(3 + seed, num_ipus=1 + seed % 2)), graph.feeds)
    run.save_html(tmp_path / "out.html")
    with opened(browser, tmp_path / "out.html") as page:
        told = page.evaluate("run.steps.map((_, at) => (show(at), byId('summary').textContent))")
        assert told == [step.summary for step in run]
