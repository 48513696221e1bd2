"""The census's columns on what verify says: nothing false, and a real fault before all else."""

import copy
import math
import random

import torch

import trainprep
from benchmarks._plain_run import plain_run
from benchmarks._subject import Skip


def findings(model, batch):
    recipe = {"seed": 0, "stages": {"verify": {"on_fail": "warn", "fixes": False}}}
    return trainprep.prepare(recipe, model, batch).manifest["stages"][-1]["findings"]


def _told(finding):
    return f"{finding['check']} at {finding['path']}: {finding['message']}"


def quiet(subject):
    """As its library constructs it, the model gets no finding that a plain run does not confirm."""
    subject.require_training()
    for finding in findings(copy.deepcopy(subject.original).train(), subject.batch):
        assert plain_run(subject).bears_out(finding), _told(finding)


def _detach(layer):
    layer.register_forward_hook(lambda module, args, output: output.detach())


FAULTS = {
    "a NaN weight": lambda layer: layer.weight[(-1,) * layer.weight.ndim].fill_(math.nan),
    "weights 100 times too large": lambda layer: layer.weight.mul_(100),
    "weights 1,000 times too small": lambda layer: layer.weight.div_(1000),
    "constant weights": lambda layer: layer.weight.fill_(layer.weight.std()),
    "a bias of -100": lambda layer: layer.bias.fill_(-100),
    "a detached output": _detach,
}


def planted_fault(subject, seed=0):
    """With one of `FAULTS` in one of its hidden layers, the first finding names that layer."""
    subject.require_training()
    choose, plain = random.Random(f"{subject.name} {seed}").choice, plain_run(subject)
    if not (paths := plain.hidden_layers):
        raise Skip
    model = copy.deepcopy(subject.original).train()
    layer = model.get_submodule(path := choose(paths))
    kind = choose([kind for kind in FAULTS if _applies(kind, layer)])
    with torch.no_grad():
        FAULTS[kind](layer)
    # A real fault that the model had before may be the worse one. A false alarm is no excuse.
    new = (each for each in findings(model, subject.batch) if not plain.bears_out(each))
    assert (first := next(new, None)), f"{kind} in {path}: no finding"
    assert _names(first, model, layer), f"{kind} in {path}: {_told(first)}"


def _applies(kind, layer):
    """Equal filters in different groups read different channels, so they do not stay equal."""
    if kind == "constant weights":
        return getattr(layer, "groups", 1) == 1
    return "bias" not in kind or layer.bias is not None


def _names(finding, model, layer):
    """A dead or saturated activation has a path of its own, and names the layer as its cause."""
    paths = {path for path, each in model.named_modules(remove_duplicate=False) if each is layer}
    words = finding["cause"].replace(";", " ").split()
    return finding["path"] in paths or not paths.isdisjoint(words)
