"""Checking, composing and resolving recipes."""

import pytest
import torch
from omegaconf import OmegaConf

from tests.pipeline.test_recipe_files import refusal, written
from trainprep import RecipeError
from trainprep._recipe import load_recipe
from trainprep._recipe.inputs import random_batches
from trainprep._resolvers import calc

LINEAR = {"_target_": "torch.nn.Linear", "in_features": 4, "out_features": 2}
TAG = {"_target_": "tests.pipeline.user_stages.Tag"}


def order(stages, overrides=(), **more):
    return [
        s.name for s in load_recipe({"model": LINEAR, "stages": stages, **more}, overrides).steps
    ]


def test_all_mistakes_come_together_each_with_its_key():
    recipe = {
        "sed": 1,
        "model": {"_target_": "torch.nn.Lineer"},
        "inputs": {"x": {"shape": [2], "dtype": "int64"}},
        "trainer": {"max_epoch": 1},
        "vars": {"a": "${missing}"},
        "stages": {
            "inti": {},
            "init": {
                "rules": {
                    "a": {"scheme": "kaiming_nromal"},
                    "b": {"scheme": "ones", "tpye": "conv"},
                }
            },
            "late": {**TAG, "after": "nowhere", "valeu": 1},
        },
    }
    with pytest.raises(RecipeError) as caught:
        load_recipe(recipe)
    problems = dict(problem.split(": ", 1) for problem in caught.value.problems)
    hints = {
        "sed": "'seed'",
        "model._target_": "'Linear'",
        "inputs.x": "`high`",
        "trainer.max_epoch": "'max_epochs'",
        "vars.a": "missing",
        "stages.inti": "'init'",
        "stages.init.rules.a.scheme": "'kaiming_normal'",
        "stages.init.rules.b.tpye": "'type'",
        "stages.late.after": "'nowhere'",
        "stages.late.valeu": "'value'",
    }
    assert problems.keys() == hints.keys()
    assert [key for key, hint in hints.items() if hint not in problems[key]] == []


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("+typo=1", "typo: is not a known key"),
        ("+stages.tag.typo=1", "stages.tag.typo: is not a known key"),
        ("stages.tga.value=1", "Did you mean 'tag'"),
        ("model=exampel", "Did you mean 'example'"),
        ("seed=(", "not a valid override"),
        ("seed=1,2", "multirun"),
        ("seed=-1", "seed: should be greater"),
        ("inspect.path=1.10", "Quote the path"),
    ],
)
def test_mistakes_in_overrides(override, words):
    assert words in refusal({"model": LINEAR, "stages": {"tag": TAG}}, [override])


def test_a_module_that_fails_to_import_says_why(tmp_path):
    written(tmp_path, "", "half_done/__init__.py")
    written(tmp_path, "import no_such_dependency\n", "half_done/nets.py")
    message = refusal(written(tmp_path, "model: {_target_: half_done.nets.Net}\n"))
    assert "There is no module 'no_such_dependency'" in message


def test_stage_order():
    three = {"a": TAG, "b": TAG, "c": TAG}
    assert order(three) == ["build", "a", "b", "c"]
    assert order(three, ["stages.b=null"]) == ["build", "a", "c"]
    added = f"+stages.x={{_target_: {TAG['_target_']}}}"
    assert order(three, [added]) == ["build", "a", "b", "c", "x"]
    assert order(three, [added, "+stages.x.before=b"]) == ["build", "a", "x", "b", "c"]
    assert order(three, ["+stages.a.after=b", "+stages.b.after=c"]) == ["build", "c", "b", "a"]
    assert order(three, ["+stages.c.before=a", "stages.a=null"]) == ["build", "c", "b"]
    assert order(three, ["+stages.build={}"]) == ["build", "a", "b", "c"]


@pytest.mark.parametrize(
    ("stages", "words"),
    [
        ({"a": {**TAG, "after": "b"}, "b": {**TAG, "after": "a"}}, "circle"),
        ({"a": {**TAG, "before": "build"}}, "cannot run before"),
        ({"a": TAG, "build": {}}, "must be the first"),
        ({"build": {}, "again": {"kind": "build"}}, "second build"),
        ({"a": {**TAG, "kind": "init"}}, "both `kind` and `_target_`"),
        ({"a": {"_target_": "torch.nn.ReLU"}}, "not a subclass of trainprep.Stage"),
        ({"verify": True}, "should be a mapping"),
    ],
)
def test_mistakes_in_stages(stages, words):
    assert words in refusal({"model": LINEAR, "stages": stages})


def test_presets_go_before_verify_and_never_reorder_written_stages():
    assert order({"a": TAG, "verify": {}}, ["stage=no_dropout"]) == [
        "build",
        "a",
        "no_dropout",
        "verify",
    ]
    defaults = [{"stage": "no_dropout"}, "_self_"]
    stages = {"a": TAG, "no_dropout": {}, "b": TAG, "verify": {}}
    assert order(stages, defaults=defaults) == ["build", *stages]
    assert order({"a": TAG}, defaults=defaults) == ["build", "a", "no_dropout"]


def test_a_chosen_model_replaces_the_written_one():
    recipe = load_recipe(
        {"model": LINEAR, "inputs": {"input": {"shape": [1, 4]}}}, ["model=example"]
    )
    assert "in_features" not in recipe.settings.model
    assert list(recipe.inputs) == ["x"]


def test_a_part_of_a_hosts_config_resolves_against_the_host():
    host = OmegaConf.create({"width": 5, "prep": {"model": {**LINEAR, "in_features": "${width}"}}})
    for overrides in ([], ["seed=1"]):
        assert load_recipe(host.prep, overrides).settings.model["in_features"] == 5
    assert OmegaConf.to_container(host)["prep"]["model"]["in_features"] == "${width}"


def test_python_values_become_plain_data():
    recipe = load_recipe(
        {"model": {"_target_": torch.nn.ReLU}, "vars": {"t": (1, 2), "d": torch.half}}
    )
    assert recipe.data["model"] == {"_target_": "torch.nn.modules.activation.ReLU"}
    assert recipe.data["vars"] == {"t": [1, 2], "d": "float16"}
    assert "vars.net: a ReLU is not plain data" in refusal({"vars": {"net": torch.nn.ReLU()}})


def test_the_environment_stays_out_of_the_stored_recipe(monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2-hunter2")
    names = {
        "direct": "${oc.env:TOKEN}",
        "derived": "id-${vars.direct}",
        "other": "${seed}",
        "text": r"\${seed}",
    }
    recipe = load_recipe({"seed": 1, "model": LINEAR, "vars": names})
    assert recipe.data["vars"]["derived"] == "id-hunter2-hunter2"
    assert recipe.stored["vars"] == {**names, "other": 1}
    assert load_recipe(recipe.stored).data == recipe.data


def test_calc():
    names = {"n": 8, "std": "${trainprep.calc:'1 / sqrt(2 * ${vars.n})'}"}
    assert load_recipe({"model": LINEAR, "vars": names}).data["vars"]["std"] == 0.25
    assert calc("max(2", "-3) ** 3 // 3") == 2


@pytest.mark.parametrize(
    "text", ["__import__('os')", "(1).real", "9**9**9", "1/0", "1 +", "'a' * 9", "(-1) ** .5"]
)
def test_calc_does_arithmetic_only(text):
    with pytest.raises(ValueError, match="cannot calculate"):
        calc(text)


def test_inputs():
    inputs = {
        "ids": {"shape": [50, "4"], "dtype": "Long", "low": 2, "high": 5},
        "mask": {"shape": [2, 2], "dtype": "bool", "value": [1, 0]},
        "images": [{"shape": 3, "low": 1, "high": 2}],
        "use_cache": False,
    }
    specs = load_recipe({"model": LINEAR, "inputs": inputs}).inputs
    batches = random_batches(specs, seed=0)
    first, second = next(batches).kwargs, next(batches).kwargs
    assert first["ids"].unique().tolist() == [2, 3, 4]
    assert first["mask"].tolist() == [[True, False]] * 2
    assert ((first["images"][0] >= 1) & (first["images"][0] < 2)).all()
    assert first["use_cache"] is False
    assert not torch.equal(first["ids"], second["ids"])
    assert torch.equal(first["ids"], next(random_batches(specs, seed=0)).kwargs["ids"])
    assert "describes no tensor" in refusal({"model": LINEAR, "inputs": {"x": [8, 4]}})
