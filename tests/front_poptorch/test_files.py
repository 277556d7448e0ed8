"""Saving and loading."""

import collections
import zipfile

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch

Result = collections.namedtuple("Result", "value calls")
X = torch.arange(8.0).view(4, 2)


class Counter(nn.Module):
    def __init__(self, width=3):
        super().__init__()
        self.layer = nn.Linear(2, width)
        self.register_buffer("calls", torch.tensor(0.0))

    def forward(self, x, dtype=torch.float32, scale=2):
        self.calls += 1
        return {"result": Result(self.layer(x).to(dtype) * scale, self.calls * 1)}


def two_iterations():
    return poptorch.Options().deviceIterations(2).setAvailableMemoryProportion({"IPU0": 0.3})


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    executor = poptorch.inferenceModel(Counter(), two_iterations())
    executor(X)
    executor.save(path := tmp_path_factory.mktemp("saved") / "new" / "model.poptorch")
    return executor, path


def test_loaded_model_carries_on_where_the_saved_one_stopped(saved):
    executor, path = saved
    loaded = poptorch.load(path, lambda options: options.modelName("again"))
    got = loaded(x=X)["result"]
    assert_close(got.value, executor.model.layer(X) * 2)
    assert got.calls.tolist() == [3, 4]
    assert loaded.options.toDict() == executor.options.toDict() | {"model_name": "again"}
    assert loaded.getProfile().to_dict()["cycles"] == executor.getProfile().to_dict()["cycles"]
    assert loaded(X, torch.float32)["result"].calls.tolist() == [5, 6]
    with pytest.raises(poptorch.Error, match="Value mismatch for dtype"):
        loaded(X, torch.half)
    with pytest.raises(poptorch.Error, match="loadExecutable"):
        _ = loaded.model


def test_load_executable_takes_the_modules_weights(saved):
    model = Counter()
    executor = poptorch.inferenceModel(model, two_iterations())
    executor.loadExecutable(saved[1])
    assert_close(executor(X)["result"].value, model.layer(X) * 2)
    with pytest.raises(poptorch.Error, match=r"'layer.weight' is float32\[5, 2\]"):
        poptorch.inferenceModel(Counter(5), two_iterations()).loadExecutable(saved[1])
    with pytest.raises(poptorch.Error, match="2 micro-batches"):
        poptorch.inferenceModel(model).loadExecutable(saved[1])


def test_offline_export(tmp_path):
    executor = poptorch.inferenceModel(nn.Tanh(), poptorch.Options().useOfflineIpuTarget(1))
    executor.compileAndExport(tmp_path, X)
    with pytest.raises(poptorch.Error, match="offline device"):
        executor(X)
    loaded = poptorch.load(tmp_path)
    assert_close(loaded(X), X.tanh())
    assert loaded.getProfile().to_dict()["device"]["name"] == "mk1"
    executor.save(tmp_path / "bare", export_model=False)
    with pytest.raises(poptorch.Error, match="export_model=False"):
        poptorch.load(tmp_path / "bare")


def test_files_hold_no_pickle_and_bad_ones_are_refused(saved, tmp_path):
    with zipfile.ZipFile(saved[1]) as file:
        members = {name: file.read(name) for name in file.namelist()}
    assert {name.rpartition(".")[2] for name in members} == {"json", "onnx", "npy"}
    with zipfile.ZipFile(tmp_path / "newer", "w") as file:
        file.writestr("manifest.json", members["manifest.json"].replace(b'"version": 1', b'"version": 2'))
    (tmp_path / "cut").write_bytes(saved[1].read_bytes()[:500])
    torch.save(nn.ReLU(), tmp_path / "pickled")
    for name in ("newer", "cut", "pickled", "absent"):
        with pytest.raises(poptorch.Error, match=f"Invalid file .*{name}"):
            poptorch.load(tmp_path / name)
