"""torch's layers and functions, and Hugging Face's models, against torch itself."""

import copy

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import poptorch
from front_poptorch import torch_cases
from front_poptorch.driving import Module


@pytest.mark.parametrize("family", torch_cases.FAMILIES)
def test_family_matches_torch(family):
    inputs = torch_cases.make_inputs()
    model = torch_cases.Cases(torch_cases.expressions(family))
    torch_cases.assert_matches_torch(model, inputs, poptorch.inferenceModel(model)(**inputs))


@pytest.mark.parametrize("name", ["Bert", "GPT2", "ResNet"])
def test_hugging_face_model_matches_torch(name):
    import transformers

    tokens = {"input_ids": torch.randint(50, (2, 6)), "attention_mask": torch.tensor([[1] * 6, [1] * 4 + [0] * 2])}
    text = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    settings, inputs = {
        "Bert": (text | {"intermediate_size": 32}, tokens),
        "GPT2": (text | {"bos_token_id": 0, "eos_token_id": 0}, tokens),
        "ResNet": (
            {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
            {"pixel_values": torch.randn(2, 3, 32, 32)},
        ),
    }[name]
    model = getattr(transformers, f"{name}Model")(getattr(transformers, f"{name}Config")(**settings)).eval()
    got, expected = poptorch.inferenceModel(model)(**inputs), model(**inputs)
    assert type(got) is type(expected)
    assert_close(got.last_hidden_state, expected.last_hidden_state, rtol=1e-4, atol=1e-4)
    if name == "GPT2":
        assert_close(got.past_key_values.layers[0].keys, expected.past_key_values.layers[0].keys)


def test_training_mode_batch_norm_updates_its_statistics():
    model = nn.BatchNorm2d(3, momentum=0.3)
    reference, executor = copy.deepcopy(model), poptorch.inferenceModel(model)
    for x in torch.randn(3, 2, 3, 2, 2) * 2 + 1:
        assert_close(executor(x), reference(x))
    executor.copyWeightsToHost()
    assert_close(model.state_dict(), reference.state_dict())


def test_random_ops_have_their_distributions_and_follow_the_seed():
    def draw(x):
        return {
            "dropout": F.dropout(x, 0.25),
            "dropout2d": F.dropout2d(x.view(1, -1, 2, 1), 0.5),
            "rand": torch.rand(x.shape),
            "randn": torch.randn_like(x),
            "uniform": torch.empty_like(x).uniform_(2, 4),
            "normal": torch.empty_like(x).normal_(3, 0.5),
            "normal_of": torch.normal(x, 2.0),
            "bernoulli": torch.bernoulli(x * 0.2),
            "exponential": torch.empty_like(x).exponential_(2),
            "randint": torch.randint(2, 6, x.shape),
            "random": torch.empty_like(x).random_(4),
            "multinomial": torch.multinomial(torch.tensor([1.0, 0, 3]), len(x), replacement=True),
            "distribution": torch.distributions.Uniform(x, 3.0).sample(),
            "rrelu": F.rrelu(-x, training=True),
            "randperm": torch.randperm(len(x)) / len(x),
        }

    x = torch.ones(20_000)
    executor = poptorch.inferenceModel(draw, poptorch.Options().randomSeed(5))
    first = executor(x)
    for name, expected in draw(x).items():
        moments = [torch.std_mean(sample.float()) for sample in (first[name], expected)]
        assert_close(*moments, rtol=0.04, atol=0.04, msg=f"{name}: {{}}".format)
    state = executor.rng_state
    second = executor(x)
    assert not torch.equal(second["dropout"], first["dropout"])
    executor.rng_state = state
    assert_close(executor(x), second)
    executor.rng_state = [5, 0]
    assert_close(executor(x), first)


def test_half_model():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(32, 4)).eval()
    x = torch.randn(2, 3, 4, 4)
    expected = model(x)
    model.half()[1].float()
    got = poptorch.inferenceModel(model)(x.half())
    assert got.dtype == torch.half
    assert_close(got.float(), expected, rtol=1e-2, atol=1e-2)
    assert poptorch.inferenceModel(torch.sum)(got).dtype == torch.half


def test_what_only_poptorch_accepts():
    layer = nn.Linear(4, 3)

    def forward(self, half, double, labels):
        return self.layer(half), F.cross_entropy(self.layer(double), labels), half + torch.ones(4, device="ipu")

    x, labels = torch.randn(2, 4).half(), torch.tensor([0, 2])
    got = poptorch.inferenceModel(Module(forward, layer=layer))(x, x.double(), labels.int())
    assert_close(got, (layer(x.float()), F.cross_entropy(layer(x.float()), labels), x.float() + 1))


def test_host_function_runs_at_each_iteration_and_costs_its_transfers():
    def invert(x, shift):
        return torch.from_numpy(np.linalg.inv(x.numpy())), shift + x.argmax().item()

    on_host, x, shift = poptorch.CPU(invert, "invert"), torch.randn(6, 3), torch.arange(2)
    executor = poptorch.inferenceModel(lambda x, shift: on_host(x * 2, shift), poptorch.Options().deviceIterations(2))
    expected = zip(*map(on_host, (x * 2).chunk(2), shift.chunk(2)), strict=True)
    assert_close(executor(x, shift), tuple(map(torch.cat, expected)), check_dtype=False)
    cycles = {op["name"]: op["cycles"] for op in executor.getProfile().to_dict()["ops"]}
    assert cycles["HostCall"] > 10 * cycles["Mul"]


def test_exported_onnx_is_valid_and_keeps_the_weights_names(tmp_path, monkeypatch):
    monkeypatch.setenv("POPTORCH_EXPORT_PROTO_FILE", str(path := tmp_path / "model.onnx"))
    model, x = nn.Sequential(nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3)).eval(), torch.randn(1, 2, 2, 2)
    poptorch.inferenceModel(model).compile(x)
    onnx.checker.check_model(path, full_check=True)
    assert set(model.state_dict()) <= {tensor.name for tensor in onnx.load(path).graph.initializer}
    (got,) = onnxruntime.InferenceSession(path).run(None, {"input": x.numpy()})
    assert_close(torch.from_numpy(got), model(x))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x + 1 if x.sum() > 0 else x, "depends on the value of a tensor"),
        (lambda x: x @ torch.ones(3), "size mismatch|same reduction dim|shape"),
        (lambda x: F.one_hot(x.long()), "num classes must be specified"),
        (lambda x: x[x > 0], "static shapes"),
        (lambda x: torch.linalg.eigvalsh(x), "Unsupported ops.*eigh"),
        (lambda x: poptorch.custom_op([x], "Cube", "com.acme", 1, [x]), "com.acme.Cube"),
        (lambda x: poptorch.CPU(torch.sin, "f")(x) + poptorch.CPU(torch.cos, "f")(x), "have the ID 'f'"),
    ],
)
def test_what_the_device_cannot_run_is_named(function, message):
    with pytest.raises(poptorch.Error, match=message):
        poptorch.inferenceModel(function)(torch.ones(2, 2))
