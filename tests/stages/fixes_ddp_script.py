"""Two CPU ranks search for a fix under DDP, also where the forward holds a collective."""

import os
from pathlib import Path

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

import trainprep
from tests.helpers import findings
from tests.pipeline.lightning_parts import assert_same, loader, trainer


class Lit(pl.LightningModule):
    def __init__(self, fussy):
        super().__init__()
        self.a, self.b, self.fussy = nn.Linear(4, 8), nn.Linear(8, 3), fussy
        nn.init.constant_(self.a.weight, 0.1)

    def forward(self, x):
        dist.all_reduce(torch.ones(1))
        if self.fussy and dist.get_rank() == 1 and self.a.weight.std() > 0.1:
            raise ValueError("only this rank fails, and only in a trial")
        dist.all_reduce(torch.ones(1))
        return self.b(self.a(x).tanh())

    def training_step(self, batch, index):
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def fit(*overrides, fussy=False):
    torch.manual_seed(0)
    module = Lit(fussy)
    callback = trainprep.Callback({"seed": 0, "stages": {"verify": {}}}, overrides=overrides)
    trainer([callback], devices=2, strategy="ddp").fit(module, loader())
    ranks = [None, None]
    dist.all_gather_object(ranks, dict(module.state_dict()))
    assert_same(*ranks)
    return findings(callback.manifest), ranks[0]


def rank(number):
    os.environ.update(LOCAL_RANK=str(number), RANK=str(number), WORLD_SIZE="2", NODE_RANK="0")
    dist.init_process_group("gloo", Path("store").absolute().as_uri(), rank=number, world_size=2)
    (found,), trained = fit()
    assert_same(trained, fit("+stages.verify.fixes=false")[1])
    assert fit(*found["fix"])[0] == []
    (found,), _ = fit(fussy=True)
    assert "fix" not in found
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(rank, nprocs=2, start_method="fork")
