"""Devices, profiles and reports, as an unedited script meets them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ipusim
import popart
import pva
from front_popart.driving import assert_same, build, floats, model_device, new_session, prepared, step
from popart.options_page import options_page

Y = "MatMul:0"


def product(rows=8, depth=8, columns=8, dtype="FLOAT"):
    builder = popart.Builder()
    operands = [builder.addInputTensor(dtype, shape) for shape in ([rows, depth], [depth, columns])]
    builder.addOutputTensor(builder.aiOnnx.matmul(operands))
    return builder


def profile_of(builder, **settings):
    return prepared(builder, [Y], **settings).getReport().profile.to_dict()


def plan_of(builder, **settings):
    return next(op["plan"] for op in profile_of(builder, **settings)["ops"] if op["plan"])


def test_each_way_to_get_a_device():
    manager = popart.DeviceManager()
    devices = [
        manager.createIpuModelDevice({}),
        manager.createIpuModelDevice({"numIPUs": "2", "tilesPerIPU": 20, "ipuVersion": "ipu1"}),
        manager.createCpuDevice(),
        manager.acquireAvailableDevice(2),
        manager.createOfflineIPUDevice({"ipuVersion": "ipu21"}),
    ]
    assert [(device.type.name, device.numIpus, device.tilesPerIPU, device.ipuVersion) for device in devices] == [
        ("IpuModel", 1, 4, "ipu2"),
        ("IpuModel", 2, 20, "ipu1"),
        ("Cpu", 1, 4, "ipu2"),
        ("Ipu", 2, 1472, "ipu2"),
        ("OfflineIpu", 1, 1472, "ipu21"),
    ]
    assert manager.enumerateDevices(popart.SyncPattern.Full) == []
    with devices[3] as device:
        assert device.isAttached
    assert not device.isAttached


def test_a_named_device_overrides_the_script(monkeypatch):
    monkeypatch.setenv("IPUSIM_DEVICE", "bow")
    assert model_device(tilesPerIPU=4).device == ipusim.Device.load("bow")
    assert [device.type for device in popart.DeviceManager().enumerateDevices()] == [popart.DeviceType.Ipu]


def test_hardware_refuses_a_model_that_does_not_fit(tmp_path):
    engine = {"autoReport.all": "true", "autoReport.directory": str(tmp_path), "debug.allowOutOfMemory": "true"}
    device = popart.DeviceManager().acquireAvailableDevice()
    session = new_session(product(16384, 16384, 16384), [Y], device=device, engineOptions=engine)
    with pytest.raises(popart.OutOfMemoryException, match="prepareDevice: Poplar compilation") as caught:
        session.prepareDevice()
    profile = ipusim.Profile.load(caught.value.getProfilePath())
    assert profile.diagnosis() in str(caught.value) and caught.value.getSummaryReport() == str(profile)


def test_a_model_device_warns_once_and_runs():
    builder, [y], feed = build(lambda b, ids: b.aiOnnx.neg(ids), floats(1024, 1024))
    session = prepared(builder, [y])
    with pytest.warns(ipusim.DoesNotFitWarning) as warned:
        results = [step(session, feed)[y] for _ in range(2)]
    assert len(warned) == 1
    assert_same(results, [-feed["input"]] * 2)


def test_the_proportion_and_partials_reach_the_planner():
    builder, device = product(512, 512, 512, "FLOAT16"), model_device(tilesPerIPU=64)
    default = plan_of(builder, device=device)
    tight = plan_of(builder, device=device, matmulOptions={"availableMemoryProportion": "0.05"})
    assert tight["budget_bytes"] == pytest.approx(default["budget_bytes"] / 12, abs=1)
    half = plan_of(builder, device=device, partialsTypeMatMuls="half")
    assert half != default
    builder.setPartialsType(Y, "HALF")
    assert plan_of(builder, device=device, lstmOptions={"partialsType": "float"}) == half
    builder.setAvailableMemoryProportion(Y, 0.3)
    per_op = plan_of(builder, device=device, matmulOptions={"availableMemoryProportion": "0.05"})
    assert per_op["budget_bytes"] == pytest.approx(default["budget_bytes"] / 2, abs=1)


def test_the_command_line_the_api_and_popart_agree(tmp_path):
    builder, [y], _ = build(
        lambda b, ids: b.aiOnnx.softmax(
            [b.aiOnnx.relu([b.aiOnnx.conv([*ids, b.addInitializedInputTensor(floats(8, 4, 3, 3))])])]
        ),
        floats(2, 4, 16, 16),
    )
    builder.saveModelProto(str(path := tmp_path / "model.onnx"))
    command = subprocess.run(
        [sys.executable, "-m", "ipusim", "run", path, "--json", "-"], capture_output=True, check=True
    )
    session = prepared(builder, [y], device=popart.DeviceManager().acquireAvailableDevice())
    profiles = [
        json.loads(command.stdout),
        ipusim.compile(path).profile().to_dict(),
        session.getReport().profile.to_dict(),
    ]
    first, *others = (profile | {"model": ""} for profile in profiles)
    assert others == [first, first]


def test_the_profile_lists_options_without_effect():
    builder = product()
    builder.setInplacePreferences(Y, {"AddLhsInplace": 1})
    [note] = profile_of(builder, enableOutlining=False, engineOptions={"opt.useAutoloader": "true"})["notes"]
    assert all(name in note for name in ("enableOutlining", "opt.useAutoloader", "setInplacePreferences"))


def test_pva_gives_memory_and_cycles():
    class Visitor(pva.ProgramVisitor):
        def visitOnTileExecute(self, program):
            names.append(program.name)

    session, names = prepared(product(), [Y], batches=3, instrumentWithHardwareCycleCounter=True), []
    inputs = dict.fromkeys(["input", "input/1"], floats(3, 8, 8))
    for name in ("first", "second"):
        session.run(popart.PyStepIO(inputs, session.initAnchorArrays()), name)
    report = session.getReport()
    tiles = [tile.memory.total.includingGaps for tile in report.compilation.tiles]
    assert [tiles] == report.profile.to_dict()["memory"]["tile_bytes"]
    assert report.compilation.target.totalMemory == 4 * 624 * 1024
    assert report.compilation.target.architecture == pva.IPU.Architecture.Ipu2
    assert [run.name for run in report.execution.runs] == ["first", "second"]
    steps = report.execution.runs[1].steps
    cycles = steps[-1].ipus[0].activeCycles.cyclesTo.max - steps[0].ipus[0].activeCycles.cyclesFrom.max
    assert cycles == session.getCycleCount() > 0
    for each in steps:
        each.program.accept(Visitor())
    assert names and all(name.startswith(Y) for name in names)
    assert [operation.name for operation in pva.OperationAnalysis(report).operations] == [Y]
    assert pva.OperationAnalysis(report).operations[0].debugContext.name == Y and Y in session.getSummaryReport()
    computed = {step.program.name for step in steps if step.program.type is pva.Program.Type.OnTileExecute}
    assert {each.name for each in report.compilation.computeSets} == computed


def test_poplar_engine_options_ask_for_a_profile(monkeypatch, tmp_path):
    engine = {"autoReport.all": "true", "autoReport.directory": str(tmp_path)}
    monkeypatch.setenv("POPLAR_ENGINE_OPTIONS", json.dumps(engine))
    session = prepared(product(), [Y])
    assert pva.openReport(tmp_path / "inference" / "profile.pop").profile == session.getReport().profile
    monkeypatch.setenv("POPLAR_ENGINE_OPTIONS", "autoReport.all")
    with pytest.raises(popart.popart_exception, match="POPLAR_ENGINE_OPTIONS must be a JSON object"):
        prepared(product(), [Y])


SCRIPT = """
import numpy as np, popart
builder = popart.Builder()
y = builder.aiOnnx.exp([builder.addInputTensor("FLOAT", [4, 8])])
for batches in (1, 5):
    device = popart.DeviceManager().createIpuModelDevice({})
    session = popart.InferenceSession(builder.getModelProto(), popart.DataFlow(batches, [y]), device)
    session.prepareDevice()
    anchors = session.initAnchorArrays()
    for _ in range(3):
        session.run(popart.PyStepIO({"input": np.zeros((batches, 4, 8), np.float32)}, anchors))
    print(anchors[y].max())
"""


def test_an_unedited_script_gets_profiles_and_a_summary(tmp_path):
    environment = os.environ | {"IPUSIM_REPORT": str(tmp_path / "new"), "IPUSIM_VALUES": "off"}
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True, check=True)
    profiles = [ipusim.Profile.load(path) for path in sorted((tmp_path / "new").glob("*.json"))]
    assert sorted(path.name for path in (tmp_path / "new").glob("*.html")) == ["inference-1.html", "inference-2.html"]
    notice, *summaries = done.stderr.splitlines()
    assert done.stdout.split() == ["0.0", "0.0"] and "IPUSIM_VALUES=off" in notice
    assert [profile.to_dict()["micro_batches"] for profile in profiles] == [1, 5]
    for profile, summary in zip(profiles, summaries, strict=True):
        assert f"{profile.micro_batches_per_second:,.1f} micro-batches/s" in summary and "3 runs" in summary


def test_the_random_state_can_be_restored():
    builder, [half], feed = build(lambda b, ids: b.aiOnnx.cast(ids, "FLOAT16"), floats(99))
    session = prepared(builder, [half], enableStochasticRounding=True)
    session.setRandomSeed(2**63)
    first, state, second = step(session, feed)[half], session.getRNGState(), step(session, feed)[half]
    session.setRNGState(state)
    assert np.array_equal(step(session, feed)[half], second) and not np.array_equal(first, second)


def test_floating_point_checks_stop_a_run():
    builder, [y], feed = build(lambda b, ids: b.aiOnnx.log(ids), np.float32([-1]))
    with pytest.raises(popart.poplar_application_runtime_error, match="Log"):
        step(prepared(builder, [y], enableFloatingPointChecks=True), feed)


def test_the_options_page_is_current():
    assert (Path(__file__).parents[2] / "docs" / "popart-options.md").read_text() == options_page()
