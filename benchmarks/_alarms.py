"""The census's columns on what verify says: nothing false, and a real fault before all else."""

import copy
import math
import random

import torch
from torch import nn

import trainprep
from benchmarks._plain_run import plain_run
from benchmarks._subject import Skip, tensors


def findings(model, batch):
    recipe = {"seed": 0, "stages": {"verify": {"on_fail": "warn"}}}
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
    choose = random.Random(f"{subject.name} {seed}").choice
    model = copy.deepcopy(subject.original).train()
    if not (paths := _hidden_layers(subject)):
        raise Skip
    layer = model.get_submodule(path := choose(paths))
    kind = choose([kind for kind in FAULTS if "bias" not in kind or layer.bias is not None])
    with torch.no_grad():
        FAULTS[kind](layer)
    found = findings(model, subject.batch)
    assert found, f"{kind} in {path}: no finding"
    assert _names(found[0], model, layer), f"{kind} in {path}: {_told(found[0])}"


def _names(finding, model, layer):
    """A dead or saturated activation has a path of its own, and names the layer as its cause."""
    paths = {path for path, each in model.named_modules(remove_duplicate=False) if each is layer}
    return finding["path"] in paths or not paths.isdisjoint(
        finding["cause"].replace(";", " ").split()
    )


def _hidden_layers(subject):
    """The linear layers and convolutions with random weights that train, and that feed another."""
    plain, fed = plain_run(subject), []
    layers = {
        path: layer
        for path, layer in plain.model.named_modules()
        if isinstance(layer, (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d))
        and isinstance(layer.weight, nn.Parameter)
        and len(layer.weight) > 1
        and layer.weight.std() > 0
    }
    hooks = [
        layer.register_forward_pre_hook(
            lambda _, args: fed.extend(t.grad_fn for t in tensors(args))
        )
        for layer in layers.values()
    ]
    plain.step()
    for hook in hooks:
        hook.remove()
    feeding = _leaves(fed)
    return [
        path
        for path, layer in layers.items()
        if path in plain.called and f"{path}.weight" in plain.moved and layer.weight in feeding
    ]


def _leaves(steps):
    """The parameters behind these steps of a backward graph."""
    seen = set()
    while steps:
        if (step := steps.pop()) is not None and step not in seen:
            seen.add(step)
            steps += [earlier for earlier, _ in step.next_functions]
    return {step.variable for step in seen if hasattr(step, "variable")}
