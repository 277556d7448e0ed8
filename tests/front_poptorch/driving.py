import json

import torch
from torch import nn

import poptorch


class Module(torch.nn.Module):
    """A module from a function of `self` and the inputs. Keywords become submodules, parameters or buffers."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            if isinstance(member, torch.nn.Module | torch.nn.Parameter):
                setattr(self, name, member)
            else:
                self.register_buffer(name, member)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def compiled(model, *args, options=None):
    executor = poptorch.inferenceModel(model, options)
    executor.compile(*args)
    return executor


def ir_ops(executor):
    return json.loads(executor._debugGetPopartIR())["maingraph"]


def plans(executor):
    return {op["name"]: op["plan"] for op in executor.getProfile().to_dict()["ops"] if op["plan"]}


def regression(*layers):
    """A model that returns its output and its loss. By default it is a small network from 4 numbers to 3."""

    def forward(self, x, target):
        output = self.net(x)
        return output, torch.nn.functional.mse_loss(output, target)

    return Module(forward, net=torch.nn.Sequential(*layers or [nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)]))


def batches(count, size=6):
    return [(torch.randn(size, 4), torch.randn(size, 3)) for _ in range(count)]


def torch_step(model, optimizer, *batch, max_grad_norm=None):
    optimizer.zero_grad()
    *_, loss = model(*batch)
    loss.backward()
    if max_grad_norm:
        nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm)
    optimizer.step()
    return loss.detach()


def assert_same_weights(model, reference, tolerance=1e-5):
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=tolerance, atol=tolerance)
