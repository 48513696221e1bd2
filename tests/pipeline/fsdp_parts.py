"""Networks and LightningModules that are awkward to shard."""

import pytorch_lightning as pl
import torch
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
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


class Failing(Odd):
    """Rank 1 raises in its second step, while rank 0 goes into a collective."""

    steps = 0

    def forward(self, x):
        self.steps += torch.is_grad_enabled()
        if self.steps == 2 and torch.distributed.get_rank() == 1:
            raise OSError("the disk has gone")
        return super().forward(x)


class Skipping(Odd):
    def forward(self, x):
        x = self.stem(x).flatten(1)
        return self.head(self.blocks[torch.distributed.get_rank()](x))


class Experts(nn.Module):
    """Each sample goes to one expert. Some get none on a rank, and some none at all in a step."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(8))
        self.gains = nn.ParameterList(torch.tensor(0.5) for _ in range(8))

    def forward(self, x):
        choices, out = x.argmax(1), x.clone()
        for choice in choices.unique().tolist():
            rows = choices == choice
            out[rows] += self.gains[choice] * self.experts[choice](x[rows])
        return out


class Recurrent(nn.GRU):
    is_ready = False

    def forward(self, x):
        return super().forward(x[None])[0][0]

    @torch.no_grad()
    def flatten_parameters(self):
        """On a CPU too, this moves the weights to new memory, as cuDNN's does."""
        super().flatten_parameters()
        for weight in self._flat_weights:
            if type(weight) is nn.Parameter and weight.is_cpu and self.is_ready:
                weight.set_(weight.clone())


def routed():
    recurrent = Recurrent(8, 8)
    recurrent.is_ready = True
    return nn.Sequential(nn.Flatten(), Experts(), Experts(), recurrent, nn.Linear(8, 3))


class SkippingLater(Odd):
    steps = 0

    def forward(self, x):
        self.steps += torch.is_grad_enabled()
        at = torch.distributed.get_rank() if self.steps > 5 else 0
        return self.head(self.blocks[at](self.blocks[1](self.blocks[0](self.stem(x).flatten(1)))))


class Lit(pl.LightningModule):
    """A module for the recipe's `model`, which leaves the sharding to `shard.blocks`."""

    def __init__(self):
        super().__init__()
        self.body, self.weight = (
            nn.Sequential(nn.Flatten(), nn.Linear(8, 6)),
            nn.Parameter(torch.rand(3)),
        )

    def setup(self, stage):
        self.blocks, self.head = nn.ModuleList([Block(), Block()]), nn.Linear(6, 3)

    def training_step(self, batch, index):
        x = self.blocks[1](self.blocks[0](self.body(batch[0])))
        return nn.functional.cross_entropy(self.head(x) * self.weight, batch[1])


class Split(Lit):
    """Splits its blocks over the ranks, which then all need the same batches."""

    def configure_model(self):
        for block in self.blocks if self.device_mesh else ():
            plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
            parallelize_module(block, self.device_mesh["tensor_parallel"], plan)
