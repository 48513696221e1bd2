"""The losses of 20 steps under `trainer=fsdp`, against one process with the same global batch."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import yaml

from benchmarks._harness import Row

STEPS, GLOBAL_BATCH, TOLERANCE = 20, 16, 1e-5
RECIPE = {
    "defaults": [{"model": "llama_tiny"}, {"data": "tokens"}, {"task": "causal_lm"}, "_self_"],
    "mode": "fit",
    "stages": {"init": {"rules": {"all": {"type": "linear", "scheme": "normal", "std": 0.02}}}},
    "optimizer": {"name": "adamw", "lr": 3e-3},
    "trainer": {
        "max_steps": STEPS,
        "gradient_clip_val": 1.0,
        "limit_val_batches": 0,
        "callbacks": [{"_target_": "benchmarks.shard_training.Losses"}],
    },
}


class Losses(pl.Callback):
    """Writes each step's loss, as the mean over the ranks, to `losses.json`."""

    def __init__(self) -> None:
        self.losses: list[float] = []

    def on_train_batch_end(self, trainer: pl.Trainer, module: Any, outputs: Any, *_: Any) -> None:
        self.losses.append(float(trainer.strategy.reduce(outputs["loss"].clone())))

    def on_train_end(self, trainer: pl.Trainer, module: Any) -> None:
        if trainer.is_global_zero:
            Path(trainer.default_root_dir, "losses.json").write_text(json.dumps(self.losses))


def losses(folder: Path, ranks: int) -> list[float]:
    out = folder / str(ranks)
    words = [folder / "recipe.yaml", f"batch.size={GLOBAL_BATCH // ranks}", f"hydra.run.dir={out}"]
    if ranks > 1:
        words += ["trainer=fsdp", "trainer.accelerator=cpu", f"trainer.devices={ranks}"]
    root = Path(__file__).parent.parent
    options: dict[str, Any] = {"cwd": root, "env": {**os.environ, "OMP_NUM_THREADS": "1"}}
    command = [sys.executable, "-m", "trainprep", *words]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **options)
    return json.loads((out / "losses.json").read_text())


def run() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name:
        (Path(name) / "recipe.yaml").write_text(yaml.safe_dump(RECIPE))
        one, two = losses(Path(name), 1), losses(Path(name), 2)
    worst = max(abs(a - b) for a, b in zip(one, two, strict=True))
    detail = f"at most {worst:.1e} apart, as the loss falls from {one[0]:.3f} to {one[-1]:.3f}"
    work = f"{len(one)} steps on 2 ranks: difference to one process / {TOLERANCE:g}"
    yield Row(work, worst / TOLERANCE, at_most=1, detail=detail)
