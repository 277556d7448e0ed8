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
    "rare": """
        nn.Embedding(5, 3, scale_grad_by_freq=True)(k); F.gaussian_nll_loss(x, y, p[:, 0] - 0.5, True, eps=0.4)
        F.multilabel_margin_loss(x, k - 1); F.ctc_loss(seq.mT.reshape(8, 2, 4).log_softmax(2), i + 1, (8, 6), (1, 2))
        F.embedding_bag(k, y, padding_idx=-1); (x * 0).norm(3)
    """,
    "saturated": """
        F.softplus(x * 100); F.binary_cross_entropy((x * 100).sigmoid(), m.float()); F.binary_cross_entropy(u, p / 2)
        (x * 0).std(); (x * 100).logaddexp(y); (x * m).sinc(); (x * 0).norm(); F.log_softmax(x * 100, 1)
    """,
    "stops": """
        x * x.detach(); x * x.data; x * (x * 2).detach_(); x[1].detach() * x; x * torch.no_grad()(torch.clone)(x)
        x * torch.inference_mode()(torch.sin)(x).clone(); poptorch.for_loop(2, lambda a: a * a.detach() + y, [x])
        poptorch.cond(s > 0, lambda a: a * y, [x], torch.sin, [x]); poptorch.dynamic_slice(x, 1, i[:1], 2)
        x * s.item(); (x * 2).detach().add_(y); x * (1 + x.requires_grad + isinstance(x, torch.nn.Parameter))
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


class Reversed(torch.autograd.Function):
    """Its backward has nothing to do with its forward, and is not even linear."""

    @staticmethod
    def forward(ctx, x, weight, limit):
        ctx.save_for_backward(x, weight)
        ctx.limit = limit
        return (x * weight).round(), x.argmax(1), x.view_as(x)

    @staticmethod
    def backward(ctx, first, _, third):
        x, weight = ctx.saved_tensors
        return -(first * weight + third).clamp(-ctx.limit, ctx.limit), first * x, None


def test_gradients_that_the_model_states_or_hides():
    def forward(self, reverse=Reversed.apply):
        rounded, _, same = reverse(self.x, self.weight, 0.5)
        (looped,) = poptorch.for_loop(2, lambda x: x + reverse(x, self.weight, 2)[0], [same])
        binary, clipped = self.x * 2, self.x * 3
        binary.data = binary.data.sign()
        clipped.data[0].clamp_(-1, 1)
        with torch.no_grad():
            clipped[1] = 2
        return poptorch.identity_loss((rounded + looped * binary + clipped**2).sin(), "sum")

    model = Module(forward, x=nn.Parameter(torch.randn(3, 4)), weight=nn.Parameter(torch.randn(4)))
    assert_gradients_match(model, {})
    model.weight.register_hook(torch.neg)
    with pytest.raises(poptorch.Error, match="backward hook on 'weight'"):
        poptorch.trainingModel(model)()


def test_straight_through_sample_has_a_gradient():
    def forward(self):
        return poptorch.identity_loss(nn.functional.gumbel_softmax(self.logits, hard=True)[0], "none")

    model = Module(forward, logits=nn.Parameter(torch.zeros(3)))
    poptorch.trainingModel(model)()
    assert model.logits.sign().tolist() == [-1, 1, 1]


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
