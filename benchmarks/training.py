"""How long training takes to profile and to compute. Run it with `python benchmarks/training.py`."""

import sys
import time
import warnings

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from timing import measure
from torch import nn

import ipusim

GOAL = 4
ROUNDS = 5
BATCH = 8

_TIMED_PROFILE = """
import sys, time, ipusim
ipusim.compile("mlp", train="adam").profile()
start = time.process_time()
ipusim.compile("resnet50", train=sys.argv[1] or None).profile()
print(time.process_time() - start)
"""


def profiling():
    """Every round is a new process, so that no plan is remembered."""
    print(f"Profiling ResNet-50, against inference (goal: {GOAL}x at most)")
    optimisers, figures = ("", "sgd", "adam"), []
    for _ in range(ROUNDS):
        for name in optimisers:
            command = measure(sys.executable, "-m", "ipusim", "run", "resnet50", *(["--train", name] if name else []))
            figures.append((command.seconds, float(measure(sys.executable, "-c", _TIMED_PROFILE, name).out)))
    inference, *trained = np.reshape(figures, (ROUNDS, len(optimisers), 2)).min(axis=0)
    for name, seconds in zip(optimisers[1:], trained, strict=True):
        whole, alone = seconds / inference
        print(f"  {name:5} command {seconds[0]:.2f} s, {whole:.2f}x; without start-up {seconds[1]:.2f} s, {alone:.2f}x")


def normalised_conv(inputs, outputs, kernel, stride):
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.first, self.second = normalised_conv(inputs, outputs, 3, stride), normalised_conv(outputs, outputs, 3, 1)
        self.shortcut = normalised_conv(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return (self.second(self.first(x).relu_()) + self.shortcut(x)).relu_()


def torch_resnet18():
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = [normalised_conv(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)]
    return nn.Sequential(*stem, *map(Block, widths, widths[1:]), *head)


def computing():
    print(f"One step of ResNet-18 at batch {BATCH} on one thread, against torch (goal: {GOAL}x at most)")
    x = np.random.default_rng(0).standard_normal((BATCH, 3, 224, 224), np.float32)
    for name, kind in ("sgd", torch.optim.SGD), ("adam", torch.optim.Adam):
        step = ipusim.compile("resnet18", dims={"batch": BATCH}, train={"optimiser": name, "learning_rate": 1e-6})
        model = torch_resnet18()
        optimiser, rounds = kind(model.parameters(), lr=1e-6), []
        for _ in range(ROUNDS):
            start = time.process_time()
            optimiser.zero_grad()
            (model(torch.from_numpy(x)).square().sum() / 2).backward()
            optimiser.step()
            middle = time.process_time()
            step.run({"x": x})
            rounds.append((middle - start, time.process_time() - middle))
        theirs, ours = np.min(rounds, axis=0)
        print(f"  {name:5} torch {theirs:.2f} s, ipusim {ours:.2f} s, {ours / theirs:.2f}x")


if __name__ == "__main__":
    warnings.simplefilter("ignore", ipusim.DoesNotFitWarning)
    torch.set_num_threads(1)
    profiling()
    with threadpool_limits(1):
        computing()
