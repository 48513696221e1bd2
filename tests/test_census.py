"""The census can tell a stage that works from one that does not."""

import os

import pytest
import torch
from torch import nn

from benchmarks import census
from benchmarks._weight_uses import Use, weight_uses


@pytest.fixture(scope="module")
def mixture():
    return census.Subject("transformers/llama4_text")


@pytest.mark.parametrize("column", census.COLUMNS)
def test_each_column_holds_for_a_mixture_of_experts(mixture, column):
    assert census._outcome(census.COLUMNS[column], mixture) == "ok"


def test_the_judge_finds_each_weight_with_its_fan_in(mixture):
    uses = weight_uses(mixture.original, mixture.batch)
    assert uses.keys() == dict(mixture.original.named_parameters()).keys()
    assert uses["layers.0.feed_forward.experts.down_proj"] == {Use("linear", 80)}
    assert uses["layers.0.input_layernorm.weight"] == {Use("norm")}
    assert uses["embed_tokens.weight"] == {Use("embedding")}


def test_a_weight_that_is_left_or_drawn_with_another_fan_in_is_missed():
    torch.manual_seed(0)
    old, new = nn.init.normal_(torch.empty(2, 64, 80), std=80**-0.5)
    assert census._is_drawn(old, new, {Use("linear", 80)})
    assert not census._is_drawn(old, new, {Use("linear", 64)})
    assert not census._is_drawn(new, new, {Use("linear", 80)})


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_crash_fails_only_the_columns_that_are_left(monkeypatch):
    monkeypatch.setattr(census, "Subject", lambda name: type("Subject", (), {"batch": {}}))
    monkeypatch.setattr(census, "COLUMNS", {"first": id, "second": lambda _: os._exit(1)})
    outcomes = census.examined("any", ["first", "second"])
    assert (outcomes["first"], outcomes["second"]) == ("ok", "crashed or hung")
