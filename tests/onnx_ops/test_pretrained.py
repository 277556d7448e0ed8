"""Published models, as their exporters write them, against onnxruntime. Run with `pytest -m pretrained`."""

import numpy as np
import onnx
import pytest
import transformers
from huggingface_hub import hf_hub_download
from onnx import helper

import ipusim
from ipusim.backend import run_node
from onnx_ops.exports import check_export, check_file, pixels, tokens
from oracles import assert_match, onnxruntime_outputs

pytestmark = [pytest.mark.pretrained, pytest.mark.filterwarnings("ignore")]

MINI_LM = "Xenova/all-MiniLM-L6-v2"


def mini_lm(variant):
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
        ("microsoft/resnet-50", "AutoModelForImageClassification", pixels(224)),
    ],
)
def test_torch_exports(tmp_path, name, kind, feeds, dynamo):
    check_export(getattr(transformers, kind).from_pretrained(name), feeds, tmp_path, dynamo=dynamo)


def test_a_voice_whose_length_depends_on_its_text():
    path = hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    executable = ipusim.compile(path, shapes={"input": (1, 20), "input_lengths": (1,)})
    for pace in 1, 1.5:
        # The other two scales are those of the noise.
        feeds = {"input": np.arange(20, 40)[None], "input_lengths": np.array([20]), "scales": np.float32([0, pace, 0])}
        assert_match(executable.run(feeds), onnxruntime_outputs(onnx.load(path), feeds), 1e-3)
