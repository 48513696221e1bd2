"""The held-out loss of SmolLM2-135M after each way to shrink it, with no training after.

The text is the language reference that ships with Python as `pydoc_data` (copyright the Python
Software Foundation). Stages rank by rows from its first half, and the loss is on its second half.
"""

import copy
import functools
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

import trainprep
from benchmarks._harness import Row

NAME = "HuggingFaceTB/SmolLM2-135M"
LENGTH, BATCH = 128, 4
#: The stages rank by their default of 8 batches.
RANKED_ROWS, HELD_OUT_ROWS = 8 * BATCH, 64


def blocks(by: str) -> dict[str, Any]:
    return {"prune": {"remove": {"path": "model.layers.*", "count": 6, "by": by}}}


def mlps(by: str) -> dict[str, Any]:
    return {"narrow": {"rules": {"mlps": {"path": "**.mlp", "keep": 0.75, "by": by}}}}


def zeros(by: str) -> dict[str, Any]:
    rule = {"type": "linear", "exclude": "lm_head", "amount": 0.5, "by": by}
    return {"sparsify": {"rules": {"all": rule}}}


WAYS = [
    ("6 of 30 blocks, by influence", blocks("influence"), 0.9),
    ("6 neighbouring blocks, by span", blocks("span"), None),
    ("the last 6 blocks", blocks("last"), None),
    ("a quarter of the MLPs, by activation", mlps("activation"), 0.6),
    ("a quarter of the MLPs, by magnitude", mlps("magnitude"), None),
    ("half of the weights, by wanda", zeros("wanda"), None),
    ("half of the weights, by magnitude", zeros("magnitude"), None),
]


@functools.cache
def halves() -> list[torch.Tensor]:
    """Of each half of the text, rows at even distances."""
    from transformers import AutoTokenizer

    text = "\n".join(" ".join(topic.split()) for topic in dict.fromkeys(topics.values()))
    ids = torch.tensor(AutoTokenizer.from_pretrained(NAME)(text, verbose=False)["input_ids"])
    rows = ids.unfold(0, LENGTH, LENGTH)
    counts = zip(rows.chunk(2), (RANKED_ROWS, HELD_OUT_ROWS), strict=True)
    return [half[:: len(half) // count][:count] for half, count in counts]


def calibration() -> DataLoader:
    return DataLoader([{"input_ids": row} for row in halves()[0]], batch_size=BATCH)


@torch.no_grad()
def held_out_losses(model: nn.Module) -> torch.Tensor:
    """One for each row."""
    return torch.stack([model.eval()(row, labels=row).loss for row in halves()[1].split(1)])


def run() -> Iterator[Row]:
    from transformers import AutoModelForCausalLM

    whole = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    before = held_out_losses(whole)
    for name, stages, bound in WAYS:
        recipe = {"seed": 0, "data": {"_target_": f"{__name__}.calibration"}, "stages": stages}
        after = held_out_losses(trainprep.prepare(recipe, copy.deepcopy(whole)).model)
        rises = after - before
        error = rises.std() / len(rises) ** 0.5
        detail = f"{before.mean():.2f} -> {after.mean():.2f}, standard error {error:.2f}"
        yield Row(f"rise of the loss without {name}", rises.mean().item(), bound, detail=detail)
