import fnmatch
import itertools
import re
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tests.core.trees import Tiny, holder, models, paths
from tests.zoo import ZOO
from trainprep import Context, RecipeError, Tree, select, walk
from trainprep.core import Selector, select_layers, select_tensors
from trainprep.core._walk import DROPPED
from trainprep.stages import stage_class

CONVS = ["stem", "blocks.0.conv", "blocks.1.conv"]
BLOCK = ["blocks.1", "blocks.1.conv", "blocks.1.bn", "blocks.1.act"]


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        ({"type": "conv"}, CONVS),
        ({"type": "CONV"}, CONVS),
        ({"type": "Conv2d"}, CONVS),
        ({"type": "torch.nn.Conv2d"}, CONVS),
        ({"type": nn.Conv2d}, CONVS),
        ({"type": "_ConvNd"}, [*CONVS, "up"]),
        ({"type": "dwconv"}, CONVS[1:]),
        ({"type": ["linear", "deconv"]}, ["up", "head"]),
        ({"path": "blocks.1"}, BLOCK),
        ({"path": "re:blocks.1"}, ["blocks.1"]),
        ({"path": "blocks.*.bn"}, ["blocks.0.bn", "blocks.1.bn"]),
        ({"path": "**.stem"}, ["stem"]),
        ({"path": "blocks.[!0].c?nv"}, ["blocks.1.conv"]),
        ({"type": "conv", "path": "blocks"}, CONVS[1:]),
        ({"type": "conv", "exclude": "blocks.0"}, ["stem", "blocks.1.conv"]),
        ({"type": "conv", "exclude": [{"type": "dwconv", "path": "blocks.0"}, "stem"]}, CONVS[2:]),
        ({"param": "token"}, ["token"]),
        (
            {"param": "running_*", "path": "blocks.0"},
            ["blocks.0.bn.running_mean", "blocks.0.bn.running_var"],
        ),
        ({"param": "weight", "path": "head"}, ["embed.weight"]),
        ({"param": "weight", "type": ["linear", "embedding"]}, ["embed.weight"]),
        ({"param": "*", "path": "head.bias"}, ["head.bias"]),
        ({"param": "*", "path": "stem", "exclude": {"param": "bias"}}, ["stem.weight"]),
        ({"type": ["rnn", "linear"], "optional": True}, ["head"]),
        ({"path": "nothing", "optional": True}, []),
    ],
)
def test_selects(selector, expected):
    assert paths(select(Tiny(), **selector)) == expected


def test_no_key_selects_every_module():
    model = Tiny()
    assert [node.value for node in select(model)] == list(model.modules())


def test_a_path_is_not_a_prefix_of_a_longer_name():
    model = holder(layer1=nn.ReLU(), layer10=nn.ReLU())
    assert paths(select(model, path="layer1")) == ["layer1"]


@pytest.mark.parametrize(
    ("selector", "words"),
    [
        ({"type": ["conv", "rnn"]}, "type: 'rnn' matches no layer of Tiny"),
        ({"path": ["stem", "blocs"]}, "Did you mean 'blocks'"),
        ({"path": "*.bn"}, "Did you mean '**.bn'"),
        ({"path": "head.bias"}, "That is a tensor"),
        ({"path": "re:("}, "not a valid pattern"),
        ({"param": "wieght"}, "Did you mean 'weight'"),
        ({"param": "head.weight"}, "give a path in `path`"),
        ({"exclude": "haed"}, "exclude.path: 'haed' matches no layer"),
        ({"exclude": {"pth": "head"}}, "Did you mean 'path'"),
        ({"exclude": {"param": "bias"}}, "acts on layers"),
        ({"exclude": {"type": "conv", "path": "head"}}, "exclude: nothing in Tiny"),
        ({"type": "conv", "path": "head"}, "selects nothing"),
        ({"path": []}, "empty list"),
        ({"path": 1.1}, "expected a string"),
    ],
)
def test_mistakes(selector, words):
    with pytest.raises(RecipeError) as caught:
        select(Tiny(), **selector)
    assert words in str(caught.value)


def test_the_message_for_a_mistyped_class():
    with pytest.raises(RecipeError) as caught:
        select(ZOO["resnet18"].make(), type="Conv2D")
    assert str(caught.value).splitlines() == [
        "type: 'Conv2D' matches no layer of ResNet.",
        "  Did you mean 'Conv2d' (20 layers) or the family 'conv'?",
        "  Add `optional: true` if the rule may match nothing.",
    ]


def test_every_entry_that_misses_is_reported():
    with pytest.raises(RecipeError) as caught:
        select(Tiny(), type=["conv", "Lineer"], path=["x", "stem", "y"])
    assert len(caught.value.problems) == 3


def test_what_a_cut_dropped_is_not_selected():
    model = Tiny()
    vars(model.head)[DROPPED] = "trunk"
    assert paths(select(model, path="re:embed|head")) == ["embed"]
    assert paths(select(model, type="conv", exclude="re:stem|head")) == CONVS[1:]
    with pytest.raises(RecipeError, match="only what the cut 'trunk' dropped"):
        select(model, type="linear")


def test_sites_say_whether_a_tensor_was_named():
    sites = select_tensors(Tree(Tiny()), Selector.of({"path": ["stem", "head.bias"]}))
    named = {site.path: site.named for site in sites}
    assert named == {"stem.weight": False, "stem.bias": False, "head.bias": True}


def test_a_parametrized_tensor_belongs_to_its_layer():
    model = holder(fc=nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)))
    originals = [f"fc.parametrizations.weight.original{index}" for index in range(2)]
    assert paths(select(model, type="linear", param="weight")) == originals
    assert paths(select(model, path="fc.weight", param="*")) == originals


def glob_takes(pattern, segments):
    if not pattern:
        return True
    if pattern[0] == "**":
        return any(glob_takes(pattern[1:], segments[skip:]) for skip in range(len(segments) + 1))
    first = bool(segments) and fnmatch.fnmatchcase(segments[0], pattern[0])
    return first and glob_takes(pattern[1:], segments[1:])


globs = st.lists(
    st.sampled_from(["a", "b", "é", "a*", "*b", "?", "*", "**"]), min_size=1, max_size=3
)


@given(models(), globs)
def test_globs_agree_with_a_plain_definition(model, pattern):
    expected = [
        node.path
        for node in walk(model, predicate=lambda node: node.kind == "module")
        if any(glob_takes(pattern, alias.split(".") if alias else []) for alias in node.aliases)
    ]
    assert paths(select(model, path=".".join(pattern), optional=True)) == expected


@given(models(), globs, globs)
def test_lists_unite_keys_intersect_and_exclude_subtracts(model, first, second):
    def chosen(**selector):
        return set(paths(select(model, **selector, optional=True)))

    first, second = ".".join(first), ".".join(second)
    assert chosen(path=[first, second]) == chosen(path=first) | chosen(path=second)
    assert chosen(path=first, type="linear") == chosen(path=first) & chosen(type="linear")
    assert chosen(path=first, exclude=second) == chosen(path=first) - chosen(path=second)


def test_excluding_a_block_by_type_spares_the_tensors_inside_it():
    found = select(Tiny(), param="bias", exclude={"type": "Block"})
    assert paths(found) == ["stem.bias", "up.bias", "head.bias"]
    found = select(Tiny(), type="conv", param="*", exclude={"type": "Block", "param": "bias"})
    assert paths(found) == ["stem.weight", "stem.bias", *(f"{c}.weight" for c in CONVS[1:])]


@pytest.mark.parametrize("selector", [{"type": "Block"}, {"path": "re:blocks.0"}])
def test_a_block_without_tensors_of_its_own_says_how_to_reach_inside(selector):
    with pytest.raises(RecipeError, match=r"such as 'blocks\.0' hold their tensors in inner"):
        select(Tiny(), param="weight", **selector)


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        ({"type": "Block", "path": "re:blocks.1"}, BLOCK),
        ({"path": "re:blocks.1"}, ["blocks.1"]),
        ({"type": "Block", "exclude": ["blocks.0", {"type": "norm"}]}, [*BLOCK[:2], BLOCK[3]]),
        ({"type": "conv", "exclude": {"type": "Block"}}, ["stem"]),
    ],
)
def test_a_block_can_take_its_layers_and_their_tensors_along(selector, expected):
    tree, selector = Tree(Tiny()), Selector.of({**selector, "optional": True})
    assert paths(select_layers(tree, selector, blocks=True)) == expected
    inside = [node for node in tree.tensors if node.owner.path in expected]
    assert [site.tensor for site in select_tensors(tree, selector, blocks=True)] == inside


def test_param_picks_among_the_tensors_that_a_block_takes_along():
    selector = Selector.of({"type": "Block", "param": "running_var"})
    found = select_tensors(Tree(Tiny()), selector, blocks=True)
    assert paths(found) == ["blocks.0.bn.running_var", "blocks.1.bn.running_var"]


def count_calls(function):
    calls = itertools.count()
    sys.setprofile(lambda *event: next(calls))
    try:
        function()
    finally:
        sys.setprofile(None)
    return next(calls)


@pytest.mark.parametrize(
    ("kind", "rule"),
    [
        ("init", {"scheme": "normal", "bias": 0}),
        ("init", {"scheme": "zeros", "type": "Linear", "param": "bias", "only_last": True}),
        ("init", {"scheme": "normal", "bias": 0, "exclude": "0.bias"}),
        ("setattr", {"set": {"requires_grad": False, "training": False, "bias": 0}}),
    ],
)
def test_rules_with_exact_paths_cost_what_they_select(kind, rule):
    def calls(count):
        model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(2 * count)))
        rules = {f"rule{at}": {"path": str(2 * at + 1), **rule} for at in range(count)}
        stage = stage_class(kind)(rules=rules)
        stage.context = Context(0, {}, None)
        re.purge()
        return count_calls(lambda: stage.plan(model, stage.context))

    calls(1)
    assert calls(100) < 11 * calls(10)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("**.v_porj", "**.v_proj"), ("*.atn.*_proj", "*.attn.*_proj"), ("**.v_prj*", "**.v_proj*")],
)
def test_a_typo_in_a_glob_is_mended(typed, meant):
    attention = nn.ModuleDict({name: nn.Linear(1, 1) for name in ("k_proj", "v_proj")})
    with pytest.raises(RecipeError) as caught:
        select(nn.Sequential(nn.ModuleDict({"attn": attention})), path=typed)
    assert f"Did you mean {meant!r}" in str(caught.value)
