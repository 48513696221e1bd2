"""What the tests of narrow share."""

import copy

import torch

import trainprep
from tests.helpers import record

ALL = ["inner", "heads", "stream"]


def narrow(model, inputs, options=None, *, optimizer=None, **rule):
    """Narrow `model` in place by one rule, and return the stage's record."""
    stage = {"rules": {"all": {"keep": 0.75, **rule}}, **(options or {})}
    recipe = {"seed": 0, "stages": {"narrow": stage}}
    return record(trainprep.prepare(recipe, model, inputs, optimizer=optimizer).manifest, "narrow")


def zeroed(model, changes):
    """A copy with zeros in the parameters' slices that `changes` drop."""
    model = copy.deepcopy(model)
    parameters = dict(model.named_parameters())
    for change in changes:
        if (tensor := parameters.get(change["path"])) is not None:
            gone = sorted(set(range(tensor.shape[change["axis"]])) - set(change["kept"]))
            tensor.data.index_fill_(change["axis"], torch.tensor(gone), 0)
    return model


def count(model):
    return sum(parameter.numel() for parameter in model.parameters())


def warnings_of(record):
    return {found["check"]: found["message"] for found in record["findings"]}
