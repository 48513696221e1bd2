"""Networks and LightningModules that are awkward to shard."""

import torch
from torch import nn
from torch.utils.data import TensorDataset


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(6, 8), nn.Linear(8, 6)
        self.gate = nn.Parameter(torch.full((6,), 0.5))

    def forward(self, x):
        return self.mix(x)

    def mix(self, x):
        return x + self.gate * self.down(self.up(x).tanh())


class Odd(nn.Module):
    """Has a scalar, channels_last, a head of 3 rows, and blocks that are not called as usual."""

    def __init__(self, norm=False):
        super().__init__()
        self.stem = nn.Conv2d(2, 6, 2).to(memory_format=torch.channels_last)
        self.norm = nn.BatchNorm1d(6) if norm else nn.Identity()
        self.blocks = nn.ModuleList(Block() for _ in range(4))
        self.head, self.scale = nn.Linear(6, 3), nn.Parameter(torch.tensor(1.5))
        self.register_buffer("shift", torch.rand(6))

    def forward(self, x):
        x = self.blocks[0](self.norm(self.stem(x).flatten(1)) + self.shift)
        return self.head(self.blocks[3](self.blocks[1].mix(x))) * self.scale


def images(size=24):
    x = torch.randn(size, 2, 2, 2, generator=torch.Generator().manual_seed(0))
    return TensorDataset(x, x.flatten(1)[:, :3].argmax(1))


def splits():
    return {"train": images(), "val": images(13), "test": images(13)}
