"""setattr, replace and head together, under a real Trainer."""

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import trainprep

RECIPE = {
    "seed": 0,
    "stages": {
        "replace": {"rules": {"acts": {"type": "ReLU", "with": {"_target_": "torch.nn.PReLU"}}}},
        "prune": {"fetch": "2"},
        "head": {"out_features": 3},
        "setattr": {"rules": {"norm": {"path": "1", "set": {"training": False, "eps": 0.5}}}},
    },
}


def net():
    return nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 9, 1))


class Task(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = net()

    def on_train_epoch_start(self):
        self.train()

    def training_step(self, batch, index):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.slow
def test_they_hold_through_fit_resume_and_load(tmp_path):
    x, checkpoint = torch.randn(8, 3, 4, 4), tmp_path / "last.ckpt"
    loader = DataLoader(TensorDataset(x, torch.arange(8) % 3), batch_size=4)
    heads = [trainprep.prepare(RECIPE, net(), x).model.task_head.weight]
    for epochs in (1, 2):
        task = Task()
        trainer = pl.Trainer(
            max_epochs=epochs,
            accelerator="cpu",
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            callbacks=trainprep.callbacks(RECIPE, root="net"),
        )
        trainer.fit(task, loader, ckpt_path=checkpoint if epochs == 2 else None)
        trainer.save_checkpoint(checkpoint)
        assert task.net[1].num_batches_tracked == 0
        assert not torch.equal(task.net.task_head.weight, heads[-1])
        heads.append(task.net.task_head.weight)
    loaded = trainprep.load(checkpoint, model=net(), trust=True).train()
    assert (loaded[1].training, loaded[1].eps, type(loaded[2])) == (False, 0.5, nn.PReLU)
    torch.testing.assert_close(loaded(x), task.net(x))
