"""Architectures that are not among the built-in models, in any depth. Each takes one image and gives class scores."""

import torch
from torch import nn

IMAGE = (2, 3, 64, 64)
CLASSES = 10


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Swap(nn.Module):
    def forward(self, x):
        return x.transpose(1, 2)


class Recurrent(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.lstm = nn.LSTM(width, width // 2, batch_first=True, bidirectional=True)

    def forward(self, x):
        return self.lstm(x)[0]


def mlp(width, hidden):
    return [nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width)]


def over_patches(width, blocks):
    """The blocks see 64 patches of `width` features."""
    patches = [nn.Conv2d(3, width, 8, 8), nn.Flatten(2), Swap()]
    return nn.Sequential(*patches, *blocks, nn.Flatten(), nn.Linear(64 * width, CLASSES))


def over_maps(width, blocks):
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, CLASSES)]
    return nn.Sequential(nn.Conv2d(3, width, 3, 2, 1), *blocks, *head)


def mixer(depth, width=192):
    def block():
        tokens = Residual(nn.LayerNorm(width), Swap(), *mlp(64, 256), Swap())
        return nn.Sequential(tokens, Residual(nn.LayerNorm(width), *mlp(width, 4 * width)))

    return over_patches(width, [block() for _ in range(depth)])


def mobile(depth, width=40):
    def block(wide=6 * width):
        widen = [nn.Conv2d(width, wide, 1, bias=False), nn.BatchNorm2d(wide), nn.Hardswish()]
        depthwise = [nn.Conv2d(wide, wide, 5, padding=2, groups=wide, bias=False), nn.BatchNorm2d(wide), nn.ReLU6()]
        return Residual(*widen, *depthwise, nn.Conv2d(wide, width, 1))

    return over_maps(width, [block() for _ in range(depth)])


def hourglass(depth, width=48):
    def block(wide=2 * width):
        down = [nn.MaxPool2d(2), nn.Conv2d(width, wide, 3, padding=1), nn.GroupNorm(8, wide), nn.SiLU()]
        return Residual(*down, nn.ConvTranspose2d(wide, width, 4, 2, 1))

    return over_maps(width, [block() for _ in range(depth)])


def recurrent(depth, width=128):
    return over_patches(width, [Residual(nn.LayerNorm(width), Recurrent(width)) for _ in range(depth)])


NETWORKS = {make.__name__: make for make in (mixer, mobile, hourglass, recurrent)}


def build(name, depth):
    torch.manual_seed(0)
    return NETWORKS[name](depth).eval()
