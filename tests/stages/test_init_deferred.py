"""Init while the constructor's fills are postponed, and in `mode=plan`."""

import time

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import trainprep
from tests.helpers import record
from tests.stages.init_helpers import changes, differing, snapshot
from trainprep import RecipeError
from trainprep.core._construct.programs import Program
from trainprep.stages._init import pool

AUTO = {"scheme": "kaiming_normal", "activation": "auto", "bias": 0}


class Net(nn.Module):
    def __init__(self, lazy=False, branching=False):
        super().__init__()
        self.branching = branching
        self.first = nn.LazyLinear(256) if lazy else nn.Linear(256, 256)
        self.act = nn.PReLU(init=0.5)
        self.rnn = nn.LSTM(256, 256)
        self.normed = parametrizations.weight_norm(nn.Linear(256, 256))
        self.spectral = parametrizations.spectral_norm(nn.Linear(256, 256))

    def forward(self, x):
        x = self.rnn(self.act(self.first(x)))[0]
        if self.branching and x.abs().sum() < 0:
            return x
        return self.spectral(self.normed(x).relu())


def prepare(rule, mode="prep", defer=True, width=256, **model):
    recipe = {
        "seed": 0,
        "mode": mode,
        "model": {"_target_": f"{__name__}.Net", **model},
        "inputs": {"x": {"shape": [8, width]}},
        "stages": {"build": {"defer": defer}, "init": {"rules": {"rule": rule}}},
    }
    result = trainprep.prepare(recipe)
    return result.model, record(result.manifest, "init")


@pytest.mark.parametrize("rule", [AUTO, {"scheme": "lsuv", "bias": 0}])
@pytest.mark.parametrize("model", [{}, {"lazy": True}, {"branching": True}])
def test_postponing_changes_nothing_that_init_writes(rule, model):
    (late, stage), (early, _) = (prepare(rule, defer=defer, **model) for defer in (True, False))
    assert not differing(late, snapshot(early))
    if rule is AUTO:
        assert changes(stage)["first.weight"]["negative_slope"] == 0.5


def test_a_partial_write_keeps_the_constructors_distribution():
    model, _ = prepare({"type": "rnn", "forget_bias": 1})
    gates = model.rnn.bias_ih_l0.view(4, -1)
    assert gates[1].eq(1).all()
    assert gates[[0, 2, 3]].std().item() == pytest.approx(1 / 16 / 3**0.5, rel=0.1)


def test_a_function_sees_the_constructors_values():
    model, _ = prepare({"path": "first", "_target_": "torch.abs"})
    assert model.first.weight.mean().item() == pytest.approx(1 / 32, rel=0.02)


def test_auto_runs_no_real_forward():
    outputs = []
    with nn.modules.module.register_module_forward_hook(lambda m, args, out: outputs.append(out)):
        prepare({**AUTO, "path": "first"})
    weights_read = [out for out in outputs if type(out) is torch.Tensor and len(out) == 8]
    assert outputs
    assert not weights_read


@pytest.mark.parametrize("rule", [AUTO, {"scheme": "lsuv"}, {"_target_": "torch.nn.init.eye_"}])
@pytest.mark.parametrize("lazy", [False, True])
def test_a_dry_plan_equals_the_real_one(rule, lazy):
    dry, real = (prepare(rule, mode, lazy=lazy)[1] for mode in ("plan", "prep"))
    assert dry["changes"] == real["changes"]
    assert "unknown" not in dry


def test_a_dry_plan_marks_what_needs_values():
    _, stage = prepare(AUTO, "plan", branching=True)
    assert changes(stage)["first.weight"]["activation"] == "prelu"
    assert changes(stage)["normed.weight"]["activation"] == "unknown"
    assert "needs real values" in stage["unknown"]


@pytest.mark.parametrize("rule", [AUTO, {"scheme": "lsuv"}])
def test_a_dry_plan_finds_a_wrong_batch(rule):
    with pytest.raises(RecipeError, match="inputs"):
        prepare(rule, "plan", width=5)


def hooked():
    """Its bias comes before `weight_orig`, whose fill is still pending."""
    return nn.utils.spectral_norm(nn.Linear(64, 64))


def test_no_fill_of_the_constructor_runs_over_a_draw_that_is_under_way(monkeypatch):
    def late(*args):
        time.sleep(0.1)
        return draw(*args)

    sizes, draw, run = [], pool.draw_block, Program.run
    monkeypatch.setattr(pool, "draw_block", late)
    monkeypatch.setattr(Program, "run", lambda p, s: sizes.append(s.nbytes()) or run(p, s))
    stages = {"init": {"rules": {"all": {"scheme": "normal", "bias": 0}}}}
    model = trainprep.prepare({"model": {"_target_": f"{__name__}.hooked"}, "stages": stages}).model
    assert model.weight_orig.nbytes not in sizes
    assert model.weight_orig.std() > 0.9
