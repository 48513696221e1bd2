"""Init on real architectures."""

import math
import re

import pytest
import torch
from scipy import stats
from torch import nn

import trainprep
from tests.helpers import record
from tests.stages.init_helpers import assert_follows, assert_normal, differing, run, snapshot
from tests.zoo import ZOO

pytestmark = pytest.mark.slow

#: For each model, the activation after the weights whose path has a match. The first match counts.
MOBILE = {r"fc1": "relu", r"fc2": "hardsigmoid"}
CONSUMERS = {
    "resnet18": {"conv|downsample": "relu", "fc": "linear"},
    "googlenet": {r"conv\.|fc1": "relu", "fc": "linear"},
    "mobilenet_v3_small": {**MOBILE, r"features\.0|classifier\.0": "hardswish", r"k\.3": "linear"},
    "efficientnet_b0": {r"fc1|block\.0": "silu", "fc2": "sigmoid", r"block\.3": "linear"},
    "swin_t": {r"mlp\.0": "gelu", "": "linear"},
    "vision_transformer": {r"mlp\.0": "gelu", "": "linear"},
    "deeplabv3": {**MOBILE, r"classifier\.4": "linear", "classifier": "relu"},
    "fasterrcnn": {**MOBILE, r"fc[67]|head\.conv": "relu", "fpn|bbox_pred": "linear"},
    "convnext_atto": {"fc1": "gelu", "": "linear"},
    "vit_tiny": {"fc1": "gelu", "": "linear"},
    "eva02_tiny": {"fc1": "silu", "": "linear"},
    "levit_128s": {"ln1|conv[123]": "hardswish", "": "linear"},
    "mobilevit_xxs": {"conv3_1x1|conv_1x1|attn|fc2|head": "linear", "": "silu"},
    "regnety_002": {"fc2": "sigmoid", "head": "linear", "": "relu"},
    "bert": {r"intermediate|transform\.": "gelu", "": "linear"},
    "distilbert": {"lin1|vocab_transform": "gelu", "": "linear"},
    "gpt2": {"c_fc": "gelu", "": "linear"},
    "llama": {"gate_proj": "silu", "": "linear"},
    "mixtral": {"gate_up_proj": "silu", "": "linear"},
    "hf_vit": {"fc1": "gelu", "": "linear"},
    "t5": {r"\.wi\.": "relu", "": "linear"},
    "whisper": {"fc1|conv": "gelu", "": "linear"},
    "lstm": {"": "linear"},
    "transformer_encoder": {"linear1": "relu", "": "linear"},
}
GAINS = {"relu": math.sqrt(2), "gelu": 1.5335, "silu": 1.6765, "hardswish": 1.7367}
AUTO = {"scheme": "kaiming_normal", "activation": "auto", "bias": 0.5}


def weights_with_fans(model):
    """Each weight outside the norms, without padding rows, and its fans by its layer's sizes."""
    seen = set()
    for prefix, layer in model.named_modules():
        for name, weight in layer.named_parameters(prefix, recurse=False):
            if id(weight) not in seen and (fans := fans_of(layer, name)):
                seen.add(id(weight))
                padded = getattr(layer, "padding_idx", None) == 0
                assert not (padded and weight[0].any())
                yield name, weight[padded:], *fans


def fans_of(layer, name):
    if name.endswith("weight") and isinstance(layer, nn.Conv1d | nn.Conv2d):
        kernel = math.prod(layer.kernel_size) / layer.groups
        return layer.in_channels * kernel, layer.out_channels * kernel
    if name.endswith("in_proj_weight"):
        return layer.embed_dim, layer.embed_dim
    if "weight_" in name:
        return layer.input_size, layer.hidden_size
    if type(layer).__name__ == "MixtralExperts":
        wide, narrow = layer.intermediate_dim, layer.hidden_dim
        return (wide, narrow) if "down" in name else (narrow, 2 * wide)
    if not name.endswith("weight") or layer.weight.ndim < 2:
        return None
    return (layer.nx, layer.nf) if hasattr(layer, "nf") else layer.weight.shape[::-1]


@pytest.mark.parametrize("name", ZOO)
def test_distributions_activations_and_the_dry_plan(name):
    recipe = {
        "seed": 0,
        "model": {"_target_": "tests.zoo.build", "name": name},
        "stages": {"init": {"rules": {"all": AUTO}}},
    }
    result = trainprep.prepare(recipe, inputs=ZOO[name].batch())
    model, stage = result.model, record(result.manifest, "init")
    frozen = [path for path, each in model.named_parameters() if not each.requires_grad]
    expected = [("frozen", frozen)] if frozen else []  # Whisper's table of sinusoids
    assert [(each["check"], each.get("paths")) for each in stage["findings"]] == expected
    chosen = {c["path"]: c["activation"] for c in stage["changes"] if "activation" in c}
    for pattern in CONSUMERS[name]:
        assert any(re.search(pattern, path) for path in chosen), pattern
    for path, weight, fan_in, _ in weights_with_fans(model):
        activation = chosen.pop(path)
        expected = (a for pattern, a in CONSUMERS[name].items() if re.search(pattern, path))
        assert activation == next(expected, activation), path
        assert_normal(weight, GAINS.get(activation, 1) / math.sqrt(fan_in), path)
    assert not chosen

    planned = trainprep.prepare({**recipe, "mode": "plan"}, inputs=ZOO[name].batch())
    dry = record(planned.manifest, "init")
    assert ("unknown" in dry) == (name == "fasterrcnn")
    for guess, change in zip(dry["changes"], stage["changes"], strict=True):
        assert guess == change or ("unknown" in dry and guess["activation"] == "unknown")
    assert dry["details"] == stage["details"]

    before = snapshot(model)
    run(model, all={"scheme": "xavier_uniform"})
    for path, weight, fan_in, fan_out in weights_with_fans(model):
        bound = math.sqrt(6 / (fan_in + fan_out))
        assert_follows(weight, stats.uniform(-bound, 2 * bound), path)
    parameters = set(differing(model, before)) & dict(model.named_parameters()).keys()
    assert parameters == {path for path, *_ in weights_with_fans(model)}


def test_zero_init_residual_is_noticed_while_fills_are_postponed():
    recipe = {
        "model": {"_target_": "torchvision.models.resnet18", "zero_init_residual": True},
        "stages": {"init": {"rules": {"norms": {"type": "norm", "scheme": "ones"}}}},
    }
    (found,) = record(trainprep.prepare(recipe).manifest, "init")["findings"]
    assert found["paths"] == [f"layer{i}.{j}.bn2.weight" for i in range(1, 5) for j in range(2)]


def test_frozen_batchnorm_keeps_its_weights_in_buffers():
    from torchvision.ops import FrozenBatchNorm2d

    layer = FrozenBatchNorm2d(3)
    run(layer, norms={"type": "batchnorm", "scheme": "constant", "value": 2, "bias": 3})
    torch.testing.assert_close(layer(torch.ones(1, 3, 1, 1)), torch.full((1, 3, 1, 1), 5.0))
