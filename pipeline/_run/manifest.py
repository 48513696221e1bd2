"""The manifest: what a run did, as strict JSON."""

import sys
from collections.abc import Mapping
from importlib import metadata
from typing import TYPE_CHECKING, Any, TypeGuard

from trainprep import __version__
from trainprep._protocol.plain import strict
from trainprep.core._errors import RecipeError

if TYPE_CHECKING:
    from trainprep.core._walk import Tree

FORMAT = 1
Manifest = dict[str, Any]
Record = dict[str, Any]

_LISTS = ("changes", "findings", "summary")


def new_manifest(mode: str, seed: int | None = None) -> Manifest:
    """The manifest of a run that has not ended, which counts as an error until it has."""
    return {
        "format": FORMAT,
        "status": "error",
        "mode": mode,
        "seed": seed,
        "versions": {"trainprep": __version__, "torch": _torch_version()},
        "model": None,
        "parameters": {},
        "metrics": {},
        "stages": [],
    }


def _torch_version() -> str:
    """A wrong recipe gets its manifest before torch is imported."""
    torch = sys.modules.get("torch")
    return str(torch.__version__) if torch else metadata.version("torch")


def new_record(name: str, kind: str, effect: str) -> Record:
    lists: Record = {key: [] for key in _LISTS}
    head = {"name": name, "kind": kind, "effect": effect, "status": "skipped", "seconds": 0.0}
    return {**head, **lists, "metrics": {}, "details": {}}


def add_to_record(record: Record, outcome: Any) -> None:
    """Merge a plan, or what `apply` returned, into a stage's record."""
    outcome = strict(outcome)
    if isinstance(outcome, list):
        outcome = {"changes": outcome} if _names_paths(outcome) else {"plan": outcome}
    if not isinstance(outcome, Mapping):
        return
    for key, value in outcome.items():
        if key == "changes":
            changes = ({"path": c} if isinstance(c, str) else c for c in value)
            record[key] += [{**change, "rule": change.get("rule")} for change in changes]
        elif key in _LISTS:
            record[key] += value if isinstance(value, list) else [value]
        elif key == "metrics":
            record[key] |= value
        elif key == "unknown":
            record[key] = f"{record[key]} {value}" if record.get(key) and value else value
        else:
            record["details"][key] = value


def _names_paths(items: list[Any]) -> bool:
    return all(isinstance(item, dict) and "path" in item for item in items)


def passed(record: Record | None) -> TypeGuard[Record]:
    return record is not None and record["status"] == "passed"


def errors_of(record: Record) -> list[dict[str, Any]]:
    return [found for found in record["findings"] if found.get("severity") == "error"]


def describe_error(error: BaseException) -> dict[str, str]:
    """The manifest's `error`. Its `kind` is `recipe` for a mistake in the recipe or its files."""
    return {
        "kind": "recipe" if isinstance(error, RecipeError) else "other",
        "type": type(error).__name__,
        "message": "\n".join([str(error), *getattr(error, "__notes__", [])]),
    }


def count_parameters(tree: "Tree") -> tuple[int, int]:
    """The number of parameters, and of trainable ones."""
    from torch import nn

    sized = [n.value for n in tree.parameters if not nn.parameter.is_lazy(n.value)]
    return sum(p.numel() for p in sized), sum(p.numel() for p in sized if p.requires_grad)
