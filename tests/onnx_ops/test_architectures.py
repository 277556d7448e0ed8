"""Small random models with open batch sizes, for which torch's tracing exporter writes long chains of shape ops."""

import pytest
import torch
import transformers

from onnx_ops.exports import check_export, pixels, tokens

SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 48}
TEXT = tokens("input_ids", "attention_mask", vocabulary=99)
ARCHITECTURES = {
    "t5": (
        {"vocab_size": 99, "d_model": 32, "d_ff": 48, "num_layers": 1},
        TEXT | {"decoder_input_ids": TEXT["input_ids"]},
    ),
    "llama": (SMALL | {"vocab_size": 99, "num_key_value_heads": 2}, TEXT),
    "deberta-v2": (SMALL | {"vocab_size": 99, "relative_attention": True, "pos_att_type": ["c2p", "p2c"]}, TEXT),
    "vit": (SMALL | {"image_size": 32}, pixels(32)),
    "convnext": ({"depths": [1] * 4, "hidden_sizes": [8, 16, 24, 32]}, pixels(64)),
    "swin": ({"depths": [2], "num_heads": [3], "embed_dim": 12, "image_size": 56}, pixels(56)),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architecture(name, tmp_path):
    settings, feeds = ARCHITECTURES[name]
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **settings))
    check_export(model, feeds, tmp_path, dynamo=False, opset_version=14, dynamic_axes={x: {0: "batch"} for x in feeds})
