import functools

import pytest
import torch
from torch import nn

from tests.pipeline.training_parts import FIT, HERE, SPLITS, Result, net
from trainprep import RecipeError, schedules
from trainprep._recipe import load_recipe
from trainprep._training.groups import parameter_groups

SCHEDULERS = "torch.optim.lr_scheduler"
GROUPS = {
    "backbone": {"path": ["stem", "norm"], "lr": "1e-4", "weight_decay": 0.5},
    "biases": {"param": "bias", "weight_decay": 0},
}


@pytest.fixture
def run(tmp_path):
    return functools.partial(Result, tmp_path)


def grouped(model, groups):
    keys = load_recipe({**FIT, "optimizer": {"groups": groups}}).settings.optimizer
    made, described = parameter_groups(model, "", keys)
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    options = [
        (names[id(parameter)], {k: v for k, v in group.items() if k not in ("params", "name")})
        for group in made
        for parameter in group["params"]
    ]
    assert len(dict(options)) == len(options)
    return dict(options), described


def test_the_later_group_wins_per_option():
    assert grouped(net(), GROUPS)[0] == {
        "stem.weight": {"lr": 1e-4, "weight_decay": 0.5},
        "norm.weight": {"lr": 1e-4, "weight_decay": 0.5},
        "stem.bias": {"lr": 1e-4, "weight_decay": 0},
        "norm.bias": {"lr": 1e-4, "weight_decay": 0},
        "fc.bias": {"weight_decay": 0},
        "fc.weight": {},
    }


def test_a_tied_tensor_is_in_one_group_and_a_frozen_one_in_none():
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5))
    model[1].weight = model[0].weight
    model[1].bias.requires_grad_(False)
    groups = {"head": {"path": "1", "lr": 2}, "biases": {"param": "bias", "lr": 3}, "off": None}
    options, described = grouped(model, groups)
    assert options == {"0.weight": {"lr": 2}}
    assert described["warnings"] == ["optimizer.groups.biases: selects no trainable parameter."]


def test_a_group_that_matches_nothing_and_a_frozen_model_are_mistakes():
    with pytest.raises(RecipeError, match=r"(?s)optimizer.groups.g.path: 'stme'.*'stem'"):
        grouped(net(), {"g": {"path": "stme", "lr": 1}})
    with pytest.raises(RecipeError, match="nothing to train"):
        grouped(net().requires_grad_(False), {})


def test_plan_mode_finds_a_group_that_matches_nothing(run):
    mistake = run(FIT, "mode=plan", "+optimizer.groups.g={path:stme,lr:1}").mistake
    assert mistake.startswith("optimizer.groups.g.path:")


def test_groups_reach_the_optimizer(run):
    recipe = {**FIT, "optimizer": {"name": "SGD", "groups": {"still": {"path": "stem", "lr": 0}}}}
    before, result = run(recipe, "mode=prep").weights(), run(recipe, "optimizer.lr=0.1")
    assert torch.equal(result.weights()["stem.weight"], before["stem.weight"])
    assert not torch.equal(result.weights()["fc.weight"], before["fc.weight"])
    assert [group["name"] for group in result.job()["training"]["groups"]] == ["default", "still"]


def last_rate(result):
    assert result.status == 0, result.job()["error"]
    checkpoint = torch.load(result.directory / "checkpoints/last.ckpt", weights_only=True)
    return checkpoint["optimizer_states"][0]["param_groups"][0]["lr"] / FIT["optimizer"]["lr"]


HALVING = {"_target_": f"{SCHEDULERS}.StepLR", "step_size": 1, "gamma": 0.5, "_partial_": True}
CHAIN = [{"_target_": f"{SCHEDULERS}.ConstantLR"}, HALVING]


@pytest.mark.parametrize(
    ("scheduler", "share"),  # after 2 epochs of 3 steps
    [
        (HALVING, 0.5**2),
        ({**HALVING, "interval": "step"}, 0.5**6),
        ({**HALVING, "interval": "step", "frequency": 3}, 0.5**2),
        ({**HALVING, "step_size": "total_steps / 3"}, 0.5**3),
        ({**HALVING, "step_size": "steps_per_epoch"}, 0.5**2),
        ({**HALVING, "step_size": "total_epochs"}, 0.5),
        ({"name": "CosineAnnealingLR", "eta_min": 0.005}, 0.1),
        ({"name": "OneCycleLR", "max_lr": 0.05, "final_div_factor": 1}, None),
        ({"name": "cosine", "floor": 0.25}, 0.25),
        ("linear", 0),
        ({"name": "SequentialLR", "schedulers": CHAIN, "milestones": ["total_steps - 2"]}, 0.25),
        ({"_target_": "transformers.get_linear_schedule_with_warmup", "num_warmup_steps": 1}, 0),
    ],
)
def test_schedulers_step_at_their_interval_and_know_the_totals(run, scheduler, share):
    rate = last_rate(run({**FIT, "scheduler": scheduler}))
    assert rate < 0.2 if share is None else rate == pytest.approx(share)


@pytest.mark.parametrize("data", [FIT["data"], SPLITS])
def test_a_plateau_scheduler_watches_a_loss_that_is_logged(run, data):
    scheduler = {"name": "ReduceLROnPlateau", "mode": "max", "patience": 0}
    recipe = {**FIT, "data": data, "scheduler": scheduler}
    assert last_rate(run(recipe, "trainer.max_epochs=3")) <= 0.1 + 1e-9
    assert run(recipe, "+scheduler.monitor=los").mistake.startswith("scheduler.monitor:")


def test_total_steps_of_endless_data_is_a_mistake_unless_max_steps_says(run):
    recipe = {**FIT, "data": {"_target_": f"{HERE}.one_shot"}, "scheduler": "linear"}
    assert "trainer.max_steps" in run(recipe).mistake
    assert last_rate(run(recipe, "trainer.max_steps=4")) == 0


def test_the_packaged_schedules_warm_up_and_decay():
    optimizer = torch.optim.SGD(net().parameters(), lr=1)
    scheduler, rates = schedules.cosine(optimizer, total_steps=8, warmup=0.5), []
    for _ in range(8):
        rates += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    assert rates == pytest.approx([0.25, 0.5, 0.75, 1, 1, 0.8536, 0.5, 0.1464], abs=1e-4)


def test_common_keys_are_overridden_without_a_plus():
    overrides = ["optimizer=sgd", "optimizer.lr=1", "optimizer.momentum=0.9", "batch.size=4"]
    overrides += ["scheduler=cosine", "scheduler.warmup=3", "objective.metric=val_loss"]
    settings = load_recipe({"model": FIT["model"]}, overrides).settings
    assert settings.optimizer.target == "torch.optim.SGD"
    assert settings.optimizer.arguments == {"lr": 1, "momentum": 0.9}
    assert (settings.batch.size, settings.scheduler.arguments) == (4, {"warmup": 3})
    assert settings.objective.metric == "val_loss"


@pytest.mark.parametrize(
    ("keys", "says"),
    [
        ({"task": "clasification"}, "task: .*Did you mean 'classification'"),
        ({"task": {"label_smoothing": 0.1}}, "task._target_: is required"),
        ({"task": {"name": "regression", "los": "l1"}}, "task.los: .*'loss'"),
        ({"optimizer": "adma"}, "optimizer: .*Adam"),
        ({"optimizer": {"_target_": "torch.optim.Adamw"}}, "optimizer._target_: .*AdamW"),
        ({"optimizer": {"lr": -1}}, "optimizer.lr: "),
        ({"optimizer": {"momentum": 0.9}}, "optimizer.momentum: .*AdamW"),
        ({"optimizer": {"group": {"a": {}}}}, "optimizer.group: .*'groups'"),
        ({"optimizer": {"groups": {"g": {"pth": "a", "lr": 1}}}}, "groups.g.pth: .*'path'"),
        ({"optimizer": {"groups": {"g": {"path": "a"}}}}, "groups.g: sets no option"),
        ({"optimizer": {"groups": [{"path": "a"}]}}, "optimizer.groups: is a list"),
        ({"scheduler": "StepLR"}, "scheduler.step_size: is required"),
        ({"scheduler": {"name": "cosine", "interval": "day"}}, "scheduler.interval: "),
        ({"scheduler": {"name": "cosine", "warmup": "total_steps /"}}, "scheduler.warmup: "),
        ({"ckpt_path": "nowhere.ckpt"}, "ckpt_path: .*does not exist"),
        ({"objective": {"direction": "max"}}, "objective.metric: is required"),
        ({"batch": {"size": 0}}, "batch.size: "),
    ],
)
def test_mistakes_are_found_before_the_build(keys, says):
    with pytest.raises(RecipeError, match=f"(?s){says}"):
        load_recipe({**FIT, **keys})
