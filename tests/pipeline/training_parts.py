"""Models, data and stages that the training and sweep tests name as `_target_`s."""

import csv
import json
import os
import signal
import sys
from collections import OrderedDict

import torch
import yaml
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import trainprep
from tests.helpers import command
from trainprep._cli import main

HERE = "tests.pipeline.training_parts"


def net(outputs=3, dropout=0.0):
    layers = OrderedDict(
        stem=nn.Linear(4, 16),
        norm=nn.BatchNorm1d(16),
        act=nn.ReLU(),
        drop=nn.Dropout(dropout),
        fc=nn.Linear(16, outputs),
    )
    return nn.Sequential(layers)


class Wrapped(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.inner, self.form = net(), form

    def forward(self, x):
        logits = self.inner(x)
        return {
            "tuple": (logits, x),
            "loss first": (logits.sum(), logits),
            "dict": {"hidden": x, "logits": logits},
            "named": {"hidden": x, "scores": logits},
        }[self.form]


class Backwards(nn.Module):
    """Registers its layers against the order in which they run."""

    def __init__(self):
        super().__init__()
        self.fc, self.middle, self.stem = nn.Linear(8, 3), nn.Linear(8, 8), nn.Linear(4, 8)

    def forward(self, x):
        return self.fc(self.middle(self.stem(x).tanh()).tanh())


def points(samples=96, values=False, width=4):
    x = torch.randn(samples, width, generator=torch.Generator().manual_seed(0))
    return TensorDataset(x, x[:, 0] - x[:, 1] if values else x[:, :3].argmax(1))


def records():
    return [{"id": "a", "point": x, "answer": y} for x, y in points()]


def record_loader():
    return DataLoader(records(), batch_size=16)


def own_order(workers=0):
    generator = torch.Generator().manual_seed(7)
    options = {"num_workers": workers, "persistent_workers": bool(workers)}
    return DataLoader(points(), batch_size=16, shuffle=True, generator=generator, **options)


def one_shot():
    yield from DataLoader(points(), batch_size=16)


def ending(how="well"):
    """A model whose construction may end the job."""
    if how == "raise":
        raise ValueError("[bold]=no[/bold]")
    if how == "exit":
        sys.exit(0)
    if how == "vanish":
        os._exit(0)
    if how == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "worker":  # the launcher's worker, whose fork this job is
        os.kill(os.getppid(), signal.SIGKILL)
        signal.pause()
    return net()


_calls = []


def leaky():
    """A model that shows, and leaves behind, all sorts of process-wide state."""
    _calls.append(None)
    model = net(outputs=2 + len(_calls) + len(os.environ.get("LEAKED", "")))
    os.environ["LEAKED"] = "yes"
    torch.set_default_dtype(torch.float64)
    return model


class Score(trainprep.Stage):
    effect = "check"

    def __init__(self, value=0.0, spread=0.0, label=""):
        self.value, self.spread, self.label = value, spread, label

    def plan(self, model, context):
        if self.value == 13 and context.seed == 1:
            return {"findings": [trainprep.finding("luck", "error", "fc", "unlucky")]}
        return {"metrics": {"score": float(self.value) + self.spread * context.seed}}


FIT = {
    "mode": "fit",
    "model": {"_target_": f"{HERE}.net"},
    "data": {"_target_": f"{HERE}.points"},
    "task": "classification",
    "optimizer": {"lr": 0.05},
    "trainer": {"max_epochs": 2},
}
SPLITS = {"_target_": "trainprep.data.Splits", "train": FIT["data"], "val": FIT["data"]}


class Result:
    """The command, called on a recipe given as a dict: in this process, or `apart` from it."""

    def __init__(self, folder, recipe, *arguments, apart=False):
        self.directory = folder / f"run{len(list(folder.glob('run*.yaml')))}"
        file = self.directory.with_suffix(".yaml")
        file.write_text(yaml.safe_dump(recipe, sort_keys=False))
        places = [f"hydra.{kind}.dir={self.directory}" for kind in ("run", "sweep")]
        if apart:
            done = command(file, *arguments, *places, cwd=folder)
            self.status, self.output, self.errors = done.returncode, done.stdout, done.stderr
        else:
            self.status = main([str(file), *arguments, *places])

    def job(self, number=""):
        return json.loads((self.directory / str(number) / "manifest.json").read_text())

    def weights(self, number=""):
        return load_file(self.directory / str(number) / "model.safetensors")

    @property
    def metrics(self):
        assert self.status == 0, self.job().get("error")
        return self.job()["metrics"]

    @property
    def mistake(self):
        assert self.status == 2, self.job().get("error")
        return self.job()["error"]["message"]

    def rows(self, name="summary.csv"):
        with (self.directory / name).open(newline="", encoding="utf-8") as file:
            return list(csv.DictReader(file))


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)
