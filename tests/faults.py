"""Faults to plant in the zoo's models, each with the layer that verify must name first."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

import trainprep
from tests.zoo import ZOO


def verified(model, inputs, **options):
    """The record of a verify stage, whether it passed or failed."""
    try:
        manifest = trainprep.prepare(
            {"seed": 0, "stages": {"verify": options}}, model, inputs
        ).manifest
    except trainprep.CheckFailed as failure:
        manifest = failure.manifest
    return manifest["stages"][-1]


def healthy(name, seed=0):
    torch.manual_seed(seed)
    return verified(ZOO[name].make(), ZOO[name].batch(seed % 2))


def pretrained(name):
    torch.manual_seed(0)
    if name.startswith("timm/"):
        import timm

        model = timm.create_model(name.removeprefix("timm/"), pretrained=True)
        return verified(model.train(), torch.randn(4, 3, 128, 128))
    from transformers import AutoModelForCausalLM

    ids = torch.randint(0, 50257, (2, 32))
    model = AutoModelForCausalLM.from_pretrained(name).train()
    return verified(model, {"input_ids": ids, "labels": ids})


PRETRAINED = ("timm/resnet18.a1_in1k", "distilbert/distilgpt2")


def poisoned(value, tensor="weight"):
    return lambda layer: getattr(layer, tensor).view(-1)[-1:].fill_(value)


def scaled(factor, tensor="weight"):
    return lambda layer: getattr(layer, tensor).mul_(factor)


def filled(value, tensor="weight"):
    return lambda layer: getattr(layer, tensor).fill_(value)


def then(fn):
    return lambda layer: layer.register_forward_hook(lambda module, args, output: fn(output))


def gradient_times(factor):
    return then(lambda x: x.detach() + factor * (x - x.detach()))


@dataclass(frozen=True)
class Planted:
    model: str
    path: str
    plant: Callable[[nn.Module], object]
    check: str
    #: The layer to name, where the fault shows in the activation after the planted layer.
    shows_in: str | None = None
    half: bool = False

    def __str__(self):
        return f"{self.model}-{self.path}-{self.check}"

    def first_finding(self, seed=0):
        torch.manual_seed(seed)
        model = ZOO[self.model].make()
        with torch.no_grad():
            self.plant(model.get_submodule(self.path))
        backward = "gradient" in self.check
        model = model.half() if self.half else model
        options = {"batches": 1, "backward": backward, "fixes": False}
        found = verified(model, ZOO[self.model].batch(), **options)["findings"]
        return (found[0]["check"], found[0]["path"]) if found else None

    @property
    def expected(self):
        return self.check, self.shows_in or self.path


KILL, JAM, DETACH = filled(-100, "bias"), filled(30, "bias"), then(torch.Tensor.detach)
SE = "features.4.block.2"

FAULTS = [
    Planted("resnet18", "layer2.0.conv2", poisoned(math.nan), "finite"),
    Planted("resnet18", "layer3.1.bn1", poisoned(math.nan, "running_var"), "finite"),
    Planted("swin_t", "features.3.1.attn.qkv", poisoned(math.nan), "finite"),
    Planted("bert", "bert.embeddings.position_embeddings", poisoned(math.nan), "finite"),
    Planted("lstm", "layers.1", poisoned(math.nan, "weight_hh_l0"), "finite"),
    Planted("t5", "decoder.block.1.layer.2.DenseReluDense.wi", poisoned(math.inf), "finite"),
    Planted("fasterrcnn", "roi_heads.box_head.fc7", poisoned(math.inf, "bias"), "finite"),
    Planted("hf_vit", "vit.layers.1", then(torch.log), "finite"),
    Planted("gpt2", "transformer.h.1.mlp.c_fc", scaled(5e5), "finite", half=True),
    Planted("llama", "model.layers.2.self_attn.v_proj", scaled(5e5), "finite", half=True),
    Planted("vit_tiny", "blocks.1.mlp.fc1", scaled(3e5), "finite", half=True),
    Planted("resnet18", "layer3.0.conv1", scaled(100), "gain"),
    Planted("googlenet", "inception4a.branch2.1.conv", scaled(100), "gain"),
    Planted("mobilenet_v3_small", "features.10.block.1.0", scaled(100), "gain"),
    Planted("efficientnet_b0", "features.3.1.block.3.0", scaled(100), "gain"),
    Planted("convnext_atto", "stages.2.blocks.1.mlp.fc2", scaled(100), "gain"),
    Planted("eva02_tiny", "blocks.1.attn.qkv", scaled(100), "gain"),
    Planted("levit_128s", "stages.1.blocks.0.attn.qkv.linear", scaled(100), "gain"),
    Planted("distilbert", "distilbert.transformer.layer.1.ffn.lin1", scaled(100), "gain"),
    Planted("gpt2", "transformer.h.1.attn.c_proj", scaled(100), "gain"),
    Planted("gpt2", "transformer.wpe", scaled(100), "gain"),
    Planted("llama", "model.layers.1.input_layernorm", scaled(100), "gain"),
    Planted("mixtral", "model.layers.1.mlp.experts", scaled(100, "down_proj"), "gain"),
    Planted("lstm", "layers.1", scaled(100, "weight_ih_l0"), "gain"),
    Planted("transformer_encoder", "layers.1.self_attn.out_proj", scaled(100), "gain"),
    Planted("whisper", "model.decoder.layers.1.fc1", scaled(0.01), "gain"),
    Planted("llama", "model.layers.0.mlp.down_proj", scaled(1e7), "exploding"),
    Planted("lstm", "layers.0", then(lambda out: (out[0] * 1e6, out[1])), "saturated"),
    Planted("resnet18", "bn1", KILL, "dead", "relu"),
    Planted("resnet18", "layer2.1.bn2", KILL, "dead", "layer2.1.relu"),
    Planted("googlenet", "conv2.bn", KILL, "dead"),
    Planted("deeplabv3", "classifier.2", KILL, "dead", "classifier.3"),
    Planted("mobilevit_xxs", "stem.bn", KILL, "dead", "stem.bn.act"),
    Planted(
        "bert",
        "bert.encoder.layer.1.intermediate.dense",
        KILL,
        "dead",
        "bert.encoder.layer.1.intermediate.intermediate_act_fn",
    ),
    Planted("transformer_encoder", "layers.1.linear1", KILL, "dead"),
    Planted("mobilenet_v3_small", f"{SE}.fc2", JAM, "saturated", f"{SE}.scale_activation"),
    Planted("regnety_002", "s3.b2.se.fc2", JAM, "saturated", "s3.b2.se.gate"),
    Planted("lstm", "layers.2", filled(30, "bias_ih_l0"), "saturated"),
    Planted(
        "vision_transformer", "encoder.layers.encoder_layer_1.mlp.0", filled(0.02), "identical"
    ),
    Planted("regnety_002", "s2.b1.conv1.conv", filled(0.1), "identical"),
    Planted("resnet18", "layer2.0.downsample.1", DETACH, "no_gradient"),
    Planted("llama", "model.layers.1.mlp.gate_proj", DETACH, "no_gradient"),
    Planted("swin_t", "features.5.2.mlp.3", DETACH, "no_gradient"),
    Planted("distilbert", "vocab_transform", then(torch.sign), "no_gradient"),
    Planted(
        "gpt2", "transformer.h.1.mlp.c_fc", then(lambda x: (x * (x > 0)).sqrt()), "gradient_finite"
    ),
    Planted("resnet18", "layer3.0.conv1", gradient_times(1e7), "gradient_exploding"),
    Planted("bert", "cls.predictions.transform.dense", gradient_times(1e-8), "gradient_vanishing"),
]
