"""Verify with a recipe's `data` and `task`."""

from torch.utils.data import DataLoader, TensorDataset

import trainprep
from tests.helpers import findings

_LOADERS = []


def loader(*tensors, size=8):
    """A recipe's `data` for these tensors."""
    _LOADERS[:] = [DataLoader(TensorDataset(*tensors), size)]
    return {"_target_": f"{__name__}.last_loader"}


def last_loader():
    return _LOADERS[0]


def checked(network, inputs=None, **recipe):
    """Each finding of the run as (severity, check, path)."""
    recipe = {"seed": 0, "stages": {"verify": {}}, **recipe}
    try:
        manifest = trainprep.prepare(recipe, network, inputs).manifest
    except trainprep.CheckFailed as failure:
        manifest = failure.manifest
    return [(each["severity"], each["check"], each["path"]) for each in findings(manifest)]
