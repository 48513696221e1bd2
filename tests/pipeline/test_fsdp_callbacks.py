"""The callbacks in a project whose `configure_model` shards, written in the ways that people do."""

from contextlib import nullcontext

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader

import trainprep
from tests.helpers import findings
from tests.pipeline.fsdp_parts import Block, images
from tests.pipeline.lightning_parts import assert_same, trainer, whole
from tests.ranks import on_ranks

HEAD = {"_target_": "torch.nn.Linear", "in_features": 6, "out_features": 3}
RECIPE = {
    "seed": 0,
    "stages": {
        "replace": {"rules": {"head": {"path": "head", "with": HEAD}}},
        "prune": {"remove": "blocks.1"},
        "init": {"rules": {"ups": {"path": "**.up", "scheme": "normal", "std": 0.3}}},
        "verify": {},
    },
}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.blocks = nn.Linear(8, 6), nn.ModuleList([Block(), Block(), Block()])
        self.head = nn.Linear(6, 5)
        self.register_buffer("shift", torch.rand(6), persistent=False)

    def forward(self, x):
        x = self.stem(x.flatten(1)) + self.shift
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class Project(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = None

    def training_step(self, batch, index):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch, index):
        self.log("loss", self.training_step(batch, index), sync_dist=True)

    def on_train_start(self):
        self.start = whole(self.net)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def shard(self, net):
        if dist.is_initialized():
            for block in net.blocks:
                fully_shard(block, mesh=self.device_mesh["data_parallel"])
            fully_shard(net, mesh=self.device_mesh["data_parallel"])
        return net


class Plain(Project):
    place = nullcontext

    def configure_model(self):
        if self.net is None:
            with self.place():
                self.net = Net()
            self.shard(self.net)


class OnMeta(Plain):
    def place(self):
        return torch.device("meta")


class InAVariable(Project):
    def configure_model(self):
        with self.trainer.init_module(empty_init=True):
            net = Net()
        self.net = self.shard(net)


class TensorParallel(Plain):
    def shard(self, net):
        for block in net.blocks:
            plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
            parallelize_module(block, self.device_mesh["tensor_parallel"], plan)


class WithTeacher(Plain):
    def configure_model(self):
        super().configure_model()
        with torch.device("meta"):
            self.teacher = nn.Linear(2, 2).requires_grad_(False)


class InSetup(Project):
    """Leaves the sharding to the recipe."""

    def setup(self, stage):
        self.net = Net()


class Emptied(OnMeta):
    def configure_model(self):
        super().configure_model()
        self.net.to_empty(device="cpu")


def fit(module, mesh=None, seed=1, **options):
    torch.manual_seed(seed)
    if mesh:
        options |= {"devices": 2, "strategy": pl.strategies.ModelParallelStrategy(*mesh)}
    made = trainer(trainprep.Callback(RECIPE, root="net"), gradient_clip_val=0.2, **options)
    # Sharded or not, a step has the same samples.
    made.fit(module, DataLoader(images(8), 8 // (mesh[0] if mesh else 1)))
    assert made.callbacks[0].manifest["stages"][-1]["status"] == "passed"
    return module, made


def projects():
    results = {}
    for cls in (Plain, OnMeta, InAVariable, TensorParallel, WithTeacher, InSetup, Emptied):
        module, made = fit(cls(), (1, 2) if cls is TensorParallel else (2, 1), 1 + dist.get_rank())
        assert type(module.net.blocks[1].up.weight).__name__ == "DTensor"
        assert torch.initial_seed() == 1 + dist.get_rank()
        warned = {found["check"] for found in findings(made.callbacks[0].manifest)}
        assert ("overwritten" in warned) == (cls is Emptied)
        results[cls.__name__] = module.start, whole(module.net)

    module, made = fit(Plain(), (2, 1))
    made.save_checkpoint("saved")
    loss = made.validate(module, DataLoader(images(8), 4), verbose=False)
    made = trainer(
        trainprep.Callback(RECIPE, root="net"),
        devices=2,
        strategy=pl.strategies.ModelParallelStrategy(2, 1),
    )
    torch.manual_seed(1)  # for the buffer that no checkpoint has
    assert made.validate(OnMeta(), DataLoader(images(8), 4), "saved", verbose=False) == loss
    return results


@pytest.mark.slow
def test_each_way_to_build_and_shard_gives_the_weights_of_one_process(tmp_path):
    module, _ = fit(Plain())
    for results in on_ranks(projects, tmp_path):
        for name, (start, end) in results.items():
            assert_same(start, module.start)
            torch.testing.assert_close(end, whole(module.net), msg=name)
