"""Patterns that would keep `re` backtracking."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainprep import RecipeError
from trainprep.core import _regex
from trainprep.core._globs import name_matcher, path_matcher

PATH = "model.language_model.encoder_layers.11.self_attention_with_a_long_name.query_projection"


@pytest.mark.parametrize(
    "start",
    [
        r"re:(\w+\.?)+",
        r"re:((.*)*)*",
        r"re:(.|\w|[a-z])+",
        r"re:(?i)(?=(.+)+A)(.{1,9}){1,99}",
        "re:" + ".*" * 30,
        "re:" + ".?" * 99,
        "re:" + r"(.|\w|)" * 99,
        "**." * 40 + "*",
        "**.*?*?*?*?*?*?*?*?*?*?*?*?*",
    ],
)
def test_a_catastrophic_pattern_gets_the_right_answer(start):
    matches = path_matcher(start + (r"\.lora" if start.startswith("re:") else ".lora"))
    assert not matches(PATH) and matches(f"{PATH}.lora")


def test_so_does_one_for_a_tensors_name():
    assert not name_matcher("*a" * 20 + "b")("a" * 60)
    assert name_matcher("re:(a+)+")("a" * 60) and not name_matcher("re:(a+)+b")("a" * 60)


@pytest.mark.parametrize(
    "pattern", ["(.*){1000000}", "((((.?){80}){80}){80}){80}", "a{99999999999999999999}"]
)
def test_what_cannot_be_bounded_is_refused(pattern):
    with pytest.raises(re.error, match="too much"):
        path_matcher(f"re:{pattern}")


def test_the_time_has_a_limit(monkeypatch):
    monkeypatch.setattr(_regex, "SECONDS", 0.05)
    with pytest.raises(RecipeError, match="to match, the limit"):
        path_matcher(r"re:(.|\w|[a-z])+\.\d")(PATH)


@pytest.mark.parametrize(
    "pattern",
    [
        r"(\w+\.)+(\d)\.\2",
        r"(?P<a>\w\.)+(?P=a)\d",
        r"(?x) (\w \.?) +",
        r"(?i:A)(\.\d)++",
        r"(a)?(?(1).*)",
    ],
)
def test_all_of_pythons_syntax_works(pattern):
    assert path_matcher(f"re:{pattern}")("a.1.1") or path_matcher(f"re:{pattern}")("a.a.1")
    assert not path_matcher(f"re:{pattern}")("b-1")


repeats = st.sampled_from(["", "", "*", "+", "?", "*?", "{2}", "{,2}", "{1,3}?", "{2,}"])
letters = st.sampled_from(["a", "b", ".", r"\.", r"\w", "[^a]", "[]b]", r"\x61", "{"])
places = st.sampled_from(["^", "$", r"\b", "(?<=a)", "(?<!b)", "(?=a)", r"(?!.*\.)", ""])
patterns = st.recursive(
    st.builds(str.__add__, letters, repeats) | places,
    lambda inner: st.builds("({}{}{}){}".format, inner, st.sampled_from(["", "|"]), inner, repeats),
    max_leaves=5,
)


@settings(max_examples=300)
@given(patterns, st.lists(st.text("ab.", max_size=5), min_size=5, max_size=5))
def test_the_answers_are_those_of_re(pattern, texts):
    pattern = f"(?:{pattern}){{1}}"
    for text in texts:
        assert bool(path_matcher(f"re:{pattern}")(text)) == bool(re.fullmatch(pattern, text))
