"""Two CPU ranks sparsify and train. Both must end with the same zeros that they began with."""

import os
from pathlib import Path

import torch
import torch.distributed as dist
from pytorch_lightning.strategies import DDPStrategy
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import trainprep
from tests.helpers import record
from tests.pipeline.lightning_parts import trainer
from tests.stages.test_sparsify import mlp
from tests.stages.test_sparsify_training import SPARSE, Module, Noisy, dataset, weights, zeros

MAGNITUDE = {"sparsify": {"rules": {"all": {"amount": 0.5, "by": "magnitude"}}}}


class Gathering(nn.Module):
    def forward(self, x):
        dist.all_reduce(torch.ones(1))
        return x


def assert_agreed(net):
    found = [None, None]
    dist.all_gather_object(found, zeros(net).tolist())
    assert found[0] == found[1] and sum(found[0]) == 224


def under_lightning(stages, collective):
    module = Module()
    module.net.append(Gathering() if collective else nn.Identity())
    callback = trainprep.Callback({"stages": stages, "task": "classification"}, root="net")
    strategy = DDPStrategy(process_group_backend="gloo")
    trainer([callback], devices=2, strategy=strategy).fit(module, DataLoader(dataset(), 8))
    assert_agreed(module.net)
    return record(callback.manifest, "sparsify")


def train(model):
    optimizer = Noisy(model.parameters())
    for x in dataset().tensors[0].chunk(2):
        optimizer.step(model(x + dist.get_rank()).sum().backward)


def rank(number):
    os.environ.update(LOCAL_RANK=str(number), RANK=str(number), WORLD_SIZE="2", NODE_RANK="0")
    dist.init_process_group("gloo", Path("store").absolute().as_uri(), rank=number, world_size=2)
    torch.manual_seed(number)
    assert "loss_after" in under_lightning(SPARSE, collective=False)["metrics"]
    assert "other processes" in under_lightning(MAGNITUDE, collective=True)["unknown"]

    net = trainprep.prepare({"stages": SPARSE, "seed": 0}, mlp()).model
    train(DistributedDataParallel(net, gradient_as_bucket_view=True))
    assert_agreed(net)

    torch.manual_seed(0)
    net = trainprep.prepare({"stages": SPARSE, "seed": 0}, mlp()).model
    before = zeros(net)
    fully_shard(net, mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.AdamW(net.parameters())
    for x in dataset().tensors[0].chunk(2):
        net(x).sum().backward()
        optimizer.step()
    assert torch.equal(torch.cat([w.full_tensor().flatten() == 0 for w in weights(net)]), before)
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(rank, nprocs=2, start_method="fork")
