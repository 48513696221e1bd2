"""`ignore` and `fail_on`."""

import re

import pytest
import torch
from torch import nn

import trainprep
from tests.faults import verified
from tests.helpers import ROOT, findings
from tests.stages.verify_models import found, mlp
from trainprep.stages._verify.options import VERIFY_CHECKS


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(16, 32)


def loud():
    model = mlp()
    nn.init.normal_(model[0].weight, std=4)
    return model


def test_an_ignored_warning_or_error_is_gone(x):
    assert found(loud(), x) == [("warning", "gain", "0")]
    assert found(loud(), x, ignore="gain") == []
    record = verified(mlp(), x, rules={"tight": {"max": 0.01}}, ignore=["max"])
    assert (record["status"], record["findings"], record["metrics"]["errors"]) == ("passed", [], 0)


@pytest.mark.parametrize("on_fail", ["error", "warn"])
def test_fail_on_makes_an_error_of_a_warning(x, on_fail):
    record = verified(loud(), x, fail_on=["gain"], on_fail=on_fail)
    assert (record["status"], record["metrics"]["errors"]) == ("failed", 1)
    assert record["findings"][0]["severity"] == "error"


def test_a_stale_verify_can_be_chosen_too(x):
    def run(**options):
        init = {"after": "verify", "rules": {"all": {"type": "linear", "scheme": "xavier_normal"}}}
        return trainprep.prepare({"stages": {"verify": options, "init": init}}, mlp(), x)

    assert findings(run(ignore="stale_verify").manifest) == []
    with pytest.raises(trainprep.CheckFailed, match="changes after the last verify"):
        run(fail_on="stale_verify")


@pytest.mark.parametrize("stage", ["verify", "guard"])
def test_both_stages_take_all_names_and_refuse_others(x, stage):
    def run(**options):
        return trainprep.prepare({"stages": {stage: options}}, mlp(), x)

    assert findings(run(ignore=["spike", "batch_mixing", "unwatched"]).manifest) == []
    with pytest.raises(trainprep.RecipeError, match=rf"(?s){stage}\.fail_on.*'future_leak'"):
        run(fail_on=["future_leek"])
    with pytest.raises(trainprep.RecipeError, match="both name dead"):
        run(ignore="dead", fail_on="dead")


def test_a_stage_says_what_it_cannot_fail_on(x):
    assert "does not check spike" in verified(mlp(), x, fail_on="spike")["summary"][-1]


def test_every_check_of_the_manual_can_be_named():
    manual = (ROOT / "docs/verify.md").read_text(encoding="utf-8")
    tables = re.findall(r"(?m)^\| check \|.*\n((?:\|.*\n)+)", manual)
    cells = [row.split("|")[1] for table in tables for row in table.splitlines()]
    names = {name for cell in cells for name in re.findall(r"`(\w+)`", cell)}
    assert {"finite", "gain"} <= names <= set(VERIFY_CHECKS)
