"""Devices, profiles, logging and the environment."""

import json
import subprocess
import sys

import pytest
import torch
from torch import nn

import ipusim
import poptorch
from front_poptorch.driving import compiled

X = torch.ones(4, 8)


@pytest.mark.parametrize(
    ("environment", "name", "tiles"),
    [
        ({}, "mk2", 1472),
        ({"POPTORCH_SMALL_IPU_MODEL": "1"}, "mk2", 4),
        (
            {"POPTORCH_SMALL_IPU_MODEL": "1", "POPTORCH_IPU_MODEL": "1", "POPTORCH_IPU_MODEL_VERSION": "ipu1"},
            "mk1",
            1216,
        ),
        ({"POPTORCH_SMALL_IPU_MODEL": "1", "IPUSIM_DEVICE": "bow"}, "bow", 1472),
    ],
)
def test_environment_chooses_the_device(monkeypatch, environment, name, tiles):
    for variable, value in environment.items():
        monkeypatch.setenv(variable, value)
    device = compiled(nn.ReLU(), X).getProfile().to_dict()["device"]
    assert (device["name"], device["tiles_per_ipu"]) == (name, tiles)
    assert poptorch.ipuHardwareIsAvailable() == (name == "bow")
    assert poptorch.ipuHardwareVersion() == 2 * (name == "bow")


def test_model_that_does_not_fit(monkeypatch):
    executor = poptorch.inferenceModel(nn.Tanh())
    with pytest.raises(poptorch.Error, match="popart::Session::prepareDevice: Poplar compilation"):
        executor.compile(torch.empty(2**29))
    assert not executor.isCompiled()
    monkeypatch.setenv("POPTORCH_SMALL_IPU_MODEL", "1")
    with pytest.warns(ipusim.DoesNotFitWarning):
        assert not executor(torch.zeros(2**20)).any()


def test_profiles_are_written_and_list_options_without_effect(tmp_path, monkeypatch):
    monkeypatch.setenv("POPLAR_ENGINE_OPTIONS", json.dumps({"autoReport.directory": str(tmp_path)}))
    options = poptorch.Options().enableProfiling().modelName("net").useIpuId(1).logCycleCount(True)
    options._Popart.set("enableOutlining", False)
    executor = compiled(nn.Linear(8, 8), X, options=options)
    with pytest.raises(poptorch.Error, match="run the model at least once"):
        executor.cycleCount()
    executor(X)
    report = json.loads((tmp_path / "net" / "profile.pop").read_text())
    assert "without effect on a simulator: enableOutlining, useIpuId." in json.dumps(report)
    assert executor.cycleCount() == int(report["cycles"]["total"])
    parts = (executor.getHostIpuLatency(), executor.getComputeLatency(), executor.getIpuHostLatency())
    assert sum(part[2] for part in parts) == pytest.approx(report["seconds"])
    assert executor.getPerfCounters()["output_complete"] == [[pytest.approx(executor.getLatency()[2])]]


def test_synthetic_data_removes_host_traffic():
    executor = poptorch.inferenceModel(nn.Sigmoid(), poptorch.Options().enableSyntheticData(True))
    assert not executor(X).any()
    assert executor.getProfile().to_dict()["cycles"]["host"] == 0
    with pytest.raises(poptorch.Error, match="Cycle count logging is disabled"):
        executor.cycleCount()


def test_precision_options():
    options = poptorch.Options()
    options.Precision.setPartialsType(torch.half).enableFloatingPointExceptions(True)
    x = torch.ones(256, 256).half()
    executors = [compiled(lambda x: x @ x, x, options=chosen) for chosen in (options, None)]
    half, full = (executor.getProfile().to_dict()["cycles"]["compute"] for executor in executors)
    assert half < full
    assert executors[1](x * 100).max() == 65504
    with pytest.raises(poptorch.Error, match="overflow"):
        executors[0](x * 100)


def test_log_level_follows_the_environment(monkeypatch, capfd):
    compiled(nn.Tanh(), X)
    assert not capfd.readouterr().err
    monkeypatch.setenv("POPTORCH_LOG_LEVEL", "TRACE")
    compiled(nn.Tanh(), X)
    assert "%Tanh:0 : Float(4, 8) = popart::tanh(%input)" in capfd.readouterr().err
    with pytest.raises(ValueError, match="Unknown log level: LOUD"):
        poptorch.setLogLevel("LOUD")


def test_unedited_script_gets_a_profile_and_a_summary(tmp_path, monkeypatch):
    monkeypatch.setenv("IPUSIM_REPORT", str(tmp_path))
    monkeypatch.setenv("IPUSIM_VALUES", "off")
    script = "import torch, poptorch; print(poptorch.inferenceModel(torch.nn.Sigmoid())(torch.ones(2)).tolist())"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout == "[0.0, 0.0]\n"
    assert [line for line in done.stderr.splitlines() if not line.startswith("ipusim:")] == []
    assert "samples/s" in done.stderr
    assert json.loads((tmp_path / "inference-1.json").read_text())["memory"]["fits"]


def test_import_without_torch_names_the_extra():
    script = "import sys; sys.modules['torch'] = None; import poptorch"
    assert "ipusim[torch]" in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr


def test_popart_options_apply(tmp_path):
    options = poptorch.Options().logDir(tmp_path).connectionType(poptorch.ConnectionType.OnDemand)
    options._Popart.set("constantWeights", True).set("dotChecks", ["Final"]).setPatterns({"InPlace": False})
    model = nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.Tanh()).eval()
    executor = compiled(model, X[None], options=options)
    assert not executor.isAttachedToDevice()
    torch.testing.assert_close(executor(X[None]), model(X[None]))
    assert executor.isAttachedToDevice()
    assert "Inplace" not in executor._debugGetPopartIR()
    assert [path.name for path in tmp_path.iterdir()] == ["Final_r.dot"]
    with pytest.raises(poptorch.Error, match="constantWeights"):
        executor.copyWeightsToDevice()
