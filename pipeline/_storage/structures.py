"""Comparing what a saved run did to a network with what a network has been through."""

import difflib
import json
from typing import Any

from trainprep._run.history import Past, Saved
from trainprep._run.manifest import Record
from trainprep.core._errors import RecipeError, problem


def passed(record: dict[str, Any] | None) -> bool:
    return record is not None and record["status"] == "passed"


def structure_of(saved: Saved | None) -> list[tuple[str, str, Any]]:
    past = Past(saved)
    done = (record for record in past.left if record["effect"] == "structure" and passed(record))
    return [(record["name"], record["kind"], past.options(record)) for record in done]


def is_same(stored: list[Any], wanted: list[Any]) -> bool:
    return [stage[1:] for stage in stored] == [stage[1:] for stage in wanted]


def require_same(stored: list[Any], wanted: list[Any], key: str, whose: str, hint: str) -> None:
    if is_same(stored, wanted):
        return
    marked = difflib.ndiff(_lines(stored), _lines(wanted))
    lines = [line for line in marked if line[0] in "-+"]
    text = f"the checkpoint (-) was saved with another structure than {whose} (+) has."
    raise RecipeError(problem(key, text, *lines, hint))


def _lines(stages: list[tuple[str, str, Any]]) -> list[str]:
    def flat(key: str, value: Any) -> list[str]:
        if isinstance(value, dict) and value:
            return [line for name in value for line in flat(f"{key}.{name}", value[name])]
        return [f"{key}: {json.dumps(value, ensure_ascii=False)}"]

    entries = ((name, options or {"kind": kind}) for name, kind, options in stages)
    return [line for name, options in entries for line in flat(f"stages.{name}", options)]


def not_applied(stored: Saved, earlier: Saved | None) -> list[Record]:
    """The records of `stored`, less those of stages that the network has been through."""
    theirs, ours = Past(stored), Past(earlier)
    done = [(record["kind"], ours.options(record)) for record in ours.left if passed(record)]
    records = []
    for record in theirs.left:
        if (stage := (record["kind"], theirs.options(record))) in done:
            done.remove(stage)
        else:
            records.append(record)
    return records
