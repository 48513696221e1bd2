"""Freezing, `replace` and optimizer groups name the weights that a family leaves out."""

import pytest
import torch
from torch import nn

import trainprep
from tests.helpers import findings
from tests.pipeline.test_optimizer_recipe import grouped
from tests.zoo import ZOO

FREEZE = {"type": "linear", "set": {"requires_grad": False}}
SWAP = {"type": "linear", "with": "torch.nn.Linear", "from_old": ["in_features", "out_features"]}


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.randn(2, 4, 4))
        self.pos_embed = nn.Parameter(torch.randn(3, 4))

    def forward(self, x):
        return (x + self.pos_embed) @ self.up


def mixture():
    return nn.Sequential(nn.Linear(4, 4), Experts(), nn.MultiheadAttention(4, 2))


def named(model, kind, **rules):
    manifest = trainprep.prepare({"stages": {kind: {"rules": rules}}}, model).manifest
    return [p for f in findings(manifest) if f["check"] == "passed_over" for p in f["paths"]]


@pytest.mark.parametrize(("kind", "rule"), [("setattr", FREEZE), ("replace", SWAP)])
def test_a_rule_for_linear_names_what_it_leaves(kind, rule):
    assert named(mixture(), kind, rule=rule) == ["1.up", "2.in_proj_weight"]
    assert named(mixture(), kind, rule={**rule, "exclude": "2"}) == ["1.up"]
    assert named(mixture(), kind, rule={**rule, "path": "0"}) == []
    assert named(mixture(), kind, rule={**rule, "type": "Linear"}) == []


def test_weights_that_another_rule_sets_or_that_have_the_value_are_not_named():
    rest = {**FREEZE, "type": ["Experts", "MultiheadAttention"], "param": ["up", "in_proj_weight"]}
    assert named(mixture(), "setattr", rule=FREEZE, rest=rest) == []
    assert named(mixture().requires_grad_(False), "setattr", rule=FREEZE) == []


def test_an_ordinary_transformer_is_quiet():
    assert named(ZOO["bert"].make(), "setattr", rule=FREEZE) == []


def test_an_optimizer_group_names_what_gets_its_options_from_no_group():
    groups = {"decay": {"type": "linear", "weight_decay": 0.1}, "all": {"path": "1", "lr": 1}}
    (warning,) = grouped(mixture(), groups)[1]["warnings"]
    assert "`type: [Experts, MultiheadAttention], param: [up, in_proj_weight]`" in warning
    groups["rest"] = {"param": ["up", "in_proj_weight"], "weight_decay": 0}
    assert grouped(mixture(), groups)[1]["warnings"] == []
