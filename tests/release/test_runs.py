"""The release's run directories still load, and its recipes still give the same records."""

import json

import pytest
import torch

import trainprep
from tests.release.cases import CASES, run, state_of

RECORDED = ("name", "kind", "effect", "status", "changes", "details", "findings", "metrics")


def differences(old, new, path, *, may_grow):
    """Where `new` departs from `old`. With `may_grow`, its dicts may have further keys."""
    if isinstance(old, dict) and isinstance(new, dict):
        yield from (f"{path}.{key} is gone" for key in old if key not in new)
        yield from (f"{path}.{key} is new" for key in new if key not in old and not may_grow)
        for key in old.keys() & new.keys():
            yield from differences(old[key], new[key], f"{path}.{key}", may_grow=may_grow)
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, f"{path}.{index}", may_grow=may_grow)
    else:
        wanted = pytest.approx(old, rel=1e-3, abs=1e-5) if isinstance(old, float) else old
        if type(new) is not type(old) or new != wanted:
            yield f"{path} was {old!r}, and is {new!r}"


def records(directory):
    return json.loads((directory / "manifest.json").read_text(encoding="utf-8"))["stages"]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("handed_in", [False, True])
def test_load_replays_a_released_run(released, name, handed_in):
    case, expected = CASES[name], torch.load(released / name / "expected.pt")
    original = case.original() if handed_in else None
    trust = not handed_in or "replace" in case.stages
    model = trainprep.load(released / name / "run", model=original, trust=trust)
    torch.testing.assert_close(case.outputs(model), expected["outputs"], atol=1e-4, rtol=1e-4)
    assert state_of(model) == expected["state"]


@pytest.mark.parametrize("name", CASES)
def test_a_recipe_gives_the_released_records(released, name, tmp_path):
    found = []
    today = records(run(CASES[name], tmp_path))
    for old, new in zip(records(released / name / "run"), today, strict=True):
        kept = {key: old[key] for key in RECORDED}
        found += differences(kept, new, old["name"], may_grow=True)
        if old.get("plan") is not None:
            found += differences(old["plan"], new["plan"], f"{old['name']}.plan", may_grow=False)
    assert found == []


@pytest.mark.parametrize(
    ("new", "may_grow", "count"),
    [
        ({"a": [1.00001], "b": 2}, True, 0),
        ({"a": [1.0], "b": 2}, False, 1),
        ({"a": [1.1]}, True, 1),
        ({"a": []}, True, 1),
        ({}, True, 1),
    ],
)
def test_what_counts_as_a_difference(new, may_grow, count):
    assert len(list(differences({"a": [1.0]}, new, "", may_grow=may_grow))) == count
