"""Models and data for the tests of a fit's result."""

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassF1Score

from tests.pipeline.training_parts import net, points
from trainprep.tasks import Classification, Task

HERE = "tests.pipeline.result_parts"


class Scripted(pl.LightningModule):
    """Its `score` in each epoch is given, and its `epochs` counts those that it has trained."""

    def __init__(self, scores, saver=None):
        super().__init__()
        self.net, self.scores, self.saver = net(), list(scores), saver
        self.register_buffer("epochs", torch.zeros(()))

    def forward(self, x):
        return self.net(x)

    def on_train_epoch_start(self):
        self.epochs += 1

    def training_step(self, batch, index):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, index):
        self.log("score", float(self.scores[self.current_epoch]), sync_dist=True)

    def test_step(self, batch, index):
        self.log("test_epochs", self.epochs)
        self.log("test_loss", self.training_step(batch, index))

    def train_dataloader(self):
        return DataLoader(points(32), batch_size=16)

    val_dataloader = train_dataloader

    def test_dataloader(self):
        return DataLoader(points(33), batch_size=16)

    def configure_callbacks(self):
        return [pl.callbacks.ModelCheckpoint(**self.saver)] if self.saver else []


def scripted(scores, epochs, **keys):
    model = {"_target_": f"{HERE}.Scripted", "scores": scores}
    return {"mode": "fit", "model": model, "trainer": {"max_epochs": epochs}, **keys}


class WithF1(Classification):
    """Has none of its base's options, and a metric in validation alone."""

    def __init__(self):
        Task.__init__(self)
        self.f1 = MulticlassF1Score(3)

    def loss(self, output, batch):
        return nn.functional.cross_entropy(output, batch.target)

    def metrics(self, output, batch):
        if self.training:
            return {}
        self.f1.update(output, batch.target)
        return {"f1": self.f1}


class ByStage(pl.LightningDataModule):
    def setup(self, stage):
        setattr(self, stage, points(33) if stage == "test" else points())

    def train_dataloader(self):
        return DataLoader(self.fit, batch_size=32)

    def test_dataloader(self):
        return DataLoader(self.test, batch_size=16)


def tagger():
    return nn.Sequential(nn.Embedding(5, 8), nn.Linear(8, 5))


class PerToken(nn.Sequential):
    """Has its classes second, as torch's losses want them."""

    def __init__(self):
        super().__init__(*tagger())

    def forward(self, tokens):
        return super().forward(tokens).transpose(1, 2)


def tagged(rows=13):
    """Rows with ten labels, one or none."""
    tokens, labels = torch.randint(5, (2, rows, 10), generator=torch.Generator().manual_seed(0))
    labels[1::3, 1:] = labels[2::3] = -100
    return TensorDataset(tokens, labels)


def class_weighted():
    return nn.CrossEntropyLoss(torch.arange(1.0, 6.0))


def tagging(**keys):
    splits = dict.fromkeys(("train", "val", "test"), {"_target_": f"{HERE}.tagged"})  # noqa: RUF024
    data = {"_target_": "trainprep.data.Splits", **splits}
    model = {"_target_": f"{HERE}.tagger"}
    return {"mode": "fit", "model": model, "data": data, "task": "classification", **keys}
