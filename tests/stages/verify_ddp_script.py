"""Two CPU ranks train under DDP, with verify and without. Each case must end with equal weights."""

import os
from pathlib import Path

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pytorch_lightning.strategies import DDPStrategy
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import trainprep
from tests.pipeline.lightning_parts import assert_same, loader, trainer

RECIPE = {"seed": 0, "stages": {"verify": {}}}
STATIC, UNUSED = {"static_graph": True}, {"find_unused_parameters": True}
VIEWS = {"gradient_as_bucket_view": True}


class Same(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: grad)


class InFloat32(nn.LayerNorm):
    """Stays in float32 when the model is cast."""

    def _apply(self, convert, recurse=True):
        return super()._apply(lambda tensor: tensor.to(convert(tensor).device), recurse)

    def forward(self, x):
        return F.layer_norm(x.float(), [4], self.weight.float(), self.bias.float()).to(x.dtype)


class Net(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        self.norm = InFloat32(4) if kind == "float32" else nn.Identity()
        self.a, self.b, self.c = nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 3)
        if kind == "aux":  # for an output that the training's loss ignores
            self.aux = nn.Linear(8, 1)
        self.register_buffer("shift", torch.zeros(()))

    def forward(self, x):
        h = self.a(self.norm(x + self.shift)).tanh()
        if self.kind == "reentrant":
            h = checkpoint(self.b, h, use_reentrant=True)
        else:
            h = self.b(h if self.kind == "plain" else Same.apply(h))
        return (self.c(h), self.aux(h)) if self.kind == "aux" else (self.c(h),)


class Lit(pl.LightningModule):
    def __init__(self, kind):
        super().__init__()
        self.net, self.temperature = Net(kind), nn.Parameter(torch.ones(()))

    def loss(self, output, target):
        return F.cross_entropy(output[0] * self.temperature, target)

    def training_step(self, batch, index):
        return self.loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def assert_undisturbed(train, kind, options):
    """`train(kind, options, verify)` returns the trained model, and any manifest."""
    print(train.__name__, kind, options, flush=True)
    ends = []
    for verify in (False, True):
        torch.manual_seed(0)
        model, manifest = train(kind, options, verify)
        ends.append({name: each.detach() for name, each in model.named_parameters()})
    assert any(each["size"] for each in manifest["stages"][-1]["details"]["gradients"])
    assert_same(*ends)
    ranks = [None, None]
    dist.all_gather_object(ranks, ends[1])
    assert_same(*ranks)


def under_lightning(kind, options, verify):
    module, options = Lit(kind), dict(options)
    # The loss has a parameter that DDP holds, and that is no part of the verified network.
    loss = None if kind == "aux" else module.loss
    callbacks = trainprep.callbacks(RECIPE, root="net", loss=loss) if verify else []
    precision = options.pop("precision", None)
    strategy = DDPStrategy(**options)
    trainer(callbacks, devices=2, strategy=strategy, precision=precision).fit(module, loader())
    manifest = callbacks[0].manifest if verify else None
    if verify and loss:
        assert manifest["stages"][-1]["details"]["loss"] == "task"
    return module, manifest


def counting_hook(reduced, bucket):
    reduced.append(bucket.index())
    return allreduce_hook(None, bucket)


def by_hand(kind, options, verify):
    """Rank 0 alone verifies: before the first step, and between two that accumulate."""
    net, options = Net(kind), dict(options)
    hooked, nested = options.pop("comm_hook", False), options.pop("nested", False)
    if options.pop("delayed", False):
        options["delay_all_reduce_named_params"] = list(net.c.named_parameters("c"))
        options["param_to_hook_all_reduce"] = net.a.weight
    ddp, reduced = DistributedDataParallel(net, **options), []
    if hooked:
        ddp.register_comm_hook(reduced, counting_hook)
    optimizer, manifests = torch.optim.SGD(net.parameters(), 0.1), [None]
    for step, (x, y) in enumerate(loader()):
        if verify and dist.get_rank() == 0:
            model = nn.Sequential(ddp) if nested else ddp
            manifests = [trainprep.prepare(RECIPE, model, x).manifest]
        F.cross_entropy(ddp(x + dist.get_rank())[0], y).backward()
        dist.barrier()  # torch does not wait for its delayed all-reduce
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()
    assert len(reduced) == 4 * hooked
    dist.broadcast_object_list(manifests)
    return net, manifests[0]


def rank(number):
    os.environ.update(LOCAL_RANK=str(number), RANK=str(number), WORLD_SIZE="2", NODE_RANK="0")
    dist.init_process_group("gloo", Path("store").absolute().as_uri(), rank=number, world_size=2)
    for kind, options in [
        ("reentrant", STATIC),
        ("function", STATIC),
        ("function", {**STATIC, "precision": "bf16-true"}),
        ("float32", {"precision": "bf16-true"}),
        ("aux", UNUSED),
    ]:
        assert_undisturbed(under_lightning, kind, options)
    for kind, options in [
        ("reentrant", {}),
        ("reentrant", {**STATIC, **VIEWS, "comm_hook": True}),
        ("function", {**VIEWS, "comm_hook": True}),
        ("aux", {**UNUSED, **VIEWS}),
        ("plain", {"delayed": True}),
        ("plain", {**STATIC, "nested": True}),
        ("aux", {**UNUSED, "nested": True}),
    ]:
        assert_undisturbed(by_hand, kind, options)
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(rank, nprocs=2, start_method="fork")
