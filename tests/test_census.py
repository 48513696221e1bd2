"""The census can tell a stage that works from one that does not."""

import os

import pytest
import torch
from torch import nn

from benchmarks import _alarms, census
from benchmarks._plain_run import plain_run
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


def test_the_plain_run_confirms_only_what_it_sees():
    subject = census.Subject("transformers/llama")
    subject.original.spare = nn.Linear(4, 4)
    confirms = plain_run(subject).bears_out
    assert confirms({"check": "no_gradient", "paths": ["spare.weight"]})
    assert confirms({"check": "unobserved", "paths": ["spare"]})
    assert not confirms({"check": "no_gradient", "paths": ["spare.weight", "norm.weight"]})
    assert not confirms({"check": "no_gradient", "paths": ["spare", "norm"]})
    assert not confirms({"check": "unobserved", "paths": ["spare", "norm"]})
    for check in ("finite", "gain", "vanishing", "gradient_vanishing", "batch_mixing", "dead"):
        assert not confirms({"check": check, "tensor": "layers.0.mlp.up_proj.weight"})


def test_a_false_alarm_fails_both_columns_and_silence_fails_one(mixture, monkeypatch):
    def outcomes():
        return [census._outcome(column, mixture) for column in (census.quiet, census.planted_fault)]

    alarm = {"check": "dead", "path": "norm", "message": "", "cause": ""}
    monkeypatch.setattr(_alarms, "findings", lambda model, batch: [alarm])
    assert "ok" not in outcomes()
    monkeypatch.setattr(_alarms, "findings", lambda model, batch: [])
    quiet, planted = outcomes()
    assert quiet == "ok" and planted.endswith("no finding")
