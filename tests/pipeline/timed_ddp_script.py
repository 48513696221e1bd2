"""Two CPU ranks thaw one layer and freeze another. Their weights must stay equal."""

import os
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pytorch_lightning.strategies import DDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

import trainprep
from tests.pipeline.lightning_parts import weights
from tests.pipeline.test_timed import STAGES, Module, fit, setting
from tests.pipeline.training_parts import same

BOTH = {**STAGES, "stop": setting("fc", {"step": 3}, requires_grad=False), "verify": {}}


class Manual(Module):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, index))
        self.optimizers().step()


class Sharded(Module):
    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


def trained(module, ddp=None, **options):
    strategy = DDPStrategy(process_group_backend="gloo", **(ddp or {}))
    fit(BOTH, module, devices=2, strategy=strategy, **{"max_epochs": 4, **options})
    found = [None, None]
    dist.all_gather_object(found, dict(module.named_parameters()))
    assert same(*found) and module.moved[-1] and not module.net.fc.weight.requires_grad
    return weights(module)


def rank(number):
    os.environ.update(LOCAL_RANK=str(number), RANK=str(number), WORLD_SIZE="2", NODE_RANK="0")
    dist.init_process_group("gloo", Path("store").absolute().as_uri(), rank=number, world_size=2)
    saver = pl.callbacks.ModelCheckpoint(".", "{epoch}", save_top_k=-1)
    whole = trained(Module("trainable"), more=[saver], enable_checkpointing=True)
    for epoch in (0, 1):
        assert same(trained(Module("trainable"), ckpt_path=f"epoch={epoch}.ckpt"), whole)
    trained(Module(), {"gradient_as_bucket_view": True}, accumulate_grad_batches=2)
    trained(Module(), {"find_unused_parameters": True})
    trained(Module(), {"static_graph": True})
    trained(Manual())
    with pytest.raises(trainprep.RecipeError, match=r"thaw\.at: cannot thaw or freeze"):
        fit(STAGES, Sharded(), devices=2, strategy=ModelParallelStrategy(2, 1))
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(rank, nprocs=2, start_method="fork")
