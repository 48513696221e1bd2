"""A training step with the default guard, against a plain one and two other tools; its memory."""

import gc
import logging
import statistics
import tempfile
import time
import tracemalloc
import warnings
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

import trainprep
from benchmarks._harness import Row
from benchmarks.verify import gpt2, loss_of, resnet50, with_debugger

#: The guard's default: one step in so many is measured.
EVERY = 50
Make = Callable[[], tuple[nn.Module, torch.Tensor]]


class Module(pl.LightningModule):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return loss_of(self.net(batch))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-5)


class Reader(pl.Callback):
    """Takes a reading after each of the given steps. It comes after the guard's callbacks."""

    def __init__(self, read: Callable[[], float], steps: range) -> None:
        self.read, self.steps, self.readings = read, steps, list[float]()

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        if trainer.global_step in self.steps:
            self.readings.append(self.read())


def fit(make: Make, guard: dict[str, Any] | None, reader: Reader, tool: str = "") -> list[float]:
    torch.manual_seed(0)
    net, example = make()
    recipe = {"seed": 0, "stages": {"guard": guard}}
    callbacks = [] if guard is None else trainprep.callbacks(recipe, root="net")
    with tempfile.TemporaryDirectory() as folder:
        trainer = pl.Trainer(
            accelerator="cpu",
            max_epochs=1,
            detect_anomaly=tool == "anomaly",
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            default_root_dir=folder,
            callbacks=[*callbacks, reader],
        )
        batches: Any = [example] * reader.steps[-1]
        module = Module(with_debugger(net) if tool == "debugger" else net)
        trainer.fit(module, DataLoader(batches, batch_size=None))
    return reader.readings


def step_seconds(make: Make, steps: int, guard: dict[str, Any] | None, tool: str) -> list[float]:
    """The time of each step after the first two, which allocate."""
    ends = fit(make, guard, Reader(time.perf_counter, range(2, steps + 3)), tool)
    return [end - start for start, end in pairwise(ends)]


def speed(name: str, make: Make, rounds: int = 2, steps: int = 3) -> Iterator[Row]:
    """Short fits take turns. The default guard is one measured step, and 49 that are not."""
    ways: dict[str, tuple[dict[str, Any] | None, str]] = {
        "plain": (None, ""),
        "unmeasured": ({}, ""),
        "measured": ({"every": 1}, ""),
        "anomaly": (None, "anomaly"),
        "debugger": (None, "debugger"),
    }
    times: dict[str, list[float]] = {way: [] for way in ways}
    for turn in range(rounds):
        for way in list(ways)[:: -1 if turn % 2 else 1]:
            times[way] += step_seconds(make, steps, *ways[way])
    plain = statistics.median(times["plain"])
    ratio = {way: statistics.median(each) / plain for way, each in times.items()}
    default = (ratio["measured"] + (EVERY - 1) * ratio["unmeasured"]) / EVERY
    detail = f"measured {ratio['measured']:.2f}, others {ratio['unmeasured']:.3f}; {plain:.2f} s"
    yield Row(f"{name}: a step with the default guard / plain", default, 1.03, detail=detail)
    yield Row(f"{name}: detect_anomaly / plain", ratio["anomaly"])
    yield Row(f"{name}: transformers' overflow debugger / plain", ratio["debugger"])


def small() -> tuple[nn.Module, torch.Tensor]:
    layers = nn.Linear(256, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Linear(256, 10)
    return nn.Sequential(*layers), torch.randn(32, 256)


def memory(steps: int = 10_000) -> Iterator[Row]:
    """Python's heap, which also holds an object for each live tensor."""

    def held() -> float:
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    fit(small, {}, Reader(held, range(1, 2)))  # imports
    tracemalloc.start()
    readings = fit(small, {}, Reader(held, range(steps // 20, steps + 1, steps // 20)))
    tracemalloc.stop()
    early, late = max(readings[:10]), max(readings[10:])
    work = f"memory in the second half of {steps:,} guarded steps / the first"
    yield Row(work, late / early, 1.1, detail=f"{late / 1024:.0f} KiB of Python's heap")


def run() -> Iterator[Row]:
    warnings.simplefilter("ignore")
    for package in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(package).setLevel(logging.ERROR)
    yield from speed("ResNet-50", resnet50)
    yield from speed("GPT-2", gpt2)
    yield from memory()
