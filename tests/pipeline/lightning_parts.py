"""A user's Lightning project in miniature, for the tests of the callbacks."""

import os
import time
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import trainprep

QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
    "max_epochs": 1,
}
INIT = {"rules": {"all": {"type": "linear", "scheme": "normal", "std": 0.3, "bias": 0.125}}}
FREEZE = {
    "kind": "setattr",
    "rules": {"norm": {"path": "norm", "set": {"training": False, "requires_grad": False}}},
}
NEW_HEAD = {"_target_": "torch.nn.Linear", "in_features": 8, "out_features": 3}
REPLACE = {"rules": {"fc": {"path": "fc", "with": NEW_HEAD}}}


def recipe(seed=0, **stages):
    return {"seed": seed, "stages": stages}


#: Each effect once, and a structure in which the original's weights do not load.
FULL = recipe(replace=REPLACE, init=INIT, freeze=FREEZE, prune={"fetch": "fc"}, verify={})


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Linear(4, 8), nn.BatchNorm1d(8)
        self.drop, self.fc = nn.Dropout(0.1), nn.Linear(8, 5)
        self.aux = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))

    def forward(self, x):
        h = self.drop(self.norm(self.stem(x)).tanh())
        return self.fc(h) + self.aux(h).mean(1, keepdim=True)


def dataset(size=16):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(size, 4, generator=generator)
    return TensorDataset(x, x[:, :3].argmax(1))


def loader(**options):
    return DataLoader(dataset(), **{"batch_size": 4, **options})


class Steps:
    """The body of a LightningModule, for either package."""

    def __init__(self, lr=0.1):
        super().__init__()
        self.lr, self.batches, self.start = lr, [], None
        self.construct()

    def construct(self):
        self.net = Net()

    def training_step(self, batch, index):
        self.batches.append(batch[0].clone())
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch, index):
        self.log("width", float(self.net(batch[0]).shape[1]))

    def test_step(self, batch, index):
        self.validation_step(batch, index)

    def predict_step(self, batch, index):
        return self.net(batch[0])

    def on_train_start(self):
        self.start = weights(self.net)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr, momentum=0.5)


class Lit(Steps, pl.LightningModule):
    pass


class Loadable(Lit):
    def on_load_checkpoint(self, checkpoint):
        trainprep.replay(checkpoint, self, trust=True)


class Sharded(Lit):
    def configure_model(self):
        from torch.distributed.fsdp import FSDPModule, fully_shard

        if not isinstance(self.net, FSDPModule):
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def on_train_start(self):
        self.start = whole(self.net)

    def train_dataloader(self):
        return loader()


class FSDPOnCPU(pl.strategies.FSDPStrategy):
    """FSDP1 on the CPU, where Lightning refuses its own class."""

    def _setup_model(self, model):
        from torch.distributed.fsdp import FullyShardedDataParallel

        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **self.kwargs)


class Zero(pl.strategies.DDPStrategy):
    """What DeepSpeedStrategy says of itself. That one cannot be made without DeepSpeed."""

    restore_checkpoint_after_setup = True

    def __init__(self, stage):
        super().__init__()
        self.zero_stage_3 = stage == 3


def trainer(callbacks, package=pl, **options):
    callbacks = callbacks if isinstance(callbacks, list) else [callbacks]
    return package.Trainer(callbacks=callbacks, **{**QUIET, **options})


def fit(stages=FULL, module=None, data=None, ckpt_path=None, more=(), **options):
    """Returns the module and the Trainer, whose first callback has the manifest."""
    module = Lit() if module is None else module
    made = trainer([*trainprep.callbacks(stages, root="net"), *more], **options)
    made.fit(module, loader() if data is None else data, ckpt_path=ckpt_path)
    return module, made


def weights(model):
    return {key: value.detach().clone() for key, value in model.state_dict().items()}


def whole(model):
    return {
        k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in weights(model).items()
    }


def assert_same(first, second):
    torch.testing.assert_close(dict(first), dict(second), rtol=0, atol=0)


def statuses(manifest):
    return {stage["name"]: stage["status"] for stage in manifest["stages"]}


class Witness(trainprep.Stage):
    """A check that notes what it is shown, in `SEEN`."""

    effect = "check"
    SEEN = []  # noqa: RUF012

    def plan(self, model, context):
        with context.autocast():
            autocast = torch.is_autocast_enabled("cpu")
        batch = next(context.batches(model, 1, self.key))
        seen = {"weights": weights(model), "dtype": context.dtype, "autocast": autocast}
        self.SEEN.append({**seen, "name": self.name, "device": context.device, "batch": batch})
        return {}


WITNESS = {"_target_": "tests.pipeline.lightning_parts.Witness"}


class Trouble(trainprep.Stage):
    """Goes wrong on rank 1, while rank 0 is busy for `busy` seconds."""

    class Options(trainprep.Options):
        how: str = "none"
        busy: float = 0

    def plan(self, model, context):
        return {}

    def apply(self, model, plan):
        if self.options.how == "none":
            return
        if torch.distributed.get_rank() == 0:
            time.sleep(self.options.busy)
        elif self.options.how == "die":
            os._exit(7)
        else:
            raise OSError("rank 1 has no disk")


class RankDump(pl.Callback):
    def on_train_start(self, trainer, pl_module):
        self._save(trainer, "start")

    def on_train_end(self, trainer, pl_module):
        self._save(trainer, "rank")

    def _save(self, trainer, name):
        path = Path(trainer.default_root_dir, f"{name}{trainer.global_rank}.pt")
        torch.save(whole(trainer.lightning_module.net), path)
