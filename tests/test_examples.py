"""The recipes in examples/ and conf/ are run."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file

from tests.helpers import ROOT, record
from trainprep._cli import main
from trainprep._cli.arguments import packaged_groups

pytestmark = pytest.mark.slow


def trained(name, directory, *overrides):
    assert (
        main([str(ROOT / f"examples/{name}.yaml"), f"hydra.run.dir={directory}", *overrides]) == 0
    )
    return json.loads((directory / "manifest.json").read_text())


def test_each_example_has_a_test():
    names = {file.stem for file in ROOT.glob("examples/*.yaml")}
    assert {f"test_{name}" for name in names} <= globals().keys()


@pytest.mark.pretrained
def test_finetune_resnet(tmp_path):
    import timm

    manifest = trained("finetune_resnet", tmp_path, "data.size=32", "trainer.max_epochs=1")
    assert [change["path"] for change in record(manifest, "init")["changes"]] == [
        "fc.weight",
        "fc.bias",
    ]
    assert manifest["metrics"]["val_accuracy"] > 0.6
    before = timm.create_model("resnet18.a1_in1k", pretrained=True).state_dict()
    after = load_file(tmp_path / "model.safetensors")
    unchanged = {key.partition(".")[0] for key in after if torch.equal(before[key], after[key])}
    assert unchanged == {"conv1", "bn1"}
    assert torch.equal(before["bn1.running_mean"], after["bn1.running_mean"])


def test_gpt2_from_scratch(tmp_path):
    manifest = trained("gpt2_from_scratch", tmp_path, "trainer.max_steps=12")
    assert manifest["metrics"]["val_loss"] < 0.7 * math.log(256)


@pytest.mark.pretrained
def test_shorten_distilgpt2(tmp_path):
    from transformers import AutoModelForCausalLM

    trained("shorten_distilgpt2", tmp_path, "trainer.max_steps=2", "trainer.limit_val_batches=1")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "pretrained")
    assert len(model.transformer.h) == model.config.n_layer == 3
    saved = load_file(tmp_path / "model.safetensors")
    assert all(torch.equal(value, saved[key]) for key, value in model.named_parameters())
    assert model.generate(torch.tensor([[464]]), min_new_tokens=3, max_new_tokens=3).shape == (1, 4)


# The other groups have tests of their own: models in test_build, presets in their stage's tests.
FITS = {
    "task=classification": ["model=example", "data=images"],
    "task=regression": ["model=example", "data=images", "model.num_classes=1"],
    "task=causal_lm": ["model=gpt2_tiny", "data=tokens"],
    "data=digits": [
        "model=example",
        "+model.in_channels=1",
        "data.flat=false",
        "task=classification",
    ],
    "data=none": ["model=example", "mode=prep"],
    "task=none": ["model=example", "mode=prep"],
}
FITS |= {
    "data=images": ["model=example", "task=classification"],
    "data=tokens": ["model=gpt2_tiny", "task=causal_lm"],
}
CHOICES = [
    f"{group}={name}"
    for group in ("data", "task", "optimizer", "scheduler")
    for name in packaged_groups()[group]
]


@pytest.mark.parametrize("choice", [*CHOICES, "trainer=cpu"])
def test_each_training_group_runs(choice, tmp_path):
    (tmp_path / "fit.yaml").write_text("mode: fit\ntrainer: {max_steps: 2, limit_val_batches: 1}\n")
    others = FITS.get(choice, ["model=example", "data=images", "task=classification"])
    assert main([str(tmp_path / "fit.yaml"), choice, *others, f"hydra.run.dir={tmp_path}/run"]) == 0
    manifest = json.loads((tmp_path / "run/manifest.json").read_text())
    assert "mode=prep" in others or manifest["training"]["steps"] == 2
