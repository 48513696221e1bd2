"""A user's own Lightning parts, from both packages."""

import lightning.pytorch as unified
import pytorch_lightning as standalone
import torch
from torch.nn import functional as F

from tests.pipeline.training_parts import net, own_order

calls = []


class Steps:
    def forward(self, x):
        return self.body(x)

    def training_step(self, batch, index):
        loss = F.cross_entropy(self(batch[0]), batch[1])
        self.log("own_loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


class Standalone(Steps, standalone.LightningModule):
    def __init__(self, body=None):
        super().__init__()
        self.body = body or net()


class Unified(Steps, unified.LightningModule):
    def __init__(self):
        super().__init__()
        self.body = net()


class Late(Steps, standalone.LightningModule):
    """Builds its network late, and brings its own data."""

    def configure_model(self):
        self.body = net()

    def train_dataloader(self):
        return own_order()


def factory():
    return Standalone()


class Data:
    def prepare_data(self):
        calls.append("prepare_data")

    def setup(self, stage):
        calls.append("setup")
        self.loader = own_order()

    def train_dataloader(self):
        return self.loader

    def val_dataloader(self):
        return own_order()


class StandaloneData(Data, standalone.LightningDataModule):
    pass


class UnifiedData(Data, unified.LightningDataModule):
    pass
