"""Optimisers: their steps against torch's, their settings and their state."""

import copy
import io

import pytest
import torch
from torch.testing import assert_close

import poptorch
from front_poptorch.driving import assert_same_weights, batches, regression, torch_step
from poptorch import optim


def groups(model):
    return [{"params": model.net[0].parameters(), "lr": 0.02, "weight_decay": 0}, {"params": model.net[2].parameters()}]


@pytest.mark.parametrize(
    ("kind", "settings", "further"),
    [
        (torch.optim.SGD, {"momentum": 0.8, "dampening": 0.3}, None),
        (torch.optim.Adam, {"amsgrad": True, "maximize": True}, None),
        (torch.optim.RMSprop, {"momentum": 0.5, "centered": True}, None),
        (optim.SGD, {"momentum": 0.8, "nesterov": True}, {"loss_scaling": 3.0, "max_grad_norm": 0.5}),
        (optim.AdamW, {"betas": (0.7, 0.9), "eps": 1e-4}, {"loss_scaling": 8.0, "max_grad_norm": 0.5}),
        (optim.LAMB, {"max_weight_norm": 1.0}, {}),
    ],
)
def test_scheduled_steps_and_state_match_the_cpu(kind, settings, further):
    reference = copy.deepcopy(model := regression())
    settings = settings | {"lr": 0.05, "weight_decay": 0.1}
    optimizer, expected = kind(groups(model), **settings, **further or {}), kind(groups(reference), **settings)
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.8) for each in (optimizer, expected)]
    executor, compilations = poptorch.trainingModel(model, optimizer=optimizer), []
    with poptorch.registerPostCompileHook(lambda: compilations.append(1)):
        for batch in batches(10):
            loss = torch_step(reference, expected, *batch, max_grad_norm=(further or {}).get("max_grad_norm"))
            assert_close(executor(*batch)[1], loss, rtol=1e-4, atol=1e-5)
            for scheduler in schedulers:
                scheduler.step()
            executor.setOptimizer(optimizer)
    assert compilations == [1]
    assert_same_weights(model, reference, 1e-4)
    for weight, twin in zip(model.parameters(), reference.parameters(), strict=True):
        state = {key: optimizer.state[weight][key] for key in expected.state[twin]}
        assert_close(state, expected.state[twin], rtol=1e-4, atol=1e-5)


def test_combined_accumulator_trains_alike_in_less_memory():
    reference = regression()
    options = poptorch.Options()
    options.Training.gradientAccumulation(2)
    data, tile_bytes = batches(4), []
    models = [copy.deepcopy(reference) for _ in range(2)]
    for model, further in zip(models, ({}, {"use_combined_accum": True, "velocity_scaling": 4.0}), strict=True):
        optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1, **further)
        executor = poptorch.trainingModel(model, options, optimizer)
        for batch in data:
            executor(*batch)
        tile_bytes.append(sum(executor.getProfile().to_dict()["memory"]["tile_bytes"][0]))
    expected = torch.optim.SGD(reference.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)
    for batch in data:
        torch_step(reference, expected, *batch)
    for model in models:
        assert_same_weights(model, reference)
    assert tile_bytes[1] < tile_bytes[0]


def test_half_training_resumes_from_state_dicts_with_the_same_bits():
    def trainer(model):
        optimizer = optim.Adam(
            model.parameters(), 0.01, eps=0.01, loss_scaling=64.0, first_order_momentum_accum_type=torch.half
        )
        return optimizer, poptorch.trainingModel(model, optimizer=optimizer)

    reference = copy.deepcopy(model := regression())
    data, file = batches(6), io.BytesIO()
    optimizer, executor = trainer(model.half())
    assert optimizer.state_dict()["ipu_state"] is None
    for index, (x, target) in enumerate(data):
        if index == 3:
            torch.save((executor.state_dict(), optimizer.state_dict()), file)
        assert executor(x.half(), target.half())[1].dtype == torch.half
    assert '"FirstMoment___net.0.bias","shape":"[8]","type":"FLOAT16"' in executor._debugGetPopartIR()

    weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert state["ipu_state"]["step___net.0.bias"] == 3
    optimizer, resumed = trainer(regression().half())
    resumed(*(tensor.half() for tensor in data[0]))
    resumed.load_state_dict(weights)
    optimizer.load_state_dict(state)
    for x, target in data[3:]:
        resumed(x.half(), target.half())
    assert_same_weights(resumed, model, 0)

    expected = torch.optim.Adam(reference.parameters(), 0.01, eps=0.01)
    for batch in data:
        torch_step(reference, expected, *batch)
    assert_same_weights(model.float(), reference, 3e-3)


def test_state_moves_between_the_cpu_and_the_device():
    reference = copy.deepcopy(model := regression())
    optimizer, expected = (torch.optim.Adam(each.parameters(), 0.05) for each in (model, reference))
    executor, data = poptorch.trainingModel(model, optimizer=optimizer), batches(6)
    for batch in data:
        torch_step(reference, expected, *batch)
    torch_step(model, optimizer, *data[0])
    executor(*data[1])
    executor.setOptimizer(optimizer := torch.optim.Adam(model.parameters(), 0.05))
    executor(*data[2])
    executor.destroy()
    torch_step(model, optimizer, *data[3])
    executor(*data[4])
    executor.detachFromDevice()
    executor(*data[5])
    assert_same_weights(model, reference)


def test_refused_changes_leave_the_model_training_as_before(capfd):
    reference = copy.deepcopy(model := regression())
    optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.0)
    optimizer.variable_attrs.markAsVariable("weight_decay")
    executor, (batch,) = poptorch.trainingModel(model, optimizer=optimizer), batches(1)
    executor.compile(*batch)
    for message, other in {
        "cannot change from SGD to Adam": optim.Adam(model.parameters()),
        "Unsupported optimizer type Adagrad": torch.optim.Adagrad(model.parameters()),
        "lacks 'net.2.weight'": optim.SGD(model.net[0].parameters(), lr=9),
        "loss_scaling was compiled as the constant 1.0": optim.SGD(model.parameters(), lr=9, loss_scaling=2),
        "accum_type cannot change": optim.SGD(model.parameters(), lr=9, accum_type=torch.half),
        "clipped together cannot change": optim.SGD(model.parameters(), lr=9, max_grad_norm=1),
    }.items():
        with pytest.raises(poptorch.Error, match=message):
            executor.setOptimizer(other)
    expected = torch.optim.SGD(reference.parameters(), lr=0.1)
    torch_step(reference, expected, *batch)
    optimizer.param_groups[0] |= {"lr": 0.3, "weight_decay": 0.5, "colour": "red"}
    executor(*batch)
    assert "keeps the old one until setOptimizer" in capfd.readouterr().err
    assert_same_weights(model, reference)

    executor.setOptimizer(copy.copy(optimizer))
    assert "unexpected group 0 attribute in SGD optimizer: ['colour']" in capfd.readouterr().err
    executor(*batch)
    torch_step(reference, torch.optim.SGD(reference.parameters(), lr=0.3, weight_decay=0.5), *batch)
    assert_same_weights(model, reference)


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "RMSprop", "LAMB"])
def test_settings_survive_a_copy_and_bad_ones_are_named(name):
    kind, weights = getattr(optim, name), [torch.nn.Parameter(torch.ones(2))]
    optimizer = copy.deepcopy(kind(weights, 0.5, loss_scaling=8.0))
    assert (optimizer.param_groups[0]["lr"], optimizer.loss_scaling, optimizer.accum_type) == (0.5, 8, torch.float32)
    assert [optimizer.variable_attrs.isConstant(attr) for attr in ("weight_decay", "loss_scaling")] == [True, False]
    for message, misuse in {
        "Unknown attribute colour": lambda: optimizer.variable_attrs.markAsConstant("colour"),
        "unexpected keyword argument 'colour'": lambda: kind(weights, colour=1),
        "accum_type is torch.int32": lambda: kind(weights, accum_type=torch.int32),
        "Only IPU optimizer states": lambda: optimizer.load_state_dict(torch.optim.SGD(weights).state_dict()),
        "does not train": lambda: poptorch.inferenceModel(torch.sin).setOptimizer(optimizer),
    }.items():
        with pytest.raises(poptorch.Error, match=message):
            misuse()


def test_failed_calls_lose_neither_weights_nor_state():
    reference = copy.deepcopy(model := regression())
    options = poptorch.Options().deviceIterations(2)
    options.Precision.enableFloatingPointExceptions(True)
    optimizer, expected = (torch.optim.Adam(each.parameters(), 0.05) for each in (model, reference))
    executor, (x, target) = poptorch.trainingModel(model, options, optimizer), batches(1)[0]
    executor(x, target)
    with pytest.raises(poptorch.Error, match="overflow"):
        executor(x, torch.cat([target[:3], target[3:] * 1e30]))
    good = copy.deepcopy(optimizer.state_dict())
    optimizer.state[model.net[0].bias]["exp_avg"] = torch.zeros(2)
    with pytest.raises(poptorch.Error, match=r"'net.0.bias' lacks 'exp_avg' of shape \[8\]"):
        executor(x, target)
    optimizer.param_groups[0]["lr"] = -1
    with pytest.raises(poptorch.Error, match="learning_rate"):
        executor.setOptimizer(optimizer)
    optimizer.load_state_dict(good)
    executor(x, target)
    for batch in 2 * list(zip(x.chunk(2), target.chunk(2), strict=True)):
        torch_step(reference, expected, *batch)
    assert_same_weights(model, reference)
