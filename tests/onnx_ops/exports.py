"""Exports models from transformers, and checks ONNX files against onnxruntime."""

import numpy as np
import onnx
import torch

import ipusim
from oracles import assert_match, onnxruntime_outputs


def tokens(*names, length=24, vocabulary=20000):
    mask = np.ones((2, length), np.int64)
    mask[-1, -5:] = 0
    ids = np.random.default_rng(0).integers(3, vocabulary, mask.shape)
    every = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * mask}
    return {name: every[name] for name in names or every}


def pixels(size):
    return {"pixel_values": np.random.default_rng(0).standard_normal((1, 3, size, size), np.float32)}


def check_file(path, feeds, tolerance=None):
    executable = ipusim.compile(path, shapes={name: value.shape for name, value in feeds.items()})
    assert executable.profile().to_dict()["cycles"]["compute"] > 0
    assert_match(executable.run(feeds), onnxruntime_outputs(onnx.load(path), feeds), tolerance)


def check_export(model, feeds, folder, **settings):
    class FirstOutput(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = model

        def forward(self, *inputs):
            return self.inner(**dict(zip(feeds, inputs, strict=True)))[0]

    model.config.use_cache = False
    path, inputs = folder / "model.onnx", tuple(map(torch.from_numpy, feeds.values()))
    torch.onnx.export(FirstOutput().eval(), inputs, path, input_names=list(feeds), **settings)
    check_file(path, feeds)
