"""The best learning rate at three widths, with muP and with the model's own init.

It trains the Llama of examples/llama_mup.yaml on Python's language reference, as bytes.
Compare the best rates, and not the losses: muP carries over the base model's init, which is not
tuned and is small for its width.
"""

import functools
import math
import statistics
from collections.abc import Iterator
from pathlib import Path

import torch

import trainprep
from benchmarks._harness import Row
from examples.example_data import python_manual

RECIPE = Path(__file__).parents[1] / "examples/llama_mup.yaml"
WIDTHS, POWERS = (32, 96, 256), range(-10, -3)
#: Near the highest rate that trains, seeds differ by more than neighbouring rates do.
SEEDS = range(3)
STEPS, WARMUP, BATCH = 120, 12, 12


@functools.cache
def text() -> tuple[torch.Tensor, torch.Tensor]:
    """The training batches, and held-out rows."""
    rows = python_manual(32).train.tensors[0]
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    return rows[: STEPS * BATCH].view(STEPS, BATCH, -1), rows[-128:]


@functools.cache
def mean_loss(width: int, rate: float, mup: bool) -> float:
    return statistics.fmean(held_out_loss(width, rate, mup, seed) for seed in SEEDS)


def held_out_loss(width: int, rate: float, mup: bool, seed: int) -> float:
    stage = "stages.mup.coordinate_check" if mup else "stages.mup"
    overrides = [f"seed={seed}", "mode=prep", f"vars.width={width}", "stages.verify=null"]
    model = trainprep.prepare(RECIPE, overrides=[*overrides, f"{stage}=null"]).model
    groups = trainprep.mup_groups(model, torch.optim.AdamW, lr=rate) if mup else model.parameters()
    optimizer = torch.optim.AdamW(groups, rate, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / WARMUP, (STEPS - step) / (STEPS - WARMUP))
    )
    batches, held_out = text()
    for batch in batches:
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    with torch.no_grad():
        loss = model.eval()(held_out, labels=held_out).loss.item()
    return loss if math.isfinite(loss) else math.inf


def run() -> Iterator[Row]:
    torch.set_num_threads(1)
    for name, mup in (("muP", True), ("standard init", False)):
        best = []
        for width in WIDTHS:
            # At the base width, the two are the same model.
            losses = {p: mean_loss(width, 2.0**p, mup and width != WIDTHS[0]) for p in POWERS}
            best.append(min(losses, key=losses.__getitem__))
            table = "  ".join(f"2^{power}: {loss:.3f}" for power, loss in losses.items())
            yield Row(f"{name}, width {width}: log2 of the best rate", best[-1], detail=table)
        is_inside = POWERS[0] < min(best) and max(best) < POWERS[-1]
        steps = max(best) - min(best) if is_inside or not mup else math.inf
        yield Row(f"{name}: steps of the grid between the best rates", steps, 1 if mup else None)
