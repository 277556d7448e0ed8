"""One small classifier, for popart and for torch."""

import numpy as np
import torch
from torch.nn import functional

import popart

BATCH, WIDTH = 2, 5
_random = np.random.default_rng(7)
WEIGHTS = {f"w{layer}": _random.normal(0, 0.6, (WIDTH, WIDTH)).astype(np.float32) for layer in range(3)}


class Network:
    """Layer i lies on IPU `ipus[i]`, in stage and phase i. The last layer has a skip connection from the first."""

    def __init__(self, ipus=(0, 1, 2), dtype=np.float32):
        self.builder = b = popart.Builder()
        self.layers = [b.addInputTensor(popart.TensorInfo(dtype, [BATCH, WIDTH]), "x")]
        labels = b.addInputTensor("INT32", [BATCH], "labels")
        for layer, (name, value) in enumerate(WEIGHTS.items()):
            with b.virtualGraph(ipus[layer]), b.pipelineStage(layer), b.executionPhase(layer):
                product = b.aiOnnx.matmul([self.layers[-1], b.addInitializedInputTensor(value.astype(dtype), name)])
                self.layers.append(b.aiOnnx.tanh([product]))
                if layer == 2:
                    self.output = b.aiOnnx.softmax([b.aiOnnx.add([self.layers[-1], self.layers[1]])])
                    self.loss = b.aiGraphcore.nllloss([self.output, labels])


def data(*leading, seed=0):
    random = np.random.default_rng(seed)
    x = random.normal(size=(*leading, BATCH, WIDTH)).astype(np.float32)
    return {"x": x, "labels": random.integers(0, WIDTH, (*leading, BATCH), np.int32)}


def torch_weights():
    return {name: torch.tensor(value, requires_grad=True) for name, value in WEIGHTS.items()}


def torch_losses(weights, feed):
    """One for each micro-batch."""
    first = torch.tanh(torch.tensor(feed["x"]) @ weights["w0"])
    logits = torch.tanh(torch.tanh(first @ weights["w1"]) @ weights["w2"]) + first
    labels = torch.tensor(feed["labels"]).long()
    return (
        functional.cross_entropy(logits.flatten(0, -2), labels.flatten(), reduction="none").view(labels.shape).mean(-1)
    )


def gradients(weights, feed):
    """Of the sum of the losses, as NumPy arrays."""
    tensors = {name: torch.tensor(np.float32(value), requires_grad=True) for name, value in weights.items()}
    torch_losses(tensors, feed).sum().backward()
    return {name: tensor.grad.numpy() for name, tensor in tensors.items()}


def assert_weights(found, expected, tolerance=2e-5):
    for name, value in expected.items():
        wanted = value.detach().numpy() if torch.is_tensor(value) else value
        assert np.abs(wanted - WEIGHTS[name]).max() > 20 * tolerance, "the reference has not trained"
        np.testing.assert_allclose(found[name], wanted, atol=tolerance, rtol=0)
