"""`layer_decay`, and the ratios between the groups' rates under a scheduler."""

import functools

import pytest
import timm
import torch
import transformers
from torch import nn

from tests.pipeline.training_parts import FIT, HERE, Backwards, Result
from trainprep import RecipeError
from trainprep._recipe import load_recipe
from trainprep._run.runner import Run
from trainprep._training.depths import depths_of

IDS = {"input_ids": torch.ones(1, 4, dtype=torch.long)}
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "vocab_size": 9}
SIZES |= {"num_attention_heads": 2}


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.fc = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 3)

    def forward(self, x):
        return self.fc(self.left(x) * self.right(x))


def swin():
    sizes = {"depths": (2, 2), "num_heads": (1, 2), "embed_dim": 8, "img_size": 56}
    return timm.create_model("swin_tiny_patch4_window7_224", **sizes)


@pytest.fixture
def run(tmp_path):
    return functools.partial(Result, tmp_path)


def last_rates(result):
    assert result.status == 0, result.job()["error"]
    checkpoint = torch.load(result.directory / "checkpoints/last.ckpt", weights_only=True)
    return {g["name"]: g["lr"] for g in checkpoint["optimizer_states"][0]["param_groups"]}


def depths(model, inputs):
    return depths_of(model, Run(load_recipe({}, handed_in=True), model, inputs).context)


@pytest.mark.parametrize(
    ("make", "inputs", "below_head"),
    [
        (Towers, torch.ones(2, 4), {"left": 1, "right": 1, "fc": 0}),
        (
            lambda: transformers.BertForMaskedLM(transformers.BertConfig(**SIZES)),
            IDS,  # the tied decoder counts as the embedding
            {"bert.embeddings": 3, "bert.encoder.layer.0": 2, "bert.encoder.layer.1": 1, "cls": 0},
        ),
        (
            lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)),
            IDS,
            {"model.embed": 3, "model.layers.0": 2, "model.layers.1": 1, "model.norm": 0, "lm": 0},
        ),
        (
            swin,
            torch.ones(1, 3, 56, 56),
            {"patch_embed": 5, "layers.0.blocks.0": 4, "layers.0.blocks.1": 3}
            | {"layers.1.downsample": 2, "layers.1.blocks.0": 2, "layers.1.blocks.1": 1}
            | {"norm": 0, "head": 0},
        ),
    ],
)
def test_each_block_is_one_depth(make, inputs, below_head):
    found = depths(model := make(), inputs)
    assert not found.untraced
    assert found.below_head == {
        name: next(count for start, count in below_head.items() if name.startswith(start))
        for name, _ in model.named_parameters()
    }


def test_without_a_batch_depths_go_by_registration():
    found = depths(Backwards(), None)
    assert found.untraced and found.units == {2: ["fc"], 1: ["middle"], 0: ["stem"]}


def test_layer_decay_follows_the_forward_and_scales_each_groups_rate(run):
    optimizer = {"lr": 0.08, "groups": {"biases": {"param": "bias", "lr": 0.8}}}
    recipe = FIT | {"model": {"_target_": f"{HERE}.Backwards"}, "optimizer": optimizer}
    result = run(recipe, "optimizer.layer_decay=0.5")
    weights = {"depth_0": 0.02, "depth_1": 0.04, "depth_2": 0.08}
    biases = {f"{name}+biases": 10 * rate for name, rate in weights.items()}
    assert last_rates(result) == pytest.approx(weights | biases)
    training = result.job()["training"]
    paths = [each["paths"] for each in training["layer_decay"]["depths"]]
    assert paths == [["stem"], ["middle"], ["fc"]] and not training["warnings"]


def test_layer_decay_without_an_effect_is_said(run):
    freeze = {"rules": {"body": {"exclude": "fc", "set": {"requires_grad": False}}}}
    result = run(FIT | {"stages": {"setattr": freeze}}, "optimizer.layer_decay=0.5")
    assert last_rates(result) == {"depth_1": 0.05}
    assert "at one depth" in result.job()["training"]["warnings"][0]


@pytest.mark.parametrize("decay", [0, 1.5, "fast"])
def test_layer_decay_is_a_share(decay):
    with pytest.raises(RecipeError, match=r"optimizer\.layer_decay"):
        load_recipe(FIT | {"optimizer": {"layer_decay": decay}})


@pytest.mark.parametrize(
    ("scheduler", "keeps"),
    [
        ({"name": "OneCycleLR", "max_lr": 0.1}, True),
        ({"name": "CyclicLR", "base_lr": 0.01, "max_lr": 0.1, "step_size_up": 2}, True),
        ({"name": "CosineAnnealingLR", "interval": "step"}, True),
        ({"name": "cosine", "floor": 0.1}, True),
        ({"name": "CosineAnnealingLR", "eta_min": 1e-4}, False),
        ({"name": "OneCycleLR", "max_lr": [0.1, 0.1]}, False),
    ],
)
def test_a_scheduler_keeps_the_ratios_or_the_run_says_so(run, scheduler, keeps):
    optimizer = {"lr": 1e-2, "groups": {"stem": {"path": "stem", "lr": 1e-5}}}
    result = run(FIT | {"optimizer": optimizer, "scheduler": scheduler}, "trainer.max_steps=4")
    rates, warnings = last_rates(result), result.job()["training"]["warnings"]
    assert (rates["stem"] == pytest.approx(rates["default"] / 1000, abs=1e-15)) == keeps
    assert ["does not keep the ratios" in each for each in warnings] == [True] * (not keeps)
