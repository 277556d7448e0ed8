import itertools
import json
from dataclasses import replace

import numpy as np
import pytest

import ipusim
from ipucompiler.builder import Builder
from ipucompiler.graph import Graph, Kind
from ipucompiler.options import Options
from ipucompiler.pipeline import compile_graph
from ipucompiler.program import Sync
from ipusim.engine import fast_forward
from ipusim.engine.simulation import simulate
from oracles import Net
from systems.chains import annotated, chain, residual_net, system


def profile(model, device, **options):
    return ipusim.compile(model, device, **options).profile()


def copy_through(rows):
    net = Net()
    net.op("Relu", net.op("Neg", net.input(rows, 1024)))
    return net.model()


def test_speed_ups_of_48_equal_layers():
    model, common = chain([1536] * 49, rows=512), {"iterations": 200, "host_io": False}
    one = profile(model, "mk2", **common).micro_batches_per_second
    sharded, pipelined, replicated = (
        profile(model, "m2000", **common, **options) for options in ({}, {"pipeline": True}, {"replicas": 4})
    )
    assert sharded.micro_batches_per_second <= 1.05 * one
    assert 3 * one <= pipelined.micro_batches_per_second <= 4 * one
    assert 3.5 * one <= replicated.micro_batches_per_second <= 4 * one
    assert pipelined.data["system"]["cuts"] == ["layer12", "layer24", "layer36"]
    assert all(0.7 < ipu["idle_share"] < 0.8 for ipu in sharded.data["system"]["ipus"])


def test_replicas_saturate_the_host_link():
    device, model = system(4, tiles=1472), copy_through(2048)
    result = profile(model, device, replicas=4, iterations=50)
    assert 0.9 < result.micro_batches_per_second * 2048 * 1024 * 4 / device.host.bytes_per_second <= 1
    own_links = profile(model, system(4, tiles=1472, **{"host.ipus_per_link": 1}), replicas=4, iterations=50)
    assert own_links.micro_batches_per_second > 1.5 * result.micro_batches_per_second


def test_a_pipeline_fills_and_drains():
    model, options = (
        chain([64, 64, 256, 64], rows=32),
        {"pipeline": True, "host_io": False, "cuts": ["layer1", "layer2"]},
    )
    short, long = (profile(model, system(3), iterations=count, **options) for count in (3, 1003))
    stages = [stage["cycles"] for stage in long.data["system"]["stages"]]
    assert long.data["system"]["slowest_stage"]["stage"] == np.argmax(stages)
    period, hand_over = (long.cycles - short.cycles) / 1000, long.data["cycles"]["inter_ipu"] / 1003
    assert period == pytest.approx(max(stages) + hand_over, rel=0.02)
    assert short.cycles > sum(stages) + 2 * max(stages)
    for ipu, cycles in zip(long.data["system"]["ipus"], stages, strict=True):
        assert ipu["idle_share"] == pytest.approx((max(stages) - cycles) / period, abs=0.01)


@pytest.mark.parametrize("seed", range(24))
def test_shortcuts_give_exactly_the_unrolled_run(seed):
    rng = np.random.default_rng(seed)
    replicas, parts, trains = int(rng.choice([1, 2, 3, 6])), int(rng.integers(1, 4)), seed % 3 == 0
    options = {name: bool(rng.integers(2)) for name in ("pipeline", "phased", "prefetch")}
    options |= {"train": "sgd", "accumulate": 11, "iterations": 66} if trains else {"iterations": 71}
    figures = {"host.bytes_per_second": float(rng.choice([2e7, 1e8, 5e9])), "streaming_memory.ipus_per_link": 2}
    device = system(replicas * parts, tiles=5, **figures)
    executable = ipusim.compile(residual_net(seed).model(), device, replicas=replicas, io_tiles=seed % 2, **options)
    fast, unrolled = (simulate(executable.program, shortcuts) for shortcuts in (True, False))
    assert fast.total_cycles == unrolled.total_cycles
    assert [track.spent for track in fast.ipus.values()] == [track.spent for track in unrolled.ipus.values()]
    assert not any(track.skips for track in unrolled.ipus.values())


def test_a_long_run_takes_no_more_events_than_a_short_one():
    options = {"pipeline": True, "replicas": 4, "io_tiles": 1}
    short, long = (profile(chain([32] * 4), system(8), iterations=count, **options) for count in (1000, 10**9))
    assert len(long.timing.ipus[0].spans) <= 2 * len(short.timing.ipus[0].spans) < 1000
    assert not long.timing.extrapolated


def test_a_system_that_has_not_settled_is_finished_at_its_mean_pace(monkeypatch):
    executable = ipusim.compile(chain([32] * 3), system(3), replicas=3, iterations=3000)
    exact, state = simulate(executable.program), fast_forward.FastForward._state
    monkeypatch.setattr(fast_forward, "_PATIENCE", 600)
    monkeypatch.setattr(fast_forward.FastForward, "_state", lambda self: (state(self)[0], object()))
    assert executable.profile().cycles == pytest.approx(exact.total_cycles, rel=0.01)
    assert "mean pace" in str(executable.profile())


@pytest.mark.parametrize(("device", "replicas"), [("m2000", 2), ("m2000", 4), ("pod16", 16), ("pod64", 16)])
def test_all_reduce_approaches_the_ring_bound(device, replicas):
    device, ratios = ipusim.Device.load(device), []
    for size in 2**8, 2**18, 2**26:
        b = Builder(graph := Graph("all-reduce"))
        graph.inputs["x"] = b.tensor("x", (size,), np.dtype(np.float32), kind=Kind.STREAM)
        graph.outputs["y"] = b.op("AllReduce", graph.inputs["x"], operator="sum", replicas=replicas)
        timing = simulate(compile_graph(graph, device, Options(replicas=replicas, host_io=False)))
        bound_seconds = 2 * (replicas - 1) / replicas * size * 4 / device.ipu_link.bytes_per_second
        ratios.append(timing.total_cycles / device.clock_hz / bound_seconds)
    assert ratios[0] > ratios[1] > ratios[2] >= 1
    assert ratios[2] < 1.02


def test_copies_that_share_a_link_wait_for_each_other():
    """On a line of three IPUs, stage 0 sends 0 to 2, and stage 2 sends over one of the same links or against them."""

    def copying_cycles(ipus):
        net = Net()
        net.op("Abs", net.op("Neg", net.op("Relu", net.op("Neg", net.input(1024, 1024)))))
        model = annotated(net.model(), pipeline_stage=range(4), ipu_number=ipus)
        device = system(4, tiles=1472, wiring=[{"pairs": [[0, 1]], "every": 1}])
        return profile(model, device, pipeline=True, iterations=100, host_io=False).data["cycles"]["inter_ipu"]

    assert copying_cycles([0, 2, 1, 3]) == pytest.approx(2 * copying_cycles([0, 1, 2, 3]), rel=0.05)


def test_distance_costs_latency_and_sync():
    def cycles(device, ipu):
        result = profile(annotated(copy_through(1), ipu_number=[0, ipu]), ipusim.Device.load(device), host_io=False)
        return np.array([result.data["system"]["ipus"][0]["cycles"][name] for name in ("sync", "inter_ipu")])

    assert (cycles("pod16", 1) < cycles("pod16", 15)).all()
    assert cycles("pod64", 62)[1] == cycles("pod64", 2)[1]
    assert (cycles("pod256", 2) < cycles("pod256", 64)).all()


def test_prefetch_and_io_tiles_hide_the_host():
    def cycles(**options):
        return profile(chain([512] * 25, rows=128), "mk2", iterations=100, **options).cycles

    overlapped, synthetic = cycles(io_tiles=32), cycles(io_tiles=32, host_io=False)
    assert synthetic < overlapped < cycles() < cycles(prefetch=False)
    assert overlapped - synthetic < 0.2 * (cycles() - cycles(host_io=False))


def test_io_tiles_hold_the_streams():
    memory = profile(copy_through(1024), "mk2", io_tiles=2).data["memory"]
    assert not memory["fits"] and len(memory["tile_bytes"][0]) == 1472
    assert memory["worst_tile"]["tile"] == 1470 and memory["max_tile_bytes"] > 1024 * 1024 * 4


def test_phased_execution_trades_time_for_memory():
    model, device = chain([256] * 17), system(1)
    whole, by_node = profile(model, device), profile(model, device, phased=True)
    phases = [index // 8 for index in range(32)]
    by_phase = profile(annotated(chain([256] * 17), execution_phase=phases), device, phased=True)
    assert by_node.max_tile_bytes < by_phase.max_tile_bytes < device.tile_bytes < whole.max_tile_bytes
    weight_bytes = 16 * 256 * 256 * 4
    assert by_node.data["system"]["streaming_bytes"] == weight_bytes
    assert by_node.seconds - whole.seconds >= weight_bytes / device.streaming_memory.bytes_per_second
    assert not profile(model, system(1, **{"streaming_memory.bytes_per_ipu": 1000}), phased=True).fits


def test_stashes_are_deepest_on_the_first_ipu():
    options = {"train": "sgd", "accumulate": 5, "pipeline": True, "cuts": ["layer1", "layer2"]}
    executable = ipusim.compile(residual_net().model(), system(3), **options)
    assert {(op.ipu, op.attrs["depth"]) for op in executable.graph.ops if op.type == "Stash"} == {(0, 5), (1, 3)}
    assert [stage["ipu"] for stage in executable.profile().data["system"]["stages"]] == [0, 1, 2, 1, 0]


def test_a_deadlock_says_who_waits_for_whom():
    program = ipusim.compile(chain([8] * 3), system(2)).program
    first, second = Sync(ipus=(0, 1)), Sync(ipus=(0, 1))
    with pytest.raises(ipusim.Error, match="IPU 0 waits for IPU 1; IPU 1 waits for IPU 0"):
        simulate(replace(program, trees=[[first, second], [second, first]]))


def test_the_trace_has_a_track_for_each_ipu_and_link(tmp_path):
    result = profile(chain([32] * 3), system(8), replicas=4, pipeline=True, iterations=500)
    result.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = {event["args"]["name"] for event in events if event["ph"] == "M"}
    assert names >= {*(f"IPU {ipu}" for ipu in range(8)), "link 0 to 1", "link 6 to 7", "host link 1 in"}
    spans = [event for event in events if event["ph"] == "X"]
    assert max(span["ts"] + span["dur"] for span in spans) == pytest.approx(result.seconds * 1e6)
    for before, after in itertools.pairwise(spans):
        assert before["tid"] != after["tid"] or before["ts"] + before["dur"] <= after["ts"] + 1e-6


@pytest.mark.parametrize(
    ("options", "activity"),
    [({"replicas": 4, "train": "sgd"}, "inter_ipu"), ({"phased": True, "sharding": "off"}, "host")],
)
def test_the_ops_rows_account_for_the_time_on_the_links(options, activity):
    data = profile("mlp", "m2000", host_io=False, **options).data
    assert sum(op["cycles_by_kind"].get(activity, 0) for op in data["ops"]) == data["cycles"][activity] > 0


def test_a_copy_between_ipus_has_its_time_in_its_row():
    data = profile(copy_through(4096), system(2), host_io=False).data
    [copy] = [op for op in data["ops"] if op["type"] == "IpuCopy"]
    assert copy["cycles"] == pytest.approx(data["cycles"]["inter_ipu"], rel=0.01)
