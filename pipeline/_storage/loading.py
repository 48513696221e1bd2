"""Opening a run directory or a checkpoint."""

import json
import os
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainprep import _history
from trainprep._manifest import FORMAT
from trainprep._plain import escaped
from trainprep._recipe import Recipe, load_recipe
from trainprep._recipe.compose import as_config
from trainprep._recipe.files import Document, read_document
from trainprep._recipe.resolve import resolve, unredacted
from trainprep._runner import REPLAYED, Run
from trainprep._storage.run_directory import MANIFEST, RECIPE, UNREGISTERED, WEIGHTS
from trainprep._storage.weights import State, below, damaged, read_state, restore_state
from trainprep._targets import targets_in
from trainprep.core._errors import Problems, RecipeError, problem
from trainprep.core._random import isolated_rng
from trainprep.core._walk import Tree


@dataclass(frozen=True)
class _Stored:
    #: `format`, `recipe` and `manifest`; from a checkpoint also `root`.
    run: dict[str, Any]
    state: State
    unregistered: State = field(default_factory=dict)


def load(
    run_dir_or_ckpt: str | os.PathLike[str], model: nn.Module | None = None, trust: bool = False
) -> nn.Module:
    """The model that a run directory or a Lightning checkpoint holds, as it was prepared.

    Args:
        model: a freshly constructed original, on which the saved structure and attributes are
            replayed. For a checkpoint it may be the network or the whole LightningModule.
        trust: allow running the saved recipe's `_target_`s, and unpickling a checkpoint that
            holds more than plain data. Both can run any code.
    """
    path = Path(run_dir_or_ckpt).expanduser()
    if path.name in (MANIFEST, WEIGHTS, RECIPE):
        path = path.parent
    stored = _read_directory(path) if path.is_dir() else _read_checkpoint(path, trust)
    root = stored.run.get("root") or ""
    if root and model is not None and hasattr(model, "training_step"):
        replay(stored.run, Tree(model)[root].value, trust=trust)
        restore_state(model, stored.state, {}, path)
        return model
    model = replay(stored.run, model, trust=trust)
    restore_state(model, below(stored.state, root), stored.unregistered, path)
    return model


def replay(saved: dict[str, Any], model: nn.Module | None, *, trust: bool = True) -> nn.Module:
    """Give a fresh model a saved run's structure and attributes; construct it if it is None."""
    check_format(saved, "the checkpoint")
    records = {record["name"]: record for record in saved["manifest"]["stages"]}
    with isolated_rng():
        recipe = _replayed_recipe(saved["recipe"], records, model is not None, trust)
    run = Run(recipe, model)
    if model is None:
        # Whether build defers its fills, and so the bits of what is not saved, depends on these.
        run.context.recipe = {**run.context.recipe, "stages": saved["recipe"]["stages"]}
        run.construct()
    for step in recipe.steps[1:]:
        run.replay(step, records[step.name])
    run.context.settle()
    assert run.model is not None
    _history.remember(run.model, saved, trained=True)
    return run.model


def _replayed_recipe(
    saved: dict[str, Any], records: dict[str, Any], handed_in: bool, trust: bool
) -> Recipe:
    """The part of a saved recipe that gives a model its shape."""
    plans = {n: r["plan"] for n, r in records.items() if r["effect"] in REPLAYED and "plan" in r}
    if not handed_in and saved.get("model") is None:
        hint = "Pass a freshly constructed one: trainprep.load(path, model=...)."
        raise RecipeError(problem("model", "was handed to the saved run, not constructed.", hint))
    build = next(iter(saved["stages"]))
    wanted = ["seed", *([] if handed_in else ["model"]), *(f"stages.{name}" for name in plans)]
    # Only these are resolved: the other keys may need variables that are not set here.
    problems = Problems()
    resolved = resolve(as_config(Document(saved)), problems).data
    problems.found = [m for m in problems.found if m.startswith(tuple(f"{k}." for k in wanted))]
    problems.raise_any()
    defer = {k: v for k, v in resolved["stages"][build].items() if k in ("kind", "defer")}
    data: dict[str, Any] = {key: resolved.get(key) for key in wanted if "." not in key}
    data["stages"] = {name: resolved["stages"][name] for name in plans}
    planned = {"stages": {name: unredacted(plan, f"stages.{name}") for name, plan in plans.items()}}
    targets = {str(target): key for key, target in [*targets_in(planned), *targets_in(data)]}
    if targets and not trust:
        lines = [f"{key}: {target}" for target, key in targets.items()]
        hint = "Pass trust=True if you trust where it came from"
        hint += "." if handed_in else ", or model=, a freshly constructed original."
        raise RecipeError(
            problem("", "Loading would run code that the saved recipe names:", *lines, hint)
        )
    data["stages"] = {"build": {} if handed_in else {**defer, "kind": "build"}, **data["stages"]}
    return load_recipe(escaped(data), handed_in=handed_in)


def check_format(data: Any, source: object) -> None:
    number = data.get("format") if isinstance(data, dict) else None
    if not isinstance(number, int):
        raise RecipeError(problem(str(source), "has no `format`, so trainprep did not write it."))
    if number > FORMAT:
        text = f"has format {number}, and this trainprep reads up to format {FORMAT}."
        raise RecipeError(problem(str(source), text, "Upgrade trainprep to open this newer file."))


def _read_directory(directory: Path) -> _Stored:
    file = directory / MANIFEST
    try:
        manifest = json.loads(file.read_bytes())
    except FileNotFoundError:
        hint = "Name one run's directory (in a sweep, a job's), or a checkpoint file."
        raise RecipeError(problem(str(directory), f"has no {MANIFEST}.", hint)) from None
    except ValueError as error:
        raise damaged(file, error) from None
    check_format(manifest, file)
    files = manifest.get("files", [])
    if WEIGHTS not in files:
        passed = manifest.get("status") == "passed"
        why = "had save.weights=false, or only planned" if passed else "did not pass"
        raise RecipeError(problem(str(directory), f"holds no {WEIGHTS}: that run {why}."))
    recipe = read_document(directory / RECIPE).data
    stages = recipe.get("stages")
    if not isinstance(stages, dict) or [*map(str, stages)] != [
        r["name"] for r in manifest["stages"]
    ]:
        raise damaged(directory / RECIPE, f"its stages are not those of {MANIFEST}")
    return _Stored(
        {"format": manifest["format"], "recipe": recipe, "manifest": manifest},
        read_state(directory / WEIGHTS),
        read_state(directory / UNREGISTERED) if UNREGISTERED in files else {},
    )


def _read_checkpoint(path: Path, trust: bool) -> _Stored:
    if not path.exists():
        raise RecipeError(problem(str(path), "there is no such run directory or checkpoint."))
    try:
        checkpoint = torch.load(path, "cpu", weights_only=not trust)
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            hint = "Pass trust=True if you trust where it came from."
            text = "holds pickled objects, and opening those can run code."
            raise RecipeError(problem(str(path), text, hint)) from error
        raise damaged(path, error) from error
    if not isinstance(checkpoint, dict) or "trainprep" not in checkpoint:
        hint = "To start from its weights, name it in `stages.build.weights`."
        raise RecipeError(problem(str(path), "was not saved with trainprep's callbacks.", hint))
    check_format(checkpoint["trainprep"], path)
    return _Stored(checkpoint["trainprep"], checkpoint["state_dict"])
