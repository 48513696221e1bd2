"""The packaged init stages, against the libraries that publish the same recipes."""

import math

import pytest
import torch
from torch import nn

import trainprep
from tests.helpers import findings, record
from tests.stages.init_helpers import assert_normal, assert_orthogonal
from tests.zoo import ZOO

pytestmark = pytest.mark.slow


def prepared(preset, model):
    """The preset on a model whose constructor's values are gone."""
    for parameter in model.parameters():
        nn.init.constant_(parameter, 7)
    result = trainprep.prepare({"seed": 0, "defaults": [{"stage": preset}]}, model)
    assert not findings(result.manifest)
    return record(result.manifest, "init")["details"]["untouched"]


def assert_alike(model, reference, skip):
    for (path, ours), theirs in zip(model.named_parameters(), reference.parameters(), strict=True):
        if path.startswith(skip):
            continue
        if theirs.std() == 0:
            assert torch.equal(ours, theirs), path
        else:
            error = 6 / math.sqrt(ours.numel())
            assert ours.std().item() == pytest.approx(theirs.std().item(), rel=error), path


@pytest.mark.parametrize("block", ["BasicBlock", "Bottleneck"])
def test_he_resnet(block):
    from torchvision.models import resnet

    model, reference = (
        resnet.ResNet(getattr(resnet, block), [2, 1, 1, 1], 10, zero) for zero in (False, True)
    )
    assert not prepared("he_resnet", nn.ModuleDict({"backbone": model}))
    assert_alike(model, reference, skip="fc")
    assert_normal(model.fc.weight, 0.01)


def test_gpt2():
    model = ZOO["gpt2"].make()
    assert not prepared("gpt2", model)
    assert_alike(model, ZOO["gpt2"].make(), skip=())
    assert_normal(model.transformer.h[0].mlp.c_proj.weight, 0.02 / math.sqrt(6))


@pytest.mark.parametrize(
    ("name", "residual", "other"),
    [
        ("llama", "model.layers.1.self_attn.o_proj.weight", "lm_head.weight"),
        ("mixtral", "model.layers.0.mlp.experts.down_proj", "model.layers.0.mlp.gate.weight"),
        ("transformer_encoder", "layers.2.linear2.weight", "layers.0.self_attn.in_proj_weight"),
    ],
)
def test_gpt2_on_other_transformers(name, residual, other):
    model = ZOO[name].make()
    assert not prepared("gpt2", model)
    assert_normal(model.get_parameter(residual), 0.02 / math.sqrt(6))
    assert_normal(model.get_parameter(other), 0.02)


@pytest.mark.parametrize(
    ("name", "patches"),
    [("vit_tiny", "patch_embed"), ("vision_transformer", "conv_proj"), ("hf_vit", "projection")],
)
def test_vit(name, patches):
    model = ZOO[name].make()
    assert [patches in path for path in prepared("vit", model)] == [True, True]
    if name != "vision_transformer":  # torchvision has a recipe of its own
        skip = ("patch_embed", "cls_token", "vit.embeddings.patch")
        assert_alike(model, ZOO[name].make(), skip)


def test_lstm():
    model = ZOO["lstm"].make()
    assert prepared("lstm", model) == ["embed.weight", "out.weight", "out.bias"]
    for layer in model.layers:
        for gate in layer.weight_hh_l0.chunk(4):
            assert_orthogonal(gate)
        assert layer.weight_ih_l0.abs().max().item() == pytest.approx(math.sqrt(6 / 64), rel=0.01)
        assert (layer.bias_ih_l0 + layer.bias_hh_l0).tolist() == [0] * 32 + [1] * 32 + [0] * 64


def test_a_preset_runs_before_verify_and_takes_overrides():
    recipe = {"model": {"_target_": "tests.zoo.build", "name": "gpt2"}, "stages": {"verify": {}}}
    overrides = ["stage=gpt2", "stages.init.rules.weights.std=0.04"]
    result = trainprep.prepare(recipe, inputs=ZOO["gpt2"].batch(), overrides=overrides)
    assert [stage["name"] for stage in result.manifest["stages"]] == ["build", "init", "verify"]
    assert_normal(result.model.transformer.h[0].mlp.c_proj.weight, 0.04 / math.sqrt(6))
