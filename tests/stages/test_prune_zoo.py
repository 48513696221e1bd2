"""Cuts of real architectures, judged against hooks on an untouched copy."""

import functools

import pytest
import torch

import trainprep
from tests.cuts import awake, judge
from tests.zoo import (
    LLAMA,
    TEXT,
    WIDE,
    ZOO,
    Entry,
    blocks,
    hub,
    images,
    timm_model,
    tokens,
    translation,
    vision,
)

pytestmark = pytest.mark.slow

SEQ2SEQ = {
    **TEXT,
    **{f"{side}_layers": 3 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 4 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 64 for side in ("encoder", "decoder")},
    "d_model": 32,
}
CONVS = {"conv_dim": (8, 8), "conv_stride": (4, 4), "conv_kernel": (8, 4)}
CLIP = {
    "text_config": {**WIDE, **TEXT},
    "vision_config": {**WIDE, "image_size": 32, "patch_size": 8},
}


def densenet():
    from torchvision.models import DenseNet

    return DenseNet(8, (2, 2, 2), 16, drop_rate=0.1)


def audio(variant):
    return {"input_values": torch.randn((3, 900) if variant else (2, 640))}


def captioned(variant):
    return {**tokens(variant), **images(32, 32, "pixel_values")(variant)}


def sequences(variant):
    return {"src": torch.randn(7 + variant, 3, 16), "tgt": torch.randn(5 + variant, 3, 16)}


OTHERS = {
    "densenet": Entry(
        densenet,
        images(),
        "features.denseblock1.denselayer1",
        ("features.denseblock2",),
    ),
    "shufflenet": Entry(vision("shufflenet_v2_x0_5"), images(), "stage2.1", ("stage3.0.branch2",)),
    "xcit": Entry(
        timm_model("xcit_nano_12_p16_224", depth=3), images(), "blocks.0", ("blocks.1.attn",)
    ),
    "pvt": Entry(timm_model("pvt_v2_b0"), images(), "stages.0", ("stages.2.blocks.0",)),
    "albert": Entry(
        hub("AlbertModel", "AlbertConfig", embedding_size=16, **WIDE, **TEXT),
        tokens,
        "embeddings",
        ("encoder.albert_layer_groups.0:1",),
    ),
    "bart": Entry(
        hub("BartForConditionalGeneration", "BartConfig", **SEQ2SEQ),
        translation,
        "model.encoder.layers.1",
        ("model.decoder.layers.1",),
    ),
    "deberta": Entry(
        hub("DebertaV2Model", "DebertaV2Config", relative_attention=True, **WIDE, **TEXT),
        tokens,
        *blocks("encoder.layer"),
    ),
    "gemma": Entry(
        hub("Gemma3ForCausalLM", "Gemma3TextConfig", head_dim=8, sliding_window=4, **LLAMA),
        tokens,
        *blocks("model.layers"),
    ),
    "mamba": Entry(
        hub("MambaForCausalLM", "MambaConfig", hidden_size=32, num_hidden_layers=3, **TEXT),
        lambda variant: {"input_ids": tokens(variant)["input_ids"]},
        *blocks("backbone.layers"),
    ),
    "qwen_moe": Entry(
        hub(
            "Qwen2MoeForCausalLM",
            "Qwen2MoeConfig",
            num_experts=6,
            moe_intermediate_size=16,
            shared_expert_intermediate_size=16,
            experts_implementation="eager",
            **LLAMA,
        ),
        tokens,
        "model.layers.1",
        ("model.layers.2",),
    ),
    "wav2vec2": Entry(
        hub("Wav2Vec2Model", "Wav2Vec2Config", layerdrop=0.0, mask_time_length=2, **WIDE, **CONVS),
        audio,
        *blocks("encoder.layers"),
    ),
    "clip": Entry(
        hub("CLIPModel", "CLIPConfig", **CLIP),
        captioned,
        "text_model.encoder.layers.0",
        ("text_projection",),
    ),
    "segformer": Entry(
        hub(
            "SegformerForSemanticSegmentation",
            "SegformerConfig",
            hidden_sizes=[8, 16, 20, 32],
            depths=[1, 1, 1, 1],
            decoder_hidden_size=16,
        ),
        images(key="pixel_values"),
        "decode_head.linear_fuse",
        ("decode_head.activation",),
    ),
    "transformer": Entry(
        lambda: torch.nn.Transformer(16, 2, 2, 2, 32),
        sequences,
        "encoder",
        ("decoder.layers.0.multihead_attn",),
    ),
}
MODELS = ZOO | OTHERS


@functools.lru_cache(maxsize=1)
def original(name):
    torch.manual_seed(0)
    return awake(MODELS[name].make())


def cases(models):
    for name, entry in models.items():
        yield from ((name, fetch, None) for fetch in entry.fetches)
        yield name, entry.fetches[0], entry.feed


@pytest.mark.parametrize(("name", "fetch", "feed"), list(cases(MODELS)), ids=str)
def test_a_cut_agrees_with_hooks(name, fetch, feed):
    entry = MODELS[name]
    model, record = judge(original(name), [entry.batch(), entry.batch(1)], fetch, feed)
    details = record["details"]
    assert details["parameters"]["after"] == sum(p.numel() for p in model.parameters())
    assert fetch is None or details["parameters"]["after"] < details["parameters"]["before"]
    assert details["no_gradient"] == [
        n for n, p in model.named_parameters() if p.grad is None and p.requires_grad
    ]
    if feed and name in ZOO and name != "t5":  # T5's first block also makes the position bias
        assert not list(model.get_submodule(feed).parameters())


@pytest.mark.parametrize(
    "name", ["resnet18", "googlenet", "llama", "t5", "lstm", "mixtral", "fasterrcnn"]
)
@pytest.mark.parametrize("fed", [False, True])
def test_a_plan_without_weights_lists_the_same_changes(name, fed):
    entry = ZOO[name]
    recipe = {
        "model": {"_target_": "tests.zoo.build", "name": name},
        "stages": {"prune": {"fetch": entry.fetches[0], "feed": entry.feed if fed else None}},
    }
    real, dry = (
        trainprep.prepare(recipe | {"mode": mode}, inputs=entry.batch()).manifest["stages"][-1]
        for mode in ("prep", "plan")
    )
    assert "unknown" in dry if name == "fasterrcnn" else dry["changes"] == real["changes"]
