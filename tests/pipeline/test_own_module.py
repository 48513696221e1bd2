"""A user's LightningModule as the recipe's `model`."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import trainprep
from tests.helpers import record
from tests.pipeline.lightning_parts import FREEZE, Lit, Net, assert_same, weights
from trainprep._cli import main

pytestmark = pytest.mark.filterwarnings("ignore:::(pytorch_)?lightning")


class Configured(Lit):
    def construct(self):
        self.net = None

    def configure_model(self):
        self.net = self.net or Net()


def run(folder, model, stages, status=0):
    recipe = {
        "mode": "fit",
        "model": {"_target_": f"{__name__}.{model}"},
        "data": {"_target_": "tests.pipeline.lightning_parts.loader"},
        "trainer": {"max_epochs": 1, "accelerator": "cpu", "limit_val_batches": 0},
        "stages": stages,
    }
    (folder / "own.yaml").write_text(yaml.safe_dump(recipe, sort_keys=False))
    assert main([str(folder / "own.yaml"), f"hydra.run.dir={folder}/run"]) == status
    return json.loads((folder / "run/manifest.json").read_text())


def test_without_a_forward_its_only_network_is_probed(tmp_path):
    verify = record(run(tmp_path, "Lit", {"verify": {}}), "verify")
    assert "ran net, as Lit has no forward" in verify["summary"]
    assert "net.fc" in [layer["path"] for layer in verify["details"]["layers"]]


def test_a_cut_needs_its_forward(tmp_path):
    manifest = run(tmp_path, "Lit", {"prune": {"fetch": "net.fc"}}, status=2)
    assert "Give the LightningModule a `forward`" in manifest["error"]["message"]


def test_a_network_from_configure_model_loads(tmp_path):
    rules = {"norm": {**FREEZE["rules"]["norm"], "path": "net.norm"}}
    run(tmp_path, "Configured", {"setattr": {"rules": rules}})
    module = trainprep.load(tmp_path / "run", trust=True)
    trained = torch.load(tmp_path / "run/checkpoints/last.ckpt")["state_dict"]
    assert_same(weights(module), trained)
    assert not module.train().net.norm.training


FREEZE_NORM = {**FREEZE["rules"]["norm"], "path": "net.norm"}


class Settings:
    pass


class WithObjects(Lit):
    def construct(self):
        super().construct()
        self.hparams.update(folder=Path("data"), settings=Settings(), best=np.float64(0.5))

    def on_save_checkpoint(self, checkpoint):
        checkpoint["numpy"] = np.random.get_state()

    def on_load_checkpoint(self, checkpoint):
        np.random.RandomState().set_state(checkpoint["numpy"])


class WithObjectState(Lit):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["mine"] = Settings()


def resume(folder):
    arguments = [f"hydra.run.dir={folder}/again", f"ckpt_path={folder}/run", "trainer.max_epochs=2"]
    status = main([str(folder / "own.yaml"), *arguments])
    return status, json.loads((folder / "again/manifest.json").read_text())


def test_objects_among_hyperparameters_stop_neither_a_resume_nor_load(tmp_path):
    run(tmp_path, "WithObjects", {"setattr": {"rules": {"n": FREEZE_NORM}}})
    file = tmp_path / "run/checkpoints/last.ckpt"
    checkpoint = torch.load(file, weights_only=False)
    assert isinstance(checkpoint["hyper_parameters"]["settings"], Settings)
    assert_same(weights(trainprep.load(file, model=WithObjects())), checkpoint["state_dict"])
    status, manifest = resume(tmp_path)
    assert status == 0 and manifest["training"]["steps"] == 2 * checkpoint["global_step"]


def test_a_resume_names_what_it_cannot_restore(tmp_path):
    run(tmp_path, "WithObjectState", {})
    assert "Settings as mine" in resume(tmp_path)[1]["error"]["message"]
    (tmp_path / "run/checkpoints/last.ckpt").write_text(
        "version https://git-lfs.github.com/spec/v1"
    )
    assert "git-lfs pointer" in resume(tmp_path)[1]["error"]["message"]
