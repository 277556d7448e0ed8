import json

import torch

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
