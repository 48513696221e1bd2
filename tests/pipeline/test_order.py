"""A stage that runs the forward before a later one has made the model fit the batch."""

import pytest
import torch
from torch import nn

from trainprep import RecipeError, prepare

STEM = {"_target_": "torch.nn.Conv2d", "in_channels": 1, "out_channels": 4, "kernel_size": 1}
SWAP = {"kind": "replace", "rules": {"stem": {"path": "0", "with": STEM}}}
TRACED = {
    "prune": {"fetch": "2"},
    "verify": {},
    "init": {"rules": {"all": {"type": "conv", "scheme": "lsuv"}}},
}


def run(stages):
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU(), nn.Conv2d(4, 4, 1), nn.Conv2d(4, 2, 1))
    return prepare({"seed": 0, "stages": stages}, model, torch.randn(4, 1, 8, 8))


@pytest.mark.parametrize("name", TRACED)
def test_the_advice_to_reorder_works(name):
    with pytest.raises(RecipeError, match=f"`stages.gray.before: {name}`"):
        run({name: TRACED[name], "gray": SWAP})
    assert run({name: TRACED[name], "gray": {**SWAP, "before": name}}).model[0].in_channels == 1


def test_without_a_later_swap_there_is_no_such_advice():
    with pytest.raises(RecipeError, match="failed on this batch") as caught:
        run({"prune": TRACED["prune"], "verify": {}})
    assert "reorder" not in str(caught.value)
