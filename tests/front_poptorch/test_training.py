"""trainingModel: the loss, the weights on both sides, anchors and files."""

import copy
import pickle
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import poptorch
from front_poptorch.driving import Module, assert_same_weights, batches, regression, torch_step


def test_outermost_loss_is_minimised_and_only_trainable_weights_move():
    def forward(self, x, target):
        output = self.tied(self.first(self.frozen(x) + self.unlisted))[:, :3]
        terms = nn.L1Loss()(output, target) + 2 * poptorch.identity_loss(output**2, "mean")
        with torch.no_grad():
            metric = F.mse_loss(output, target)
        return metric, poptorch.identity_loss(terms * torch.ones(2), "sum")

    layers = {name: nn.Linear(4, 4) for name in ("frozen", "first", "tied", "unused")}
    model = Module(forward, **layers, unlisted=nn.Parameter(torch.ones(4)))
    model.frozen.requires_grad_(False)
    model.tied.weight = model.first.weight
    reference = copy.deepcopy(model)
    optimizer, expected = (
        torch.optim.SGD([x for x in each.parameters() if x is not each.unlisted], lr=0.1, weight_decay=0.1)
        for each in (model, reference)
    )
    executor = poptorch.trainingModel(model, optimizer=optimizer)
    for batch in batches(3):
        assert_close(executor(*batch)[1], torch_step(reference, expected, *batch))
    assert_same_weights(model, reference)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda y: y.sum(), "Couldn't find a loss in graph"),
        (lambda y: F.l1_loss(y, y * 2) + F.mse_loss(y, y * 2), "Multiple independent losses"),
        (lambda y: (loss := F.l1_loss(y, y * 2), loss + y.sum()), "several results that are computed from its loss"),
        (lambda y: poptorch.identity_loss(y, "max"), "Unsupported reduction type 'max'"),
        (
            lambda y: poptorch.identity_loss(poptorch.custom_op([y], "Det", "ai.onnx", 1, [y[0, 0]])[0], "none"),
            "Det.* has no gradient",
        ),
    ],
)
def test_bad_losses_are_named(function, message):
    model = Module(lambda self: function(self.weight), weight=nn.Parameter(torch.eye(2)))
    with pytest.raises(poptorch.Error, match=message):
        poptorch.trainingModel(model)()


def assert_trains_as_torch(model, data, options=None):
    reference = copy.deepcopy(model)
    optimizer, expected = (torch.optim.SGD(each.parameters(), 0.1, momentum=0.5) for each in (model, reference))
    executor = poptorch.trainingModel(model, options, optimizer)
    for batch in data:
        executor(*batch)
        torch_step(reference, expected, *batch)
    assert_same_weights(model, reference)


def test_what_the_model_makes_of_its_loss_is_minimised():
    def forward(self, x, target):
        losses = F.mse_loss(self.layer(x), target, reduction="none")
        return losses.detach(), (losses * target.abs()).mean() + self.layer.weight.square().sum()

    assert_trains_as_torch(Module(forward, layer=nn.Linear(4, 3)), batches(2))


def test_weights_that_forward_reaches_by_other_ways_are_trained():
    def forward(self, x, target):
        self.calls.data = self.calls + 1
        loss = F.mse_loss(self.net(x * self.listed[0])[:, :3], target)
        return loss.exp(), loss

    shared = nn.Linear(4, 4, bias=False)
    net = nn.Sequential(shared, nn.BatchNorm1d(4, momentum=None), shared)
    model = Module(forward, net=net, scale=nn.Parameter(torch.randn(4)), calls=torch.zeros(()))
    model.listed = [model.scale]
    assert_trains_as_torch(model, batches(3))


@pytest.mark.parametrize("accumulation", [1, 2])
def test_forward_may_change_a_trained_weight(accumulation):
    def forward(self, indices):
        self.layer.weight.data.clamp_(-0.3, 0.3)
        return None, poptorch.identity_loss(self.layer(self.table(indices)).sin(), "mean")

    options = poptorch.Options()
    options.Training.gradientAccumulation(accumulation)
    model = Module(forward, table=nn.Embedding(5, 4, max_norm=1), layer=nn.Linear(4, 3))
    assert_trains_as_torch(model, torch.randint(5, (3, 1, 4)), options)


def test_a_new_head_keeps_its_weights_and_the_old_one_gets_the_trained():
    reference, (batch,) = copy.deepcopy(model := regression()), batches(1)
    poptorch.trainingModel(model)(*batch)
    torch_step(reference, torch.optim.SGD(reference.parameters(), lr=0.01), *batch)
    old, model.net[2] = model.net[2], copy.deepcopy(new := nn.Linear(8, 3))
    assert_same_weights(model.net, nn.Sequential(*reference.net[:2], new))
    assert_same_weights(old, reference.net[2])


def test_parameters_in_one_memory_each_keep_what_they_learn(capsys):
    start = torch.ones(2)
    weights = {name: nn.Parameter(start) for name in "ab"}
    model = Module(lambda self: poptorch.identity_loss(self.a - self.b, "sum"), **weights)
    poptorch.trainingModel(model)()
    assert_close((model.a.data, model.b.data), (torch.full((2,), 0.99), torch.full((2,), 1.01)))
    assert "'b' no longer shares memory with 'a'" in capsys.readouterr().err


def test_automatic_loss_scale_carries_on_from_a_checkpoint():
    model, options, (batch,) = regression(nn.Linear(4, 3)), poptorch.Options(), batches(1)
    options.Training.setAutomaticLossScaling(True)
    options.anchorTensor("scaled", "Gradient___net.0.bias")
    optimizer = poptorch.optim.SGD(model.parameters(), lr=0)
    executor, gradients = poptorch.trainingModel(model, options, optimizer), []
    executor(*batch)
    saved = optimizer.state_dict()
    for resumes in (False, False, True):
        if resumes:
            optimizer.load_state_dict(saved)
        executor(*batch)
        gradients.append(executor.getAnchoredTensor("scaled"))
    assert_close(gradients[1:], [2 * gradients[0], gradients[0]])


@pytest.fixture(scope="module")
def trained():
    model = regression(nn.Linear(4, 3, bias=False), nn.BatchNorm1d(3))
    return model, poptorch.trainingModel(model), batches(1)[0]


@pytest.mark.parametrize(
    "read",
    [
        lambda model, weight: weight + 0,
        lambda model, weight: torch.stack([weight])[0],
        lambda model, weight: weight.data,
        lambda model, weight: copy.deepcopy(weight),
        lambda model, weight: pickle.loads(pickle.dumps(weight)),
        lambda model, weight: torch.tensor(model.net[0].weight),
        lambda model, weight: nn.Parameter(next(model.parameters())),
        lambda model, weight: model.state_dict()["net.0.weight"],
        lambda model, weight: copy.deepcopy(model).net[0].weight,
        lambda model, weight: pickle.loads(pickle.dumps(model.net))[0].weight,
    ],
)
@pytest.mark.filterwarnings("ignore:To copy construct")
def test_trained_weights_come_back_once_when_read(trained, read, monkeypatch):
    model, executor, batch = trained
    weight, copies, real = model.net[0].weight, [], executor.copyWeightsToHost
    before = weight.detach().clone()
    monkeypatch.setitem(vars(executor), "copyWeightsToHost", lambda: copies.append(real()))
    for _ in range(2):
        executor._optimizer.zero_grad()
        executor(*batch)
        executor.setOptimizer(executor._optimizer)
    assert (weight.shape, len(copies)) == ((3, 4), 0)
    got = read(model, weight)
    assert type(got) in (torch.Tensor, nn.Parameter)
    assert torch.equal(got, weight) and not torch.equal(got, before)
    assert (type(weight), type(model.net[0]._parameters), len(copies)) == (nn.Parameter, dict, 1)


def test_inference_model_follows_the_training_model():
    reference = copy.deepcopy(model := regression(nn.Linear(4, 3, bias=False), nn.BatchNorm1d(3, momentum=0.4)))
    expected, data = torch.optim.SGD(reference.parameters(), lr=0.01), batches(4)
    executor, evaluator = poptorch.trainingModel(model), poptorch.inferenceModel(model.net)
    for x, target in data[:3]:
        executor(x, target)
        torch_step(reference.train(), expected, x, target)
        model.eval()
        assert_close(evaluator(x), reference.eval().net(x))
    saved = copy.deepcopy(model.state_dict())

    executor(x, target)
    with pytest.raises(poptorch.Error, match="Shape mismatch"):
        executor(x[:2], target)
    executor.load_state_dict(saved)
    assert_close(evaluator(x), reference.net(x))
    executor(x, target)
    executor.copyWeightsToDevice()
    executor.copyWeightsToHost()
    assert_same_weights(model, reference)


def test_writing_a_frozen_weight_loses_neither_it_nor_the_trained_ones():
    reference = copy.deepcopy(model := regression())
    frozen, (batch,) = model.net[0].requires_grad_(False).bias, batches(1)
    executor, expected = poptorch.trainingModel(model), torch.optim.SGD(reference.net[2].parameters(), lr=0.01)
    for _ in range(2):
        with torch.inference_mode():
            executor(*batch)
        torch_step(reference, expected, *batch)
        for bias in (frozen, reference.net[0].bias.data):
            bias.add_(1)
        executor.copyWeightsToDevice()
    assert_close(executor(*batch), reference(*batch))


def test_two_training_models_take_turns_on_one_module():
    reference = copy.deepcopy(model := regression())
    executors = [
        poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.net[at].parameters(), 0.1)) for at in (0, 2)
    ]
    for batch in batches(2):
        for executor, at in zip(executors, (0, 2), strict=True):
            executor(*batch)
            torch_step(reference, torch.optim.SGD(reference.net[at].parameters(), 0.1), *batch)
    assert_same_weights(model, reference)


def test_dropout_masks_the_gradient_as_it_masked_the_values():
    def forward(self):
        dropped = self.dropout(self.weight)
        return dropped, poptorch.identity_loss(dropped, "sum")

    model = Module(forward, weight=nn.Parameter(torch.ones(1000)), dropout=nn.Dropout(0.25))
    executor = poptorch.trainingModel(model)
    first, _ = executor()
    assert_close(model.weight.data, 1 - 0.01 * first)
    assert 200 < (first == 0).sum() < 300
    assert not torch.equal(executor()[0] == 0, first == 0)


def test_anchored_gradients_and_updated_weights():
    reference = copy.deepcopy(model := regression())
    options = poptorch.Options().deviceIterations(2).anchorTensor("new", "UpdatedVar___net.2.bias")
    options.anchorTensor("all", "Gradient___model.net.0.weight", poptorch.OutputMode.All)
    executor, (x, target) = poptorch.trainingModel(model, options), batches(1)[0]
    executor(x, target)
    gradients, expected = [], torch.optim.SGD(reference.parameters(), lr=0.01)
    for batch in zip(x.chunk(2), target.chunk(2), strict=True):
        torch_step(reference, expected, *batch)
        gradients.append(reference.net[0].weight.grad)
    assert_close(executor.getAnchoredTensor("all"), torch.cat(gradients))
    assert_close(executor.getAnchoredTensor("new"), reference.net[2].bias.data)
    assert {"Gradient___net.0.weight", "Gradient___net/1/Tanh:0"} <= set(executor.getTensorNames())


def test_saved_training_model_carries_on(tmp_path):
    model, data = regression(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 3)), batches(4)
    optimizer = poptorch.optim.AdamW(model.parameters(), 0.05, (0.5, 0.9), max_grad_norm=0.5, loss_scaling=4)
    executor = poptorch.trainingModel(model, optimizer=optimizer)
    executor(*data[0])
    executor.save(path := tmp_path / "model")
    twin, state = copy.deepcopy(model), optimizer.state_dict()
    twin_optimizer = poptorch.optim.AdamW(twin.parameters(), betas=(0.1, 0.1), max_grad_norm=0.5)
    twin_optimizer.load_state_dict(state)
    rewrapped = poptorch.trainingModel(twin, optimizer=twin_optimizer)
    rewrapped.loadExecutable(path)
    for each in (executor, loaded := poptorch.load(path), rewrapped):
        for batch in data[1:]:
            each(*batch)
    assert_same_weights(loaded, model, 0)
    assert_same_weights(twin, model, 0)
    with pytest.raises(poptorch.Error, match=r"needs a poptorch\.trainingModel"):
        poptorch.inferenceModel(model).loadExecutable(path)


def test_digits_example_learns_and_resumes(tmp_path, capsys):
    pytest.importorskip("sklearn")
    train = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "train_digits.py"))["train"]
    model, accuracy = train()
    assert accuracy >= 0.95
    assert "ms on the IPU" in capsys.readouterr().out
    train(epochs=2, checkpoint=tmp_path / "digits.pt")
    resumed, _ = train(checkpoint=tmp_path / "digits.pt")
    assert capsys.readouterr().out.count("epoch 1:") == 1
    assert_same_weights(resumed, model, 0)
    assert [path.name for path in tmp_path.iterdir()] == ["digits.pt"]
