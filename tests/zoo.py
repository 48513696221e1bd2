"""Real architectures with random weights and tiny sizes, each as its library constructs it.

Dropout and drop-path are on. `ZOO[name].batch()` is the example batch; `batch(1)` has another
batch size and length, and padding where the model takes a mask.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F


@dataclass(frozen=True)
class Entry:
    make: Callable[[], nn.Module]
    make_batch: Callable[[int], dict]
    feed: str
    #: Each is one value of `fetch`; None is the model's own output.
    fetches: tuple

    def batch(self, variant=0):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(100 + variant)
            return self.make_batch(variant)


def build(name):
    """The zoo's models as a `_target_`: `{_target_: tests.zoo.build, name: resnet18}`."""
    return ZOO[name].make()


def vision(name, **options):
    def make():
        import torchvision

        return torchvision.models.get_model(name, **options)

    return make


def small_vit():
    from torchvision.models import VisionTransformer

    return VisionTransformer(
        32, 8, 3, 4, 32, 64, dropout=0.1, attention_dropout=0.1, num_classes=10
    )


def timm_model(name, **options):
    def make():
        import timm

        return timm.create_model(name, num_classes=10, drop_rate=0.1, drop_path_rate=0.2, **options)

    return make


def hub(cls, config, **options):
    def make():
        import transformers

        return getattr(transformers, cls)(getattr(transformers, config)(**options))

    return make


class StackedLSTM(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(100, 32, padding_idx=0)
        self.layers = nn.ModuleList(nn.LSTM(32, 32, batch_first=True) for _ in range(3))
        self.out = nn.Linear(32, 100)

    def forward(self, input_ids):
        x = self.embed(input_ids)
        for layer in self.layers:
            x = F.dropout(layer(x)[0], 0.2, self.training)
        return self.out(x)


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 3)


def images(size=64, other=96, key="x"):
    return lambda v: {key: torch.randn(3, 3, other, other) if v else torch.randn(4, 3, size, size)}


def detection(variant):
    count, size = (3, 96) if variant else (2, 64)
    target = {"boxes": torch.tensor([[4.0, 6.0, 40.0, 50.0]]), "labels": torch.tensor([1])}
    return {
        "images": [torch.rand(3, size, size) for _ in range(count)],
        "targets": [{k: v.clone() for k, v in target.items()} for _ in range(count)],
    }


def ids(variant):
    return torch.randint(3, 100, (3, 17) if variant else (4, 12))


def tokens(variant):
    mask = torch.ones_like(ids(variant))
    if variant:
        mask[0, -5:] = 0
    return {"input_ids": ids(variant), "attention_mask": mask}


def translation(variant):
    return {**tokens(variant), "decoder_input_ids": ids(variant)[:, :-3]}


def speech(variant):
    decoder = ids(variant)
    return {"input_features": torch.randn(len(decoder), 16, 40), "decoder_input_ids": decoder}


def padded(variant):
    mask = torch.zeros_like(ids(variant), dtype=torch.bool)
    mask[variant, -2 - 3 * variant :] = True
    return {"src": torch.randn(*mask.shape, 32), "src_key_padding_mask": mask}


def blocks(stem):
    return f"{stem}.0", (f"{stem}.1",)


WIDE = {
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "intermediate_size": 64,
}
TEXT = {"vocab_size": 100, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LLAMA = {**WIDE, **TEXT, "num_key_value_heads": 2, "attention_dropout": 0.1}
WHISPER = {
    **TEXT,
    **{f"{side}_layers": 3 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 4 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 64 for side in ("encoder", "decoder")},
    "d_model": 32,
    "num_mel_bins": 16,
    "max_source_positions": 20,
    "max_target_positions": 32,
    "decoder_start_token_id": 1,
    "dropout": 0.1,
}

ZOO = {
    "resnet18": Entry(
        vision("resnet18", num_classes=10),
        images(),
        "layer1",
        ("layer3.0", "layer2.0.downsample", ["bn1", "layer1"]),
    ),
    "googlenet": Entry(
        vision("googlenet", num_classes=10, aux_logits=True, init_weights=True),
        images(),
        "inception3b",
        ("inception4e",),
    ),
    "mobilenet_v3_small": Entry(
        vision("mobilenet_v3_small", num_classes=10), images(), "features.2", ("features.6",)
    ),
    "efficientnet_b0": Entry(
        vision("efficientnet_b0", num_classes=10), images(), "features.2", ("features.4",)
    ),
    "swin_t": Entry(vision("swin_t", num_classes=10), images(), "features.1", ("features.3",)),
    "vision_transformer": Entry(
        small_vit,
        images(32, 32),
        "encoder.layers.encoder_layer_0",
        ("encoder.layers.encoder_layer_1",),
    ),
    "deeplabv3": Entry(
        vision("deeplabv3_mobilenet_v3_large", num_classes=5, aux_loss=True, weights_backbone=None),
        images(),
        "backbone.3",
        ("backbone.8", "aux_classifier", None),
    ),
    "fasterrcnn": Entry(
        vision(
            "fasterrcnn_mobilenet_v3_large_320_fpn",
            num_classes=5,
            weights_backbone=None,
            min_size=96,
            max_size=128,
        ),
        detection,
        "backbone.body.3",
        ("backbone.body.8", "rpn.head.bbox_pred:0"),
    ),
    "convnext_atto": Entry(
        timm_model("convnext_atto"), images(), "stages.0", ("stages.2.blocks.1",)
    ),
    "vit_tiny": Entry(
        timm_model("vit_tiny_patch16_224", depth=3, img_size=64), images(64, 64), *blocks("blocks")
    ),
    "eva02_tiny": Entry(
        timm_model("eva02_tiny_patch14_224", depth=3, img_size=56),
        images(56, 56),
        *blocks("blocks"),
    ),
    "levit_128s": Entry(
        timm_model("levit_128s", img_size=64), images(64, 64), "stages.0", ("stages.1.blocks.1",)
    ),
    "mobilevit_xxs": Entry(timm_model("mobilevit_xxs"), images(), "stages.1", ("stages.2",)),
    "regnety_002": Entry(timm_model("regnety_002"), images(), "s1", ("s3.b2",)),
    "bert": Entry(
        hub("BertForMaskedLM", "BertConfig", **WIDE, **TEXT), tokens, *blocks("bert.encoder.layer")
    ),
    "distilbert": Entry(
        hub(
            "DistilBertForMaskedLM",
            "DistilBertConfig",
            dim=32,
            n_layers=3,
            n_heads=4,
            hidden_dim=64,
            **TEXT,
        ),
        tokens,
        *blocks("distilbert.transformer.layer"),
    ),
    "gpt2": Entry(
        hub(
            "GPT2LMHeadModel", "GPT2Config", n_embd=32, n_layer=3, n_head=4, n_positions=64, **TEXT
        ),
        tokens,
        *blocks("transformer.h"),
    ),
    "llama": Entry(
        hub("LlamaForCausalLM", "LlamaConfig", **LLAMA),
        tokens,
        "model.layers.0",
        ("model.layers.1", "model.layers.1.mlp.up_proj"),
    ),
    "mixtral": Entry(
        hub("MixtralForCausalLM", "MixtralConfig", num_local_experts=4, **LLAMA),
        tokens,
        *blocks("model.layers"),
    ),
    "hf_vit": Entry(
        hub(
            "ViTForImageClassification",
            "ViTConfig",
            image_size=32,
            patch_size=8,
            hidden_dropout_prob=0.1,
            **WIDE,
        ),
        images(32, 32, "pixel_values"),
        *blocks("vit.layers"),
    ),
    "t5": Entry(
        hub(
            "T5ForConditionalGeneration",
            "T5Config",
            d_model=32,
            d_kv=8,
            d_ff=64,
            num_layers=3,
            num_heads=4,
            decoder_start_token_id=0,
            **TEXT,
        ),
        translation,
        *blocks("decoder.block"),
    ),
    "whisper": Entry(
        hub("WhisperForConditionalGeneration", "WhisperConfig", **WHISPER),
        speech,
        *blocks("model.decoder.layers"),
    ),
    "lstm": Entry(StackedLSTM, lambda variant: {"input_ids": ids(variant)}, *blocks("layers")),
    "transformer_encoder": Entry(encoder, padded, *blocks("layers")),
}
