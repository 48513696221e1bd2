"""Writing overrides for a recipe that is composed already, and reading what they make of it."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from omegaconf import OmegaConf

from trainprep._compat.hydra import apply_overrides
from trainprep._protocol.remedy import Remedy
from trainprep._recipe.recipe import Recipe, check_recipe
from trainprep._recipe.typed import check_overrides

_PLAIN = re.compile(r"(?!(null|none|true|false|inf|nan)$)[a-z_][\w.]*", re.IGNORECASE | re.ASCII)


def overrides_for(remedy: Remedy, recipe: Recipe, before: str, handed_in: bool) -> list[str]:
    """The remedy as it is typed after the run's own overrides. New stages go `before` that one."""
    stages = recipe.composed["stages"] if recipe.composed else {}
    overrides = []
    edits = {f"stages.{stage}.rules.{rule}": keys for (stage, rule), keys in remedy.edits.items()}
    # Init comes first, as it treats frozen weights in another way.
    kinds = sorted({kind for kind, _ in remedy.rules})
    build, second, *_ = recipe.steps
    if "init" in kinds and second.name == before and not handed_in:
        # Before an init, build defers its draws, and so would give all other tensors new values.
        edits[f"stages.{build.name}"] = {"defer": False}
    for where, keys in edits.items():
        for key, value in _leaves(keys, where):
            overrides.append(f"{'' if _has(recipe.data, key) else '+'}{key}={_spelled(value)}")
    for kind in kinds:
        names = (f"fix_{kind}_{n}" if n > 1 else f"fix_{kind}" for n in itertools.count(1))
        name = next(name for name in names if name not in stages)
        rules = {rule: keys for (of, rule), keys in remedy.rules.items() if of == kind}
        entry = {"kind": kind, "before": before, "rules": rules}
        overrides.append(f"+stages.{name}={_spelled(entry)}")
    return overrides


def amended(recipe: Recipe, overrides: Sequence[str]) -> Recipe:
    """The recipe of a run with these further overrides, none of which chooses from a group."""
    check_overrides(overrides)
    config = OmegaConf.create(recipe.composed or {})
    OmegaConf.set_struct(config, True)
    apply_overrides(config, overrides)
    return check_recipe(config, recipe.document, handed_in=True)


def _leaves(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, Mapping):
        yield key, value
        return
    for name, inner in value.items():
        yield from _leaves(inner, f"{key}.{name}")


def _has(data: Any, key: str) -> bool:
    for name in key.split("."):
        if not isinstance(data, Mapping) or name not in data:
            return False
        data = data[name]
    return True


def _spelled(value: Any) -> str:
    """In Hydra's grammar, with double quotes, so that a shell's single ones can go around it."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {_spelled(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_spelled, value)) + "]"
    if isinstance(value, str):
        return value if _PLAIN.fullmatch(value) else '"' + value.replace('"', r"\"") + '"'
    return "null" if value is None else str(value).lower()
