"""The gradients of torch's layers and functions, and of Hugging Face's models, against autograd."""

import copy
import re

import pytest
import torch
from torch import nn

import poptorch
from front_poptorch import torch_cases
from front_poptorch.driving import Module

EXPRESSIONS = {
    "layers": """
        nn.Conv2d(4, 6, 3, 2, 1, groups=2)(img); nn.ConvTranspose1d(4, 2, 3, 2)(seq); train(nn.BatchNorm2d(4))(img)
        nn.BatchNorm1d(4)(x); nn.LayerNorm(8)(seq); nn.GroupNorm(2, 4)(img); nn.MaxPool2d(3, 2, 1)(img); nn.PReLU()(x)
        nn.AdaptiveAvgPool2d(2)(img); nn.Upsample(scale_factor=2, mode="bilinear")(img); nn.LSTM(8, 3)(seq)
        nn.Embedding(5, 3, padding_idx=-4)(k); F.embedding_bag(k, y, mode="max"); F.cross_entropy(x, i, ignore_index=1)
    """,
    "saturated": """
        F.softplus(x * 100); F.binary_cross_entropy((x * 100).sigmoid(), m.float()); F.binary_cross_entropy(u, p / 2)
        (x * 0).std(); (x * 100).logaddexp(y); (x * m).sinc(); (x * 0).norm(); F.log_softmax(x * 100, 1)
    """,
    "stops": """
        x * x.detach(); x * x.data; x * (x * 2).detach_(); x[1].detach() * x; x * torch.no_grad()(torch.clone)(x)
        x * torch.inference_mode()(torch.sin)(x).clone(); poptorch.for_loop(2, lambda a: a * a.detach() + y, [x])
        poptorch.cond(s > 0, lambda a: a * y, [x], torch.sin, [x]); poptorch.dynamic_slice(x, 1, i[:1], 2)
    """,
}


class Weighted(nn.Module):
    """Each expression has parameters of its own in place of the float inputs. The loss weighs all their results."""

    def __init__(self, texts, inputs):
        super().__init__()
        self.cases = nn.ModuleList(torch_cases.Cases([text]) for text in texts)
        for case, text in zip(self.cases, texts, strict=True):
            for name in inputs.keys() & re.findall(r"\w+", text):
                if inputs[name].is_floating_point():
                    case.register_parameter(name, nn.Parameter(inputs[name].clone()))

    def forward(self, **inputs):
        total = 0
        for case in self.cases:
            (results,) = case(**inputs | dict(case.named_parameters(recurse=False))).values()
            for result in results:
                total = total + (result * torch.arange(1.0, result.numel() + 1).sin().view(result.shape)).sum()
        return poptorch.identity_loss(total, "none")


def assert_gradients_match(model, inputs, label=str):
    reference = copy.deepcopy(model)
    reference(**inputs).backward()
    poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), lr=1))(**inputs)
    for (name, new), old in zip(model.named_parameters(), reference.parameters(), strict=True):
        expected = torch.zeros_like(old) if old.grad is None else old.grad
        torch.testing.assert_close(old - new, expected, rtol=1e-3, atol=1e-4, msg=f"{label(name)}: {{}}".format)


@pytest.mark.parametrize("family", EXPRESSIONS)
def test_gradients_match_autograd(family):
    inputs, texts = torch_cases.make_inputs(), torch_cases.split(EXPRESSIONS[family])
    assert_gradients_match(Weighted(texts, inputs), inputs, lambda name: texts[int(name.split(".")[1])])


@pytest.mark.parametrize("name", ["BertForMaskedLM", "GPT2LMHeadModel", "ResNetForImageClassification"])
def test_hugging_face_model_finds_its_loss_and_matches_autograd(name):
    import transformers

    ids = torch.tensor([[3, 9, 3, 7], [8, 1, 0, 0]])
    tokens = {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}
    text = {"vocab_size": 10, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    settings, inputs = {
        "BertForMaskedLM": (text | {"intermediate_size": 16}, tokens),
        "GPT2LMHeadModel": (text | {"bos_token_id": 0, "eos_token_id": 0}, tokens),
        "ResNetForImageClassification": (
            {"embedding_size": 4, "hidden_sizes": [8], "depths": [1]},
            {"pixel_values": torch.randn(2, 3, 16, 16), "labels": torch.tensor([0, 1])},
        ),
    }[name]
    kind = getattr(transformers, name)
    net = kind(kind.config_class(**settings)).train("ResNet" in name)  # Dropout is off, and batch norm is on.
    assert_gradients_match(Module(lambda self, **given: self.net(**given).loss, net=net), inputs)
