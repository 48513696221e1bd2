"""What `_compat/lightning.py` assumes of Lightning. A failure here means that Lightning changed."""

import importlib
import inspect

import pytest
import torch
from torch.utils.data import TensorDataset

from trainprep._compat import lightning as compat

pytestmark = pytest.mark.filterwarnings("ignore:::(pytorch_)?lightning")


@pytest.fixture(params=["pytorch_lightning", "lightning.pytorch"])
def pl(request):
    return importlib.import_module(request.param)


def test_lightnings_own_hooks_are_told_from_a_users(pl):
    class Own(pl.LightningModule):
        def setup(self, stage):
            pass

    for owner in (Own, Own()):
        assert compat.overrides(owner, "setup") and not compat.is_default_hook(owner, "setup")
        for hook in ("forward", "configure_model", "configure_optimizers", "train_dataloader"):
            assert compat.is_default_hook(owner, hook) and not compat.overrides(owner, hook)
    assert not compat.overrides(None, "setup") and not compat.is_default_hook(None, "setup")
    data = pl.LightningDataModule.from_datasets(val_dataset=TensorDataset(torch.ones(2)))
    assert compat.overrides(data, "val_dataloader")
    assert not compat.overrides(data, "train_dataloader")


def test_the_trainers_arguments_are_read_from_its_source(pl):
    assert compat.trainer_arguments() == list(inspect.signature(pl.Trainer).parameters)
