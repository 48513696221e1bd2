"""Tiny pretrained models with their processors, and files to train them on."""

import csv
import random
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from PIL import Image

HERE = "tests.pipeline.data_parts"
WORDS = {"bad": ["awful", "dull"], "good": ["great", "fine"], "mixed": ["both", "uneven"]}
VOCABULARY = ["<unk>", "<pad>", "<eos>", "the", "film", "was", *chain(*WORDS.values())]


def tokenizer(pad=True):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    inner = Tokenizer(models.WordLevel({w: i for i, w in enumerate(VOCABULARY)}, "<unk>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"unk_token": "<unk>", "eos_token": "<eos>", "pad_token": "<pad>" if pad else None}
    return PreTrainedTokenizerFast(tokenizer_object=inner, **special)


def saved(folder, kind, auto, pad=True, **config):
    """The recipe's `model` for a folder with a small model and its processor."""
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    if kind == "vit":
        sizes |= {"image_size": 8, "patch_size": 4, "intermediate_size": 16}
        transformers.ViTImageProcessor(size={"height": 8, "width": 8}).save_pretrained(folder)
    else:
        sizes |= {"vocab_size": len(VOCABULARY), "max_position_embeddings": 12}
        sizes |= {"intermediate_size": 16, "bos_token_id": 2, "eos_token_id": 2}
        sizes |= {"initializer_range": 0.2}
        tokenizer(pad).save_pretrained(folder)
    torch.manual_seed(0)
    made = transformers.AutoConfig.for_model(kind, **sizes | config)
    getattr(transformers, f"AutoModel{auto}").from_config(made).save_pretrained(folder)
    target = f"transformers.AutoModel{auto}.from_pretrained"
    return {"_target_": target, "pretrained_model_name_or_path": str(folder)}


def reviews(count=90):
    draw, rows = random.Random(0), []
    for at in range(count):
        label = sorted(WORDS)[at % 3]
        words = ["the", "film", "was"][: draw.randrange(4)] + [draw.choice(WORDS[label])] * 2
        rows.append((" ".join(words), label))
    return rows


def write_csv(path, rows, header=("text", "label")):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows([header, *rows])
    return str(path)


def write_images(folder, names=("blue", "green", "red"), count=8):
    noise = np.random.default_rng(0)
    for name in names:
        (folder / name).mkdir(parents=True)
        for at in range(count):
            pixels = noise.integers(0, 60, (12, 12, 3), dtype=np.uint8)
            pixels[..., ["red", "green", "blue"].index(name)] += 190
            Image.fromarray(pixels).save(folder / name / f"{at}.png")
    return str(folder)


def hub_texts(column="text"):
    import datasets

    texts, labels = zip(*reviews(), strict=True)
    names = ["good", "mixed", "bad"]
    rows = datasets.Dataset.from_dict({column: texts, "label": list(map(names.index, labels))})
    return rows.cast_column("label", datasets.ClassLabel(names=names))


def hub_tokens():
    import datasets

    rows = hub_texts()
    rows = rows.add_column("input_ids", tokenizer()(list(rows["text"]))["input_ids"])
    return datasets.DatasetDict(train=rows, validation=rows.select(range(10)))


def hub_images(root):
    import datasets

    paths = sorted(Path(root).glob("*/*.png"))
    rows = {"image": list(map(str, paths)), "label": [path.parent.name for path in paths]}
    rows = datasets.Dataset.from_dict(rows).cast_column("image", datasets.Image())
    return rows.class_encode_column("label")


def fixed_net():
    pool = torch.nn.AdaptiveAvgPool2d(1)
    return torch.nn.Sequential(pool, torch.nn.Flatten(), torch.nn.Linear(3, 4))
