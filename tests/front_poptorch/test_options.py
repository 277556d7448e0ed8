"""Options."""

import copy
import json
from pathlib import Path

import pytest
import torch
from torch import nn

import poptorch
from front_poptorch.driving import compiled
from poptorch._options_page import page


def test_options_page_is_current():
    assert (Path(__file__).parents[2] / "docs" / "poptorch-options.md").read_text() == page()


def test_used_options_freeze_and_their_copies_do_not():
    options = poptorch.Options().deviceIterations(5)
    executor = poptorch.inferenceModel(nn.ReLU(), options)
    assert options.defaultOutputMode()
    assert executor.options.output_mode == poptorch.OutputMode.All
    assert poptorch.trainingModel(nn.PReLU(), options).options.output_mode == poptorch.OutputMode.Final
    for change in (lambda o: o.randomSeed(1), lambda o: o.Precision.enableStochasticRounding(True)):
        for frozen in (options, executor.options):
            with pytest.raises(poptorch.Error, match="frozen"):
                change(frozen)
            change(copy.deepcopy(frozen))
    assert options.clone().device_iterations == 5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda o: o.deviceIterations(0), "deviceIterations must be at least 1"),
        (lambda o: o.deviceIterations(1.5), "whole number"),
        (lambda o: o.outputMode("All"), "OutputMode"),
        (lambda o: o.outputMode(poptorch.OutputMode.EveryN), "output_return_period"),
        (lambda o: o.set(colour=1), "Invalid option colour"),
        (lambda o: setattr(o, "deviceIterations", 4), "is a method"),
        (lambda o: o.Precision.setPartialsType(torch.int32), "torch.float or torch.half"),
        (lambda o: o.Distributed.configureProcessId(2, 2), "must be below"),
        (lambda o: o._Popart.set("colour", 1), "Unknown PopART option 'colour'"),
        (lambda o: o._Popart.setPatterns({"Colour": True}), "Colour"),
        (lambda o: o.Training.gradientAccumulation(2), "gradientAccumulation"),
        (lambda o: o._Popart.set("customCodelets", ["a.cpp"]), "customCodelets.* is not supported"),
    ],
)
def test_bad_and_refused_options_are_named(change, message):
    options = poptorch.Options()
    with pytest.raises(poptorch.Error, match=message):
        change(options)
        compiled(nn.ReLU(), torch.ones(2), options=options)


def test_options_from_a_file_and_the_environment(tmp_path, monkeypatch):
    defaults = {"deviceIterations": 3, "modelName": "net", "outputMode": ["poptorch.OutputMode.EveryN", 3]}
    monkeypatch.setenv("POPTORCH_DEFAULT_OPTIONS", json.dumps(defaults))
    (path := tmp_path / "a.conf").write_text(
        "# A comment\nPrecision.setPartialsType(torch.half)\n\n_Popart.set('dotChecks', ['Final'])\n"
        "setExecutionStrategy(poptorch.ShardedExecution(poptorch.Stage('a').ipu(0)))\n"
    )
    values = poptorch.Options().loadFromFile(path).toDict()
    expected = {"device_iterations": 3, "model_name": "net", "output_return_period": 3, "partials_type": "half"}
    assert values.items() >= (expected | {"dotChecks": ["Final"], "execution_mode": 1}).items()
    monkeypatch.setenv("POPTORCH_DEFAULT_OPTIONS", "[")
    with pytest.raises(poptorch.Error, match="POPTORCH_DEFAULT_OPTIONS"):
        poptorch.Options()


@pytest.mark.parametrize("line", ["deviceIterations(", "colour(1)", "modelName(open('x').read())", "__class__()"])
def test_bad_line_in_a_file_changes_nothing(tmp_path, line):
    (path := tmp_path / "a.conf").write_text(f"deviceIterations(2)\n{line}")
    options = poptorch.Options()
    with pytest.raises(poptorch.options.ConfigFileError, match=r"at line 2 of a.conf"):
        options.loadFromFile(path)
    assert options.device_iterations == 1
