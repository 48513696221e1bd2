"""Recipe files as people save them."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from trainprep import RecipeError, prepare
from trainprep._recipe import load_recipe

CLEAN = """\
seed: 3
model: {_target_: torch.nn.Linear, in_features: 4, out_features: 2}
inputs:
  input: {shape: [8, 4]}
stages:
  größe:
    _target_: tests.pipeline.user_stages.Tag
    value: 1e-3
"""


def written(folder, content, name="recipe.yaml"):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def refusal(source, overrides=()):
    with pytest.raises(RecipeError) as caught:
        load_recipe(source, overrides)
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("bom.yaml", CLEAN.encode("utf-8-sig")),
        ("crlf.yaml", CLEAN.replace("\n", "\r\n")),
        ("cr.yaml", CLEAN.replace("\n", "\r")),
        ("utf16.yaml", CLEAN.replace("\n", "\r\n").encode("utf-16")),
        ("utf16be.yaml", ("\ufeff" + CLEAN).encode("utf-16-be")),
        ("short.yml", CLEAN),
        ("config.yaml", CLEAN),
        ("my folder/récipe 1.0.yaml", CLEAN),
        ("marked.yaml", f"# @package _global_\n---\n{CLEAN}...\n"),
    ],
    ids=lambda value: value if str(value).endswith(("yaml", "yml")) else "",
)
@pytest.mark.parametrize("overrides", [[], ["seed=3"]])
def test_forms_give_the_clean_result(tmp_path, name, content, overrides):
    recipe = load_recipe(written(tmp_path, content, name), overrides)
    assert recipe.settings.seed == 3
    assert recipe.data["stages"]["größe"]["value"] == 0.001


def test_a_bom_does_not_disable_a_groups_package_header(tmp_path):
    written(tmp_path, "# @package _global_\nvars: {n: 7}\n".encode("utf-8-sig"), "extra/seven.yml")
    path = written(tmp_path, "defaults: [extra: seven]\n" + CLEAN)
    assert load_recipe(path).settings.vars == {"n": 7}


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(20))
REFERENCES = "vars:\n  a0: x\n" + "".join(
    f"  a{n + 1}: ${{.a{n}}}${{vars.a{n}}}\n" for n in range(40)
)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", ["empty"]),
        ("# only a comment\n", ["empty"]),
        ("- a\n- b\n", ["line 1", "a list"]),
        (CLEAN.replace("  input:", "\tinput:"), ["line 4", "tab"]),
        (CLEAN + "  verify:\n", ["line 9", "stages.verify has no value", "`{}`"]),
        (CLEAN + "  init: {rules: {a: {type: , scheme: ones}}}\n", ["line 9", "type has no value"]),
        (CLEAN.replace("seed: ", "seed:\xa0"), ["Line 1 has a no-break space"]),
        (CLEAN + "seed: 4\n", ["line 9", "duplicate key 'seed'", "line 1"]),
        (CLEAN + "    value: 2\n", ["line 9", "'stages.größe.value'"]),
        (CLEAN + "inspect: {path: *.bn}\n", ["line 9", "Quote the pattern: '*.bn'"]),
        (CLEAN + "inspect:\n  path: *bn\n", ["line 10", "Quote the pattern: '*bn'"]),
        (CLEAN + "inspect: {path: 1.10}\n", ["inspect.path", "Quote the path", "line 9"]),
        (CLEAN + "vars: {a: ${seed}}\n", ["line 9", "Quote an interpolation"]),
        (CLEAN + "vars:\n  a: ${seed\n", ["vars.a", "line 10"]),
        (CLEAN + "vars: &v {a: *v}\n", ["line 9", "contains itself"]),
        (CLEAN + "vars: !!python/object/apply:os.getcwd []\n", ["line 9"]),
        (CLEAN.encode("utf-16-le"), ["UTF-8"]),
        (CLEAN.replace("größe", "a").encode("utf-16-le"), ["line 1", "UTF-8"]),
        (CLEAN + "vars: {a: \x1b}\n", ["line 9", "U+001B"]),
        ((CLEAN + "vars: {a: \x1b}\n").encode("utf-16"), ["line 9", "U+001B"]),
        ((CLEAN + "vars: {a: *b}\n").replace("\n", "\r\n").encode("utf-16"), ["line 9", "'*b'"]),
        (CLEAN.encode("cp1252"), ["line 6", "UTF-8"]),
        (
            CLEAN.partition("stages")[0] + "stages:\n  - verify: {}\n",
            ["stages: is a list", "line 5"],
        ),
        (CLEAN + "vars: " + "[" * 5000 + "]" * 5000, ["deeper than 32"]),
        (CLEAN + "#" * 2**20, ["larger than 1 MiB"]),
        (BOMB, ["50,000 values"]),
        (CLEAN + REFERENCES, ["50,000 values"]),
        (CLEAN.replace("[8, 4]", "[100000, 100000]"), ["inputs", "limit is 4 GiB"]),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, list) else "",
)
@pytest.mark.parametrize("overrides", [[], ["mode=prep"]])
def test_refusals_name_the_cause_and_the_line(tmp_path, content, words, overrides):
    message = refusal(written(tmp_path, content), overrides)
    assert [word for word in words if word not in message] == []


def test_a_missing_file_suggests_its_neighbour(tmp_path):
    written(tmp_path, CLEAN)
    assert "Did you mean 'recipe.yaml'" in refusal(tmp_path / "recipe.yml")


def test_names_that_yaml_takes_for_other_things_stay_names(tmp_path):
    text = CLEAN.replace("größe", "off") + "  7: {_target_: tests.pipeline.user_stages.Tag}\n"
    assert [step.name for step in load_recipe(written(tmp_path, text)).steps] == [
        "build",
        "off",
        "7",
    ]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=200)
@given(
    st.integers(0, len(CLEAN)),
    st.integers(0, 6),
    st.text("{}[]:,*&!|>'\"$-?#\t\n .0a\0", max_size=4),
)
def test_a_damaged_file_loads_or_is_refused(tmp_path, start, length, insert):
    path = written(tmp_path, CLEAN[:start] + insert + CLEAN[start + length :])
    try:
        assert load_recipe(path).steps[0].kind == "build"
    except RecipeError as error:
        assert error.problems


scalars = (
    st.none()
    | st.booleans()
    | st.integers(-1, 3)
    | st.floats()
    | st.sampled_from(["", "x", "${seed}", "conv"])
)
keys = st.sampled_from(
    ["rules", "kind", "path", "type", "shape", "before", "_target_", "fetch", "x"]
)
values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=3)
)
places = [
    "seed",
    "model",
    "inputs",
    "stages",
    "trainer",
    "data",
    "optimizer",
    "task",
    "defaults",
    "save",
]
kinds = ["build", "init", "setattr", "replace", "prune", "head", "verify"]


@settings(max_examples=250)
@given(st.sampled_from(places + kinds), values)
def test_any_value_anywhere_loads_or_is_refused(place, value):
    recipe = {"model": {"_target_": "torch.nn.ReLU"}}
    recipe |= {"stages": {place: value}} if place in kinds else {place: value}
    try:
        assert load_recipe(recipe).steps[0].kind == "build"
    except RecipeError as error:
        assert error.problems


@pytest.mark.parametrize("off", ["null", "~", "None"])
def test_a_stage_is_switched_off_by_any_spelling_of_null(tmp_path, off):
    recipe = load_recipe(written(tmp_path, f"{CLEAN}  verify: {off}\n"))
    assert list(recipe.stored["stages"]) == ["build", "größe"]


def test_a_mistake_in_an_override_is_not_blamed_on_the_file(tmp_path):
    path = written(tmp_path, CLEAN + "mode: prepp\n")
    message = refusal(path, ["seed=-1"])
    assert "seed:" in message
    assert "line 1." not in message
    assert "line 9." in message


def test_the_defaults_list_may_override_a_group_that_has_no_default(tmp_path):
    text = "defaults: [override /trainer: ddp, override /hydra/job_logging: default]\n" + CLEAN
    path = written(tmp_path, text + "trainer: {devices: 3}\n")
    trainer = load_recipe(path).settings.trainer
    assert (trainer["strategy"], trainer["devices"]) == ("ddp", 3)
    assert load_recipe(path, ["trainer=ddp_spawn"]).settings.trainer["strategy"] == "ddp_spawn"


def test_a_quoted_number_that_a_constructor_refuses_is_named(tmp_path):
    path = written(tmp_path, CLEAN.replace("out_features: 2", "out_features: '2'"))
    with pytest.raises(RecipeError, match=r"(?s)`out_features` is text.*line 2"):
        prepare(path)
