"""Code, recipes and command lines written for the release stay valid. Additions are welcome."""

import ast

import pytest

import trainprep
from tests.release import interface
from tests.release.cases import CASES, run, stored


def parameters(signature):
    """The positional parameters, the keyword-only ones, and whether there is a `*` and a `**`."""
    given = ast.parse(f"def f{signature}: ...").body[0].args
    names = [None] * len(given.posonlyargs) + [each.arg for each in given.args]
    defaults = [None] * (len(names) - len(given.defaults)) + [*map(ast.unparse, given.defaults)]
    pairs = zip(given.kwonlyargs, given.kw_defaults, strict=True)
    keywords = {each.arg: default and ast.unparse(default) for each, default in pairs}
    return list(zip(names, defaults, strict=True)), keywords, bool(given.vararg), bool(given.kwarg)


def still_fits(old, new):
    if new is None or not (old.startswith("(") and new.startswith("(")):
        return old == new
    positional, keywords, star, stars = parameters(old)
    now_positional, now_keywords, now_star, now_stars = parameters(new)
    appended = now_positional[len(positional) :]
    by_name = dict(appended) | now_keywords
    return (
        now_positional[: len(positional)] == positional
        and keywords.items() <= by_name.items()
        and all(default is not None for name, default in by_name.items() if name not in keywords)
        and (not star or (now_star and not appended))
        and now_stars >= stars
    )


@pytest.mark.parametrize(
    ("new", "fits"),
    [
        ("(a, b=1, d=0, *, c=2, e=0)", True),
        ("(a, b=1, *, c=2, e)", False),
        ("(a, d=0, b=1, *, c=2)", False),
        ("(x, b=1, *, c=2)", False),
        ("(a, b=0, *, c=2)", False),
        ("(a, b=1, *, c=0)", False),
        ("(a, *, b=1, c=2)", False),
        ("(a, b=1)", False),
        ("attribute", False),
        (None, False),
    ],
)
def test_what_counts_as_the_same_signature(new, fits):
    assert still_fits("(a, b=1, *, c=2)", new) == fits


def test_every_name_keeps_its_signature():
    now = interface.python_names(inherited=True)
    pairs = {name: (old, now.get(name)) for name, old in stored("python").items()}
    assert {name: pair for name, pair in pairs.items() if not still_fits(*pair)} == {}


def test_errors_are_caught_as_before():
    assert issubclass(trainprep.RecipeError, ValueError)
    assert issubclass(trainprep.RecipeError, trainprep.TrainprepError)
    assert issubclass(trainprep.CheckFailed, trainprep.TrainprepError)


def test_every_kind_of_stage_stays():
    released = stored("command")["stages"]
    assert set(released) <= set(trainprep.stages.kinds())
    classes = {kind: trainprep.stages.stage_class(kind) for kind in released}
    assert all(issubclass(cls, trainprep.Stage) for cls in classes.values())
    assert {kind: cls.effect for kind, cls in classes.items()} == released


def test_every_recipe_key_keeps_its_default_and_choices():
    now, released = interface.recipe_keys(), stored("recipe_keys")
    assert released.keys() - now.keys() == set()
    for key, old in released.items():
        if "default" in old and not isinstance(old["default"], dict):  # its keys have their own
            assert now[key]["default"] == old["default"], key
        assert set(old.get("choices", [])) <= set(now[key].get("choices", [])), key


def test_every_flag_stays():
    assert set(stored("command")["flags"]) - set(interface.flags()) == set()


@pytest.mark.parametrize("flag", ["-r", "--run"])
def test_the_flags_that_help_does_not_list_stay(flag, tmp_path):
    assert (run(CASES["setattr"], tmp_path, flag) / "manifest.json").is_file()
