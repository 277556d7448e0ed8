"""Published models, as their exporters write them, against onnxruntime. Run with `pytest -m pretrained`."""

import numpy as np
import onnx
import pytest
from onnx import helper

import ipusim
from oracles import assert_match, onnxruntime_outputs

pytestmark = [pytest.mark.pretrained, pytest.mark.filterwarnings("ignore")]

MINI_LM = "Xenova/all-MiniLM-L6-v2"


def tokens(*names, batch=2, length=24):
    mask = np.ones((batch, length), np.int64)
    mask[-1, -5:] = 0
    ids = np.random.default_rng(0).integers(1000, 20000, mask.shape)
    every = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * mask}
    return {name: every[name] for name in names or every}


def check_file(path, feeds, tolerance=None):
    executable = ipusim.compile(path, shapes={name: value.shape for name, value in feeds.items()})
    assert executable.profile().to_dict()["cycles"]["compute"] > 0
    assert_match(executable.run(feeds), onnxruntime_outputs(onnx.load(path), feeds), tolerance)


def mini_lm(variant):
    from huggingface_hub import hf_hub_download

    return hf_hub_download(MINI_LM, f"onnx/{variant}.onnx")


@pytest.mark.parametrize(("variant", "tolerance"), [("model", 1e-4), ("model_quantized", 5e-2)])
def test_mini_lm(variant, tolerance):
    check_file(mini_lm(variant), tokens(), tolerance)


def test_quantised_mini_lm_op_by_op():
    """End to end, a value on a rounding boundary flips a code. So here each op gets onnxruntime's own inputs."""
    model, feeds = onnx.load(mini_lm("model_quantized")), tokens()
    del model.graph.output[:]
    model.graph.output.extend(helper.make_empty_tensor_value_info(x) for node in model.graph.node for x in node.output)
    values = feeds | onnxruntime_outputs(model, feeds)
    values |= {stored.name: onnx.numpy_helper.to_array(stored) for stored in model.graph.initializer}
    from ipusim.backend import run_node

    for node in model.graph.node:
        inputs = [values[name] for name in node.input if name]
        results = run_node(node, inputs, target="tiny", opset_version=model.opset_import[0].version)
        assert_match(dict(zip(node.output, results, strict=True)), {name: values[name] for name in node.output})


@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.parametrize(
    ("name", "kind", "feeds"),
    [
        ("google-bert/bert-base-uncased", "AutoModel", tokens()),
        ("distilbert/distilgpt2", "AutoModelForCausalLM", tokens("input_ids", "attention_mask")),
        (
            "microsoft/resnet-50",
            "AutoModelForImageClassification",
            {"pixel_values": np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)},
        ),
    ],
)
def test_torch_exports(tmp_path, name, kind, feeds, dynamo):
    import torch
    import transformers

    class FirstOutput(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = getattr(transformers, kind).from_pretrained(name)
            self.inner.config.use_cache = False

        def forward(self, *inputs):
            return self.inner(**dict(zip(feeds, inputs, strict=True)))[0]

    path, inputs = tmp_path / "model.onnx", tuple(map(torch.from_numpy, feeds.values()))
    torch.onnx.export(FirstOutput().eval(), inputs, path, input_names=list(feeds), dynamo=dynamo)
    check_file(path, feeds)
