"""Models and data that go wrong in the middle of a fit, as `_target_`s."""

import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from tests.pipeline.training_parts import FIT, net, points

HERE = "tests.pipeline.guard_parts"


class Batches:
    """Batches of 8 in a fixed order. Those in `bad`, counted over all epochs, are multiplied."""

    def __init__(self, bad=(), by="nan", count=12, rank=0, values=False):
        self.bad, self.by, self.count, self.rank, self.values = bad, by, count, rank, values
        self.epoch, self.sampler = 0, self

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return self.count

    def __iter__(self):
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        for at, (x, y) in enumerate(DataLoader(points(8 * self.count, self.values), 8)):
            is_bad = self.epoch * self.count + at in self.bad and rank == self.rank
            yield (x * float(self.by) if is_bad else x), y


class Root(nn.Module):
    """Finite for any input, but its gradient is NaN for a batch of zeros."""

    def forward(self, x):
        return x.square().sqrt()


def rooted():
    return nn.Sequential(nn.Linear(4, 8, bias=False), Root(), nn.Linear(8, 3))


def plain():
    return nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 3))


def masked():
    model = net()
    model.register_buffer("mask", torch.full((2, 2), -torch.inf).triu(1))
    model.register_buffer("unset", torch.tensor(torch.nan))
    return model


def probabilities():
    return nn.Sequential(nn.Linear(4, 8, bias=False), Root(), nn.Linear(8, 1), nn.Sigmoid())


def binary_loss(prediction, target):
    return F.binary_cross_entropy(prediction[:, 0], (target > 0).float())


def infinite_loss(prediction, target):
    return F.cross_entropy(prediction, target) + torch.inf


def sentences():
    ids = torch.randint(0, 16, (4, 2, 6), generator=torch.Generator().manual_seed(0))
    labels = ids.clone()
    labels[1], labels[3, :, 1:] = -100, -100
    batches = [{"input_ids": x, "labels": y} for x, y in zip(ids, labels, strict=True)]
    return DataLoader(batches, batch_size=None)


def language_model():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "vocab_size": 16}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def scaled(start=2.0**16):
    scaler = torch.amp.GradScaler("cpu", init_scale=start)
    return pl.plugins.MixedPrecision("16-mixed", "cpu", scaler)


def recipe(model=None, guard=None, trainer=None, **batches):
    made = {**FIT, "seed": 0, "data": {"_target_": f"{HERE}.Batches", **batches}}
    made["trainer"] = {**FIT["trainer"], **(trainer or {})}
    if model:
        made["model"] = {"_target_": f"{HERE}.{model}"}
    return made if guard is None else {**made, "stages": {"guard": guard}}


def is_finite(state):
    return all(tensor.isfinite().all() for tensor in state.values())


class Module(pl.LightningModule):
    """A user's module. Its weights start alike in every test."""

    def __init__(self, make=None, optimizer=torch.optim.AdamW, loss=F.cross_entropy, **options):
        super().__init__()
        torch.manual_seed(0)
        self.net = make() if make else net(dropout=0.2)
        self.optimizer, self.loss, self.options = optimizer, loss, {"lr": 0.01, **options}
        self.seen = []

    def training_step(self, batch, batch_idx):
        self.seen.append(batch_idx)
        loss = self.loss(self.net(batch[0]), batch[1])
        self.log("loss", loss, on_epoch=True, on_step=False)
        return loss

    def configure_optimizers(self):
        return self.optimizer(self.parameters(), **self.options)


class Manual(Module):
    """Two optimizers, each with a forward of its own, and a scheduler."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            with self.toggled_optimizer(optimizer):
                optimizer.zero_grad()
                self.manual_backward(self.loss(self.net(batch[0]), batch[1]))
                self.clip_gradients(optimizer, 100.0, "norm")
                optimizer.step()
        self.lr_schedulers().step()

    def configure_optimizers(self):
        parts = self.net[:2], self.net[2:]
        optimizers = [torch.optim.AdamW(part.parameters(), 0.01) for part in parts]
        return optimizers, [torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.99)]
