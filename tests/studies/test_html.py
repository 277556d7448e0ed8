"""The pages in headless Chromium. `opened` fails on any console error, dialog or request."""

import onnx
import pytest
from playwright.sync_api import expect

import ipusim
from browser import chromium, opened
from command_line import ipusim_command
from ipusim.reports import words
from ipusim.reports.html.timeline import Piece, merged
from oracles import Net

expect.set_options(timeout=30_000)

DEVICE = ipusim.Device.load("mk2", tiles_per_ipu=24)
OPTIONS = {"dims": {"batch": 256}}


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture(scope="module")
def profile():
    return ipusim.compile("mlp", DEVICE, **OPTIONS).profile()


@pytest.fixture(scope="module")
def report(profile, tmp_path_factory):
    path = tmp_path_factory.mktemp("html") / "report.html"
    profile.save_html(path)
    return path


@pytest.fixture
def page(browser, report):
    with opened(browser, report) as page:
        drawn(page, 0.6)
        yield page


def drawn(page, proportion):
    expect(page.locator("body")).to_have_attribute("data-proportion", f"{proportion:g}")


def plotted(page, plot, expression):
    return page.locator(plot).evaluate(f"plot => plot.{expression}")


def position(page, plot, x, y):
    """Where a plot's coordinates lie on the screen."""
    page.locator(plot).evaluate("plot => plot.scrollIntoView({block: 'center'})")
    return page.locator(plot).evaluate(
        """(plot, [x, y]) => {
            const {xaxis, yaxis} = plot._fullLayout, box = plot.getBoundingClientRect();
            return [box.x + xaxis._offset + xaxis.l2p(x), box.y + yaxis._offset + yaxis.l2p(y)];
        }""",
        [x, y],
    )


def click(page, plot, x, y):
    page.mouse.move(*position(page, plot, x, y))
    expect(page.locator(f"{plot} .hovertext")).to_be_visible()
    page.mouse.down()
    page.mouse.up()


def column(page, table, number):
    return page.locator(f"{table} tbody td:nth-child({number})").all_inner_texts()


def test_the_slider_shows_what_separate_runs_give(page, profile):
    page.focus("#proportion")
    seen = set()
    for key, proportion in ("Home", 0.05), ("ArrowRight", 0.1), ("End", 1.0):
        page.keyboard.press(key)
        drawn(page, proportion)
        alone = ipusim.compile("mlp", DEVICE, memory_proportion=proportion, **OPTIONS).profile()
        expect(page.locator("#facts")).to_contain_text(f"{alone.cycles:,} cycles")
        expect(page.locator("#verdict")).to_have_text("fits" if alone.fits else "does not fit")
        assert max(plotted(page, "#liveness", "data[0].y")) * 1024 == alone.max_tile_bytes
        assert sorted(column(page, "#ops", 4)) == sorted(f"{op['cycles']:,}" for op in alone.data["ops"])
        seen.add(alone.cycles)
    assert len(seen) > 1
    page.click("#as-compiled")
    drawn(page, 0.6)
    click(page, "#time-curve", 0.3, plotted(page, "#time-curve", "data[0].y[3]"))
    drawn(page, 0.3)


def test_the_chip_map_gives_each_tiles_memory(page, profile):
    [tile_bytes] = profile.data["memory"]["tile_bytes"]
    rows = plotted(page, "#chip", "data[0].z")
    assert [kib * 1024 for row in rows for kib in row if kib is not None] == tile_bytes
    for kind, size in profile.data["memory"]["worst_tile"]["bytes_by_kind"].items():
        expect(page.locator("#tile-breakdown")).to_contain_text(f"{words.kind(kind)} {words.size(size)}")
    click(page, "#chip", 2, 1)
    expect(page.locator("#tile")).to_have_value(str(len(rows[0]) + 2))
    page.fill("#tile", "999")
    page.press("#tile", "Enter")
    expect(page.locator("#tile")).to_have_value("23")
    expect(page.locator("#tile-breakdown")).to_contain_text(f"{words.size(tile_bytes[23])} of")


def test_the_timeline_adds_up_and_zooms(page, profile):
    for trace in plotted(page, "#timeline", "data"):
        assert sum(trace["x"][2::4]) - sum(trace["x"][::4]) == profile.data["cycles"][trace["name"]]
    page.mouse.move(*position(page, "#timeline", 0.25 * profile.cycles, 0))
    expect(page.locator("#timeline .hovertext")).to_contain_text("cycles")
    page.mouse.down()
    page.mouse.move(*position(page, "#timeline", 0.5 * profile.cycles, 0), steps=4)
    page.mouse.up()
    assert plotted(page, "#timeline", "layout.xaxis.range") == pytest.approx(
        [0.25 * profile.cycles, 0.5 * profile.cycles], rel=0.02
    )
    page.click("#whole-run")
    assert plotted(page, "#timeline", "layout.xaxis.range") == [0, profile.cycles]
    page.click("#find-op")
    start, end = plotted(page, "#timeline", "layout.xaxis.range")
    assert end - start == pytest.approx(1.2 * max(op["cycles"] for op in profile.data["ops"]))


def test_the_table_sorts_searches_and_shows_plans(page, profile):
    ops = {op["name"]: op for op in profile.data["ops"]}
    page.click("#ops th >> text=Cycles")
    assert [int(cell.replace(",", "")) for cell in column(page, "#ops", 4)] == sorted(
        op["cycles"] for op in ops.values()
    )
    page.click("#ops th >> text='Op'")
    assert column(page, "#ops", 1) == sorted(ops)
    page.fill("#search", "MATMUL fc0")
    assert column(page, "#ops", 1) == ["fc0.matmul"]
    page.click("#ops tbody tr")
    expect(page.locator("#op-name")).to_have_text("fc0.matmul (MatMul)")
    assert plotted(page, "#frontier", "data[1].x[0]") * 1024 == ops["fc0.matmul"]["temp_bytes"]
    expect(page.locator("#split figure")).to_have_count(3)
    page.fill("#search", "relu0")
    page.press("#ops tbody tr", "Enter")
    expect(page.locator("#frontier")).to_be_hidden()
    for plot in "#time-curve", "#memory-curve", "#liveness":
        assert any(unit in plotted(page, plot, "layout.yaxis.title.text") for unit in ("ms", "KiB"))


def test_bert_large_on_16_ipus(browser, tmp_path):
    profile = ipusim.compile(
        "bert-large", ipusim.Device.load("mk2", num_ipus=16), pipeline=True, iterations=32
    ).profile()
    profile.save_html(path := tmp_path / "bert.html")
    assert path.stat().st_size < 15e6
    with opened(browser, path) as page:
        drawn(page, 0.6)
        expect(page.locator("#proportion")).to_have_attribute("max", "10")
        expect(page.locator("#ipus button")).to_have_count(16)
        page.click("#ipus button >> nth=11")
        assert [kib * 1024 for row in plotted(page, "#chip", "data[0].z") for kib in row] == profile.data["memory"][
            "tile_bytes"
        ][11]
        assert plotted(page, "#stages", "data[0].y") == [stage["cycles"] for stage in profile.data["system"]["stages"]]
        assert {lane for trace in plotted(page, "#timeline", "data") for lane in trace["y"]} >= set(range(16))
        page.click("text=Show more")
        expect(page.locator("#ops tbody tr")).to_have_count(len(profile.data["ops"]))


def test_training_that_does_not_fit(browser, tmp_path):
    path = tmp_path / "report.html"
    assert (
        ipusim_command(
            "run", "mlp", "--tiles-per-ipu", 48, "--train", "adam", "--dim", "batch=2048", "--html", path
        ).status
        == 3
    )
    with opened(browser, path) as page:
        drawn(page, 0.6)
        expect(page.locator("#verdict")).to_have_text("does not fit")
        expect(page.locator("#remedies")).to_contain_text("--dim batch=")
        expect(page.locator("#tile-breakdown .over")).to_be_visible()
        expect(page.locator("#phases")).to_contain_text("backward")
        page.select_option("#phase", "backward")
        assert {name.split()[-1] for name in column(page, "#ops", 1)} == {"(backward)"}


def test_names_stay_text(browser, tmp_path):
    name, net = "</script><img src=x onerror=alert(1)><b>%{x}{{7*7}}&lt;", Net()
    net.op("MatMul", net.input(64, 64), net.weight(64, 64), name=name)
    model = net.model()
    model.graph.name = model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = name
    profile = ipusim.compile(model, "tiny", dims={name: 64}, host_io=False).profile()
    profile.save_html(path := tmp_path / "report.html")
    with opened(browser, path) as page:
        drawn(page, 0.6)
        expect(page.locator("h1")).to_contain_text(name)
        assert name in column(page, "#ops", 1)
        page.mouse.move(*position(page, "#timeline", profile.cycles / 2, 0))
        expect(page.locator("#timeline .hovertext")).to_contain_text(name)
        expect(page.locator("img")).to_have_count(0)

    onnx.save(model, tmp_path / "m.onnx")
    assert ipusim_command("sweep", tmp_path / "m.onnx", "--dim", f"{name}=1,2", "--html", path).status == 0
    with opened(browser, path) as page:
        expect(page.locator("#points th").first).to_have_text(name)
        expect(page.locator("#throughput .xtitle")).to_have_text(name)


def test_a_notebook_shows_the_report_in_a_frame(browser, profile, tmp_path):
    (path := tmp_path / "notebook.html").write_text(
        f"<!doctype html><meta charset=utf-8>{profile._repr_html_()}", "utf-8"
    )
    with opened(browser, path) as page:
        expect(page.frame_locator("iframe").locator("body")).to_have_attribute("data-proportion", "0.6")


def test_a_stored_profile_says_how_to_get_a_report(profile, tmp_path):
    profile.save(tmp_path / "p.json")
    stored = ipusim.Profile.load(tmp_path / "p.json")
    assert stored._repr_html_() is None
    with pytest.raises(ipusim.Error, match="--html"):
        stored.save_html(tmp_path / "p.html")


def test_the_sweep_page(browser, tmp_path):
    grid = "--dim", "batch=0,1,4,64", "--memory-proportion", "0.1,0.6"
    ipusim_command(
        "sweep", "matmul:256x512x384", "--tiles-per-ipu", 16, *grid, "--html", path := tmp_path / "sweep.html"
    )
    with opened(browser, path) as page:
        assert [trace["x"] for trace in plotted(page, "#throughput", "data")[:-1]] == [[0.1, 0.6]] * 3
        page.select_option("#x-axis", label="batch")
        assert [trace["x"] for trace in plotted(page, "#memory", "data")[:-1]] == [[1, 4, 64]] * 2
        assert "batch" in column(page, "#points", 6)[0]
        page.check("#only-fitting")
        page.click("#points th >> text=Samples/s")
        assert column(page, "#points", 6) == ["yes, best", "yes", "yes", "yes"]


def test_merging_keeps_totals_and_gaps():
    pieces = [
        Piece(0, 2, "compute", "a"),
        Piece(2, 3, "sync", "a"),
        Piece(5, 4, "compute", "b"),
        Piece(20, 1, "sync", "c"),
    ]
    assert list(merged(pieces, 1)) == pieces
    assert list(merged(pieces, 8)) == [Piece(0, 6, "compute", "a"), Piece(6, 3, "sync", "a"), pieces[3]]
