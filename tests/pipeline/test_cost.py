"""What a stage costs a model that holds trained weights."""

import copy
import json
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.flop_counter import FlopCounterMode

import trainprep
from tests.helpers import findings, record
from trainprep._cli import main

HERE = "tests.pipeline.test_cost"
LOADED = {"build": {"loaded": True}}
FREEZE = {"kind": "setattr", "rules": {"first": {"path": "0", "set": {"requires_grad": False}}}}


def samples():
    x = torch.randn(64, 8, generator=torch.Generator().manual_seed(0))
    return x, x[:, :4].argmax(1)


def loader():
    return DataLoader(TensorDataset(*samples()), batch_size=64)


def network():
    first = nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1)
    return nn.Sequential(*first, nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4))


@pytest.fixture(scope="module")
def teacher():
    torch.manual_seed(0)
    model, (x, y) = network(), samples()
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(40):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    return model


@pytest.fixture
def model(teacher):
    return copy.deepcopy(teacher)


class Scale(trainprep.Stage):
    class Options(trainprep.Options):
        by: float
        path: str = "4"

    def plan(self, model, context):
        return {}

    def apply(self, model, plan):
        for parameter in model.get_submodule(self.options.path).parameters():
            parameter.data.mul_(self.options.by)


class Reset(trainprep.Stage):
    def plan(self, model, context):
        return {}

    def apply(self, model, plan):
        model[-1].reset_parameters()


def scale(by, **more):
    return {"_target_": f"{HERE}.Scale", "by": by, **more}


def run(model, stages, **keys):
    recipe = {"data": {"_target_": f"{HERE}.loader"}, "task": "classification", "stages": stages}
    return trainprep.prepare(recipe | keys, model).manifest


def loss_of(model):
    x, y = samples()
    return F.cross_entropy(copy.deepcopy(model).eval()(x), y).item()


def alarms(manifest):
    stages = manifest["stages"]
    return [s["name"] for s in stages for f in s["findings"] if f["check"] == "loss_near_random"]


def test_a_users_stage_reports_the_loss_in_eval_mode_and_leaves_no_trace(model):
    before, statistics = loss_of(model), model[1].running_mean.clone()
    manifest = run(model, {**LOADED, "half": scale(0.5)})
    with FlopCounterMode(display=False) as counter:
        copy.deepcopy(model)(samples()[0])
    size, flops = sum(p.numel() for p in model.parameters()), counter.get_total_flops()
    assert record(manifest, "half")["metrics"] == pytest.approx(
        {"parameters_before": size, "parameters": size, "flops_before": flops, "flops": flops}
        | {"loss_before": before, "loss_after": loss_of(model), "loss_random": math.log(4)},
        rel=1e-4,
    )
    assert model.training and torch.equal(model[1].running_mean, statistics)
    assert findings(manifest) == []


@pytest.mark.parametrize(("build", "forwards"), [(LOADED, 4), ({}, 0)])
def test_it_costs_one_forward_a_stage_and_none_without_loaded_weights(model, build, forwards):
    calls = []
    model.register_forward_hook(lambda *_: calls.append(1))
    manifest = run(model, {**build, "a": scale(0.9), "b": scale(0.9), "c": scale(0.9)})
    a, b = (record(manifest, name)["metrics"] for name in "ab")
    assert len(calls) == forwards
    assert a["loss_after"] == b["loss_before"] if forwards else a == b == {}


def test_the_stage_that_brings_the_loss_near_random_warns(model):
    stages = {"a": scale(0.5), "b": scale(0.02), "c": scale(0.5), "d": scale(math.nan)}
    assert alarms(run(model, {**LOADED, **stages})) == ["b", "d"]


def test_a_model_that_had_learned_nothing_raises_no_alarm():
    assert alarms(run(network(), {**LOADED, "gone": scale(0.0)})) == []


NEW = {"_target_": "torch.nn.Linear", "in_features": 16, "out_features": 4}
NEW_HEADS = {
    "replace": {"replace": {"rules": {"head": {"path": "6", "with": NEW}}}},
    "init": {"init": {"rules": {"head": {"path": "6", "scheme": "zeros", "overwrite": True}}}},
    "own": {"own": {"_target_": f"{HERE}.Reset"}},
    "head": {"prune": {"fetch": "5"}, "head": {"out_features": 4}},
}


@pytest.mark.parametrize("stages", NEW_HEADS.values(), ids=NEW_HEADS)
def test_a_new_classifier_raises_no_alarm(model, stages):
    manifest = run(model, {**LOADED, **stages, "freeze": FREEZE})
    assert manifest["stages"][-2]["metrics"]["loss_after"] > 1.1
    assert alarms(manifest) == []


def test_features_have_no_loss_and_prune_keeps_its_own_counts(model):
    manifest = run(model, {**LOADED, "prune": {"fetch": "5"}, "freeze": FREEZE})
    cut, later = record(manifest, "prune"), record(manifest, "freeze")
    assert "loss_before" in cut["metrics"] and "no output layer" in cut["unknown"]
    assert "loss_after" not in cut["metrics"] | later["metrics"]
    assert cut["metrics"]["flops"] == later["metrics"]["flops"] == 2 * 64 * (8 * 16 + 16 * 16)
    assert cut["metrics"]["flops_before"] == cut["details"]["flops"]["before"]


def test_the_random_features_of_a_feed_give_no_loss(model):
    cut = record(run(model, {**LOADED, "prune": {"feed": "2"}}), "prune")
    assert "other inputs" in cut["unknown"] and "loss_after" not in cut["metrics"]


def failing_loss(prediction, target):
    raise ValueError("no such label")


@pytest.mark.parametrize(
    ("keys", "why"),
    [
        ({"data": None, "inputs": {"input": {"shape": [4, 8]}}}, "needs real `data`"),
        ({"task": None}, "no `task`"),
        ({"task": {"_target_": f"{HERE}.failing_loss"}}, "ValueError: no such label"),
    ],
)
def test_it_says_why_there_is_no_loss(model, keys, why):
    half = record(run(model, {**LOADED, "half": scale(0.5)}, **keys), "half")
    assert why in half["unknown"]
    assert "flops" in half["metrics"] and "loss_after" not in half["metrics"]


def own_loss(prediction, target):
    return -prediction.log_softmax(1).gather(1, target[:, None]).mean()


def test_a_loss_that_is_written_out_has_a_random_level_too(model):
    manifest = run(model, {**LOADED, "gone": scale(0.0)}, task={"_target_": f"{HERE}.own_loss"})
    assert record(manifest, "gone")["metrics"]["loss_random"] == pytest.approx(math.log(4))
    assert alarms(manifest) == ["gone"]


@pytest.mark.parametrize("labelled", [True, False])
def test_a_language_model_brings_its_own_loss(labelled):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2)).eval()
    ids = torch.randint(50, (2, 8))
    before = model(ids, labels=ids).loss.item()
    inputs = {"input_ids": ids} | ({"labels": ids} if labelled else {})
    recipe = {"stages": {"prune": {"remove": "transformer.h.1"}}}
    metrics = record(trainprep.prepare(recipe, model, inputs).manifest, "prune")["metrics"]
    expected = before, model(ids, labels=ids).loss.item(), math.log(50)
    assert [metrics[f"loss_{key}"] for key in ("before", "after", "random")] == pytest.approx(
        expected, rel=1e-5
    )


def test_the_terminal_shows_it(model, tmp_path, capsys):
    torch.save(model.state_dict(), tmp_path / "trained.pt")
    recipe = {
        "model": {"_target_": f"{HERE}.network"},
        "data": {"_target_": f"{HERE}.loader"},
        "task": "classification",
        "stages": {"build": {"weights": str(tmp_path / "trained.pt")}, "gone": scale(0.0)},
    }
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    assert main([str(tmp_path / "recipe.yaml"), f"hydra.run.dir={tmp_path}/run"]) == 0
    shown = capsys.readouterr().out
    assert f"loss: {loss_of(model):.4g} -> " in shown and "(a random model has 1.386)" in shown
    assert "warning [loss_near_random]" in shown
