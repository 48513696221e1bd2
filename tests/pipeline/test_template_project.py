"""The callbacks in a project that is laid out like lightning-hydra-template."""

import lightning.pytorch as pl
import pytest
import torch
from hydra import compose, initialize_config_dir
from hydra.utils import instantiate
from torch.utils.data import DataLoader
from torchmetrics.classification import MulticlassAccuracy

import trainprep
from tests.pipeline.lightning_parts import assert_same, weights
from tests.pipeline.training_parts import points

pytestmark = pytest.mark.filterwarnings("ignore:::(pytorch_)?lightning")

CONFIGS = {
    "train": "defaults: [data: points, model: lit, callbacks: default, trainer: cpu, _self_]",
    "eval": "defaults: [data: points, model: lit, trainer: cpu, _self_]",
    "eval_prepared": "defaults: [eval, callbacks/prepare@prepare, _self_]\n"
    "trainer: {callbacks: ['${prepare.prepare}']}",
    "data/points": f"_target_: {__name__}.Points",
    "model/lit": f"""
_target_: {__name__}.Lit
net: {{_target_: tests.pipeline.training_parts.net, outputs: 7}}
optimizer: {{_target_: torch.optim.Adam, _partial_: true, lr: 0.05}}
""",
    "trainer/cpu": """
_target_: lightning.pytorch.Trainer
accelerator: cpu
max_epochs: 2
enable_progress_bar: false
enable_model_summary: false
""",
    "callbacks/default": """
defaults: [prepare, _self_]
model_checkpoint:
  _target_: lightning.pytorch.callbacks.ModelCheckpoint
  monitor: val/acc
  mode: max
""",
    "callbacks/prepare": """
prepare:
  _target_: trainprep.Callback
  _recursive_: false
  root: net
  recipe:
    stages:
      replace: {rules: {gelu: {type: ReLU, with: {_target_: torch.nn.GELU}}}}
      prune: {fetch: act}
      head: {out_features: 3}
      init: {rules: {all: {type: linear, scheme: orthogonal}}}
      verify: {}
""",
}


class Points(pl.LightningDataModule):
    def setup(self, stage):
        self.samples = points()

    def train_dataloader(self):
        return DataLoader(self.samples, batch_size=32)

    val_dataloader = test_dataloader = train_dataloader


class Lit(pl.LightningModule):
    """The network and the optimizer's factory are among its hyperparameters."""

    def __init__(self, net, optimizer):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.net, self.accuracy = net, MulticlassAccuracy(3)

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, index):
        return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, index):
        self.accuracy(self(batch[0]), batch[1])
        self.log("val/acc", self.accuracy)

    def test_step(self, batch, index):
        self.log("test/loss", self.training_step(batch, index))

    def configure_optimizers(self):
        return self.hparams.optimizer(params=self.trainer.model.parameters())


class Replaying(Lit):
    def on_load_checkpoint(self, checkpoint):
        trainprep.replay(checkpoint, self, trust=True)


def test_training_its_test_and_a_separate_evaluation_agree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in CONFIGS.items():
        (file := tmp_path / "configs" / f"{name}.yaml").parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    with initialize_config_dir(str(tmp_path / "configs"), version_base="1.3"):
        train, plain, prepared = map(compose, ("train", "eval", "eval_prepared"))
        replaying = compose("eval", [f"model._target_={__name__}.Replaying"])
    callbacks = [instantiate(each) for each in train.callbacks.values()]
    trainer = instantiate(train.trainer, callbacks=callbacks, logger=False)
    module, data = instantiate(train.model), instantiate(train.data)
    trainer.fit(module, datamodule=data)
    best = trainer.checkpoint_callback.best_model_path
    options = {"ckpt_path": best, "weights_only": False, "verbose": False}
    wanted = trainer.test(module, datamodule=data, **options)
    for config in (prepared, replaying):
        fresh, trainer = instantiate(config.model), instantiate(config.trainer, logger=False)
        assert trainer.test(fresh, datamodule=instantiate(config.data), **options) == wanted
    loaded = trainprep.load(best, model=instantiate(plain.model), trust=True)
    assert_same(weights(loaded), weights(module))
