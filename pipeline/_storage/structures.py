"""Comparing the structure that a saved run gave a network with another."""

import difflib
import json
from typing import Any

from trainprep._run.history import Applied
from trainprep.core._errors import RecipeError, problem

#: Structure stages in their order, each with its name.
Structure = list[tuple[str, Applied]]


def is_same(stored: Structure, wanted: Structure) -> bool:
    return [stage for _, stage in stored] == [stage for _, stage in wanted]


def require_same(stored: Structure, wanted: Structure, key: str, whose: str, hint: str) -> None:
    if is_same(stored, wanted):
        return
    marked = difflib.ndiff(_lines(stored), _lines(wanted))
    lines = [line for line in marked if line[0] in "-+"]
    text = f"the checkpoint (-) was saved with another structure than {whose} (+) has."
    raise RecipeError(problem(key, text, *lines, hint))


def _lines(stages: Structure) -> list[str]:
    def flat(key: str, value: Any) -> list[str]:
        if isinstance(value, dict) and value:
            return [line for name in value for line in flat(f"{key}.{name}", value[name])]
        return [f"{key}: {json.dumps(value, ensure_ascii=False)}"]

    entries = ((name, stage.options or {"kind": stage.kind}) for name, stage in stages)
    return [line for name, options in entries for line in flat(f"stages.{name}", options)]
