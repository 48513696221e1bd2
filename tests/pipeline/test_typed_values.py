"""A typed value is read as written, or refused."""

import pytest
import torch
import yaml

from tests.pipeline.test_recipe_files import CLEAN, refusal, written
from trainprep import RecipeError, prepare
from trainprep._cli import main
from trainprep._recipe import load_recipe
from trainprep._recipe.calls import with_totals
from trainprep._recipe.training import OptimizerKeys
from trainprep._training.groups import parameter_groups
from trainprep._training.optimizers import _scheduler

RULES = CLEAN + "  init:\n    rules:\n"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("      a:\n        scheme: normal\n        std:\n", "rules.a.std: has no value"),
        ("      a:\n        scheme: normal\n        mean:\n", "line 13"),
        ("      a: {scheme: ones}\n  prune:\n    fetch:\n", "prune.fetch: has no value"),
        ("      a: {scheme: ones}\nbatch:\n  size:\n", "batch.size: has no value"),
        ("      a: {scheme: ones}\noptimizer:\n  groups: {g: {path: }}\n", "g.path: has no value"),
        ("      a: {scheme: normal, std:0.02}\n", "space after the colon"),
        ("      a: {scheme: normal, std: 0,02}\n", "line 11: 0,02 has a comma"),
        ("      a: {scheme: ones}\nvars: {n: 1,000 , m: 1}\n", "1,000 has a comma"),
        ("      a: {<<: {std: }, scheme: normal}\n", "rules.a.std: has no value"),
        ("      a: {<<: [{scheme: normal}, {std: }]}\n", "rules.a.std: has no value"),
        ("      a:\n        path:\n        -\n", "path.0 has no value"),
        ("      a: {scheme: ones}\noptimizer:\n  lr:\n", "optimizer.lr: has no value"),
        ("      a:\n        scheme: ones\xa0\n", "line 12: has a no-break space"),
        ("      a:\n        scheme:\xa0ones\n", "line 12: has a no-break space"),
        ("\xa0\xa0\xa0\xa0\xa0\xa0a: {scheme: ones}\n", "line 11: has a no-break space"),
        ("      a: {scheme: ones,\u202fparam: bias}\n", "narrow no-break space"),
        ("      \u200ba: {scheme: ones}\n", "zero width space"),
        ("      a: {scheme: ones, param: \u201cbias\u201d}\n", "curly quotes"),
    ],
)
def test_a_slip_is_named(tmp_path, text, words):
    assert words in refusal(written(tmp_path, RULES + text))


BLANKS = """\
seed:
vars:
data:
scheduler:
inspect: {path: }
inputs: {input: {shape: [8, 4]}}
trainer:
  max_epochs:
model: {_target_: torch.nn.Linear, in_features: 4, out_features: 2, dtype: }
stages:
  build:
    weights:
    strict:
  init:
    rules:
      unused:
      a:
        scheme: ones
        exclude:
        bias:
  verify:
    rules:
"""


def test_a_blank_that_means_none_is_null(tmp_path):
    path = written(tmp_path, BLANKS)
    assert load_recipe(path).data == load_recipe(yaml.safe_load(BLANKS)).data
    assert prepare(path).model.weight.eq(1).all()


def test_an_override_may_fill_a_blank_in(tmp_path):
    path = written(tmp_path, RULES + "      a: {scheme: normal, std: }\n")
    assert prepare(path, overrides=["stages.init.rules.a.std=1e-6"]).model.weight.abs().max() < 1e-4


def test_a_blank_in_a_groups_file(tmp_path):
    written(tmp_path, "# @package _global_\noptimizer:\n  lr:\n", "base.yaml")
    message = refusal(written(tmp_path, CLEAN + "defaults: [base]\n"))
    assert "optimizer.lr: has no value" in message and "base.yaml, line 3" in message


def test_any_space_may_be_pasted_as_a_no_break_one(tmp_path):
    for place in (at for at, letter in enumerate(CLEAN) if letter == " "):
        assert "no-break space" in refusal(
            written(tmp_path, f"{CLEAN[:place]}\xa0{CLEAN[place + 1 :]}")
        )


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1:1", "1:1"),
        ("1:30.5", "1:30.5"),
        ("010", 10),
        ("-007", -7),
        ("00", 0),
        ("'-.5'", "-.5"),
        ("!!str -.5", "-.5"),
        ("-.5", -0.5),
        (".5e3", 500.0),
        ("{a: [0,1],b: 1,2: 3}", {"a": [0, 1], "b": 1, 2: 3}),
        ("0x10", 16),
        ("1_000", 1000),
        ("1e3", 1000.0),
        ("no", False),
        ("null", None),
        ("''", ""),
        ("a\xa0b # c\xa0", "a\xa0b"),
        ("'\xa0'", "\xa0"),
    ],
)
def test_values(tmp_path, text, value):
    recipe = load_recipe(written(tmp_path, f"{CLEAN}vars:\n  a: {text}\n"))
    assert repr(recipe.settings.vars["a"]) == repr(value)


@pytest.mark.parametrize("name", ["01", "010", "1_0", "0x1", "no", "on", "1:1"])
def test_names_stay_as_spelled(tmp_path, name):
    rules = f"      {name}: {{scheme: ones, path: [{name}]}}\n      1: {{scheme: zeros}}\n"
    stages = load_recipe(written(tmp_path, f"{RULES}{rules}  prune:\n    fetch: {name}\n")).data[
        "stages"
    ]
    assert [*map(str, stages["init"]["rules"])] == [name, "1"]
    assert stages["init"]["rules"][name]["path"] == [name]
    assert stages["prune"]["fetch"] == name


def test_rules_named_01_and_1_both_act(tmp_path):
    rules = "      01: {scheme: ones, param: weight}\n      1: {scheme: zeros, param: bias}\n"
    model = prepare(written(tmp_path, RULES + rules)).model
    assert model.weight.eq(1).all() and model.bias.eq(0).all()


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("+stages.prune.fetch=1_0", "would be read as the number 10"),
        ("+stages.prune.fetch=1.10", "Quote the path"),
        ("+stages.init.rules.a.path=", "has no value"),
        ("+stages.init.rules.a.std=", "stages.init.rules.a.std"),
        ("seed=1\xa0mode=plan", "no-break space"),
    ],
)
def test_overrides_that_would_be_misread(tmp_path, override, words):
    assert words in refusal(written(tmp_path, RULES + "      a: {scheme: normal}\n"), [override])


@pytest.mark.parametrize("word", ["no", "off", "'False'"])
def test_a_word_for_false_is_not_true(tmp_path, word):
    assert prepare(written(tmp_path, CLEAN), overrides=[f"+model.bias={word}"]).model.bias is None


def test_a_nested_target_takes_a_word_for_false(monkeypatch):
    monkeypatch.setenv("BIAS", "false")
    layer = {"_target_": "torch.nn.Conv1d", "_args_": [1, 1, 1], "bias": "${oc.env:BIAS}"}
    model = prepare({"model": {"_target_": "torch.nn.Sequential", "_args_": [layer]}}).model
    assert model[0].bias is None


def test_an_optimizers_group_takes_a_word_for_false():
    keys = OptimizerKeys.model_validate({"groups": {"all": {"maximize": "no"}}})
    (group,), _ = parameter_groups(torch.nn.Linear(1, 1), "", keys)
    assert group["maximize"] is False


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("layer1[0]", "'layer1.0'? An index"),
        (".*conv2", "'re:.*conv2'? A regex starts"),
        ("re:conv2", "'re:.*conv2'? A regex must match the whole path"),
        ("re:^layer", "'re:layer.*'?"),
        ("conv1,bn1", "Write a list"),
    ],
)
def test_a_path_in_another_notation(path, words):
    init = {"rules": {"a": {"path": path, "scheme": "zeros"}}}
    with pytest.raises(RecipeError) as caught:
        prepare({"model": {"_target_": "torchvision.models.resnet18"}, "stages": {"init": init}})
    assert words in str(caught.value)


def test_the_trainer_takes_no_for_false(tmp_path):
    recipe = written(tmp_path, "model: {_target_: tests.pipeline.test_secrets.Module, token: a}")
    words = ["trainer.enable_checkpointing=no", "+trainer.logger=off"]
    assert main([str(recipe), "mode=fit", f"hydra.run.dir={tmp_path}/out", *words]) == 0
    assert not [*tmp_path.rglob("*.ckpt"), *tmp_path.rglob("*.csv")]


def test_only_a_count_is_rounded():
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    config = {
        "_target_": "torch.optim.lr_scheduler.StepLR",
        "gamma": "1000 ** (1 / total_steps)",
        "step_size": "total_steps / 3",
    }
    made = _scheduler(config, "scheduler", optimizer, lambda name: 500, "step", [1e-3])
    assert (round(made.gamma, 4), made.step_size) == (1.0139, 167)
    without_annotations = with_totals([*config.values()][1:], lambda name: 500, "")
    assert without_annotations == [made.gamma, 167]


@pytest.mark.parametrize(
    "axes",
    [
        ["seed=range(1000000000)"],
        ["seed=shuffle(range(1000000000))", "optimizer=sgd,adam", "optimizer.momentum=0.9"],
        ["+vars.a=range(0,1,1e-9)"],
        ["seed=range(1000)", "+vars.a=range(1000)", "+vars.b=range(1000)"],
        [],
    ],
)
def test_a_sweep_has_a_limit(tmp_path, capsys, axes):
    params = "" if axes else "hydra: {sweeper: {params: {seed: range(1000000000)}}}"
    recipe = str(written(tmp_path, CLEAN + params))
    assert main([recipe, "-m", *axes, f"hydra.sweep.dir={tmp_path}/out"]) == 2
    assert "more than 100,000 jobs, the limit" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
