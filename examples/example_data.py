"""Data for the example recipes. `_target_` finds this module because it lies beside them."""

from pydoc_data.topics import topics

import torch
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from trainprep.data import Splits, digits


def digit_pictures(size: int = 64) -> Splits:
    """scikit-learn's digits as RGB pictures, large enough for an ImageNet model."""

    def enlarged(part: TensorDataset) -> TensorDataset:
        pixels, labels = part.tensors
        return TensorDataset(
            F.interpolate(pixels, size, mode="bilinear").expand(-1, 3, -1, -1), labels
        )

    small = digits(flat=False)
    return Splits(enlarged(small.train), enlarged(small.val))


def python_manual(length: int = 64, tokenizer: str | None = None) -> Splits:
    """The language reference that ships with Python, as bytes or as a tokenizer's ids."""
    text = "\n".join(" ".join(topic.split()) for topic in dict.fromkeys(topics.values()))
    if tokenizer is None:
        ids = list(text.encode())
    else:
        from transformers import AutoTokenizer

        ids = AutoTokenizer.from_pretrained(tokenizer)(text, verbose=False)["input_ids"]
    rows = torch.tensor(ids[: len(ids) // length * length]).view(-1, length)
    held_out = len(rows) // 50
    return Splits(TensorDataset(rows[held_out:]), TensorDataset(rows[:held_out]))


def python_paragraphs():
    """The same reference as a table of plain text, with a row for each longer paragraph."""
    from datasets import Dataset

    paragraphs = (" ".join(p.split()) for topic in topics.values() for p in topic.split("\n\n"))
    return Dataset.from_dict({"text": [p for p in dict.fromkeys(paragraphs) if len(p) >= 200]})
