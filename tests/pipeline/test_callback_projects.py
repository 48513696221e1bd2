"""`trainprep.Callback` from the configs of LightningCLI and Hydra projects."""

import sys

import lightning.pytorch as unified
import pytest
import pytorch_lightning as pl
import torch
import yaml
from hydra.utils import instantiate
from lightning.pytorch.cli import LightningCLI as UnifiedCLI
from omegaconf import OmegaConf
from pytorch_lightning.cli import LightningCLI

import trainprep
from tests.pipeline.lightning_parts import (
    FULL,
    QUIET,
    Lit,
    Net,
    Steps,
    assert_same,
    loader,
    trainer,
    weights,
)

pytestmark = pytest.mark.filterwarnings("ignore:::(pytorch_)?lightning")


class WithData(Steps):
    def train_dataloader(self):
        return loader()


class Classic(WithData, pl.LightningModule):
    pass


class Unified(WithData, unified.LightningModule):
    pass


def prepared(seed=0):
    return weights(trainprep.prepare({**FULL, "seed": seed}, Net(), torch.ones(4, 4)).model)


@pytest.mark.parametrize(
    ("cli", "module", "recipe"), [(LightningCLI, Classic, "r.yaml"), (UnifiedCLI, Unified, FULL)]
)
def test_lightning_cli_and_its_saved_config(cli, module, recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py"])
    callback = {"class_path": "trainprep.Callback", "init_args": {"recipe": recipe, "root": "net"}}
    config = {"seed_everything": False, "trainer": {**QUIET, "callbacks": [callback]}}
    (tmp_path / "r.yaml").write_text(yaml.safe_dump(FULL, sort_keys=False))
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    assert_same(cli(module, args=["fit", "--config", "c.yaml"]).model.start, prepared())
    again = cli(module, args=["fit", "--config", "config.yaml"], save_config_callback=None)
    assert_same(again.model.start, prepared())


@pytest.mark.parametrize("convert", ["none", "all"])
def test_a_hydra_project_trains_then_evaluates_through_load(convert, tmp_path):
    callback = {"_target_": "trainprep.Callback", "_recursive_": False, "_convert_": convert}
    callback |= {"root": "net", "recipe": {**FULL, "seed": "${seed}"}}
    config = OmegaConf.create({"seed": 7, "callbacks": {"prepare": callback}})
    used = trainer(instantiate(config.callbacks.prepare))
    used.fit(module := Lit(), loader())
    assert_same(module.start, prepared(7))
    used.save_checkpoint(tmp_path / "a.ckpt")
    loaded = trainprep.load(tmp_path / "a.ckpt", model=Lit(), trust=True)
    assert trainer([]).test(loaded, loader(), verbose=False) == [{"width": 3}]
    assert_same(weights(loaded), weights(module))


def test_forgetting_recursive_false_is_explained():
    config = {"_target_": "trainprep.Callback", "root": "net", "recipe": FULL}
    with pytest.raises(Exception, match="_recursive_: false"):
        instantiate(config)
