"""Checking, composing and resolving recipes."""

import functools
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import yaml
from omegaconf import OmegaConf
from omegaconf.resolvers import oc

from tests.pipeline.test_recipe_files import refusal, written
from trainprep import RecipeError, prepare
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


@pytest.mark.parametrize("overrides", [[], ["seed=1"]])
def test_a_hosts_own_resolvers_are_used_and_stay(overrides):
    recipe = {"model": LINEAR, "stages": {"tag": {**TAG, "value": "${oc.env:IN_VAULT}"}}}
    OmegaConf.register_new_resolver("oc.env", lambda name: f"{name} is hunter2", replace=True)
    try:
        with ThreadPoolExecutor(2) as threads:
            loaded = list(threads.map(lambda _: load_recipe(recipe, overrides), range(4)))
        manifest = prepare(recipe).manifest
        assert OmegaConf.create({"a": "${oc.env:PATH}"}).a == "PATH is hunter2"
    finally:
        OmegaConf.register_new_resolver("oc.env", oc.env, replace=True)
    for each in loaded:
        assert each.data["stages"]["tag"]["value"] == "IN_VAULT is hunter2"
        assert each.stored["stages"]["tag"]["value"] == "${oc.env:IN_VAULT}"
        assert each.environment == {"IN_VAULT": "IN_VAULT is hunter2"}
    assert "hunter2" not in str(manifest)


def test_the_default_of_an_unset_variable_is_no_secret():
    recipe = load_recipe({"model": LINEAR, "vars": {"a": "${oc.env:NOT_SET_ANYWHERE,fallback}"}})
    assert (recipe.settings.vars, recipe.environment) == ({"a": "fallback"}, {})


class Base(torch.nn.Tanh):
    @classmethod
    def create(cls):
        return cls()

    @staticmethod
    def plain():
        return Base()

    def twin(self):
        return type(self)()


class Derived(Base):
    pass


@pytest.mark.parametrize(("target", "built"), [(Derived.create, Derived), (Derived.plain, Base)])
def test_an_inherited_method_builds_what_calling_it_would(target, built):
    result = prepare({"model": {"_target_": target}})
    assert type(result.model) is built


@pytest.mark.parametrize("target", [Derived().twin, functools.wraps(Base.plain)(lambda: Derived())])
def test_a_callable_whose_name_imports_something_else_is_refused(target):
    assert refusal({"model": {"_target_": target}}).startswith("model._target_: is not what its")


@pytest.mark.parametrize("overrides", [[], ["seed=1"]])
def test_the_work_of_reading_grows_in_step_with_the_rules(tmp_path, overrides):
    def lines_run(count):
        rules = {f"rule{n}": {"path": f"layers.{n}", "scheme": "ones"} for n in range(count)}
        text = yaml.safe_dump({"model": LINEAR, "stages": {"init": {"rules": rules}}})
        file, counter, before = written(tmp_path, text), itertools.count(), sys.gettrace()

        def tracer(*event):
            next(counter)
            return tracer

        sys.settrace(tracer)
        try:
            load_recipe(file, overrides)
        finally:
            sys.settrace(before)
        return next(counter)

    lines_run(1)  # imports
    one, few, many = lines_run(1), lines_run(21), lines_run(201)
    assert many - one < 10.2 * (few - one)
