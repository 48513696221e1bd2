"""Two CPU ranks remove a block by influence and train. Each one's data idles another block."""

import os
from pathlib import Path

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pytorch_lightning.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader

import trainprep
from tests.pipeline.lightning_parts import trainer


class Block(nn.Module):
    def __init__(self, feature):
        super().__init__()
        self.feature, self.linear = feature, nn.Linear(1, 1, bias=False)

    def forward(self, x):
        return x + nn.functional.pad(self.linear(x[:, self.feature, None]), (3, 0))


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(*map(Block, range(3)))

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def rank(number):
    os.environ.update(LOCAL_RANK=str(number), RANK=str(number), WORLD_SIZE="2", NODE_RANK="0")
    dist.init_process_group("gloo", Path("store").absolute().as_uri(), rank=number, world_size=2)
    torch.manual_seed(number)
    module, data = Module(), torch.randn(12, 4)
    data[:, number] = 0
    stages = {"prune": {"remove": {"path": "*", "count": 1}}}
    callback = trainprep.Callback({"stages": stages}, root="net")
    strategy = DDPStrategy(process_group_backend="gloo")
    fitting = trainer([callback], devices=2, strategy=strategy, use_distributed_sampler=False)
    fitting.fit(module, DataLoader(data, 4))
    assert [block.feature for block in module.net] == [1, 2] and fitting.global_step == 3
    weights = [None, None]
    dist.all_gather_object(weights, module.state_dict())
    torch.testing.assert_close(*weights)
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(rank, nprocs=2, start_method="fork")
