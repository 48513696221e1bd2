"""Writing a run's files."""

import json
import shutil
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from trainprep._recipe import Recipe
from trainprep._run.manifest import Manifest
from trainprep._run.runner import Run
from trainprep._storage import pretrained
from trainprep._storage.atomic import write_text
from trainprep._storage.weights import state_of, unregistered_state, write_state

MANIFEST, RECIPE, REPORT = "manifest.json", "recipe.yaml", "report.html"
WEIGHTS, UNREGISTERED, PRETRAINED = "model.safetensors", "unregistered.safetensors", "pretrained"
_RESULTS = (WEIGHTS, UNREGISTERED, PRETRAINED)
_EARLIER = "earlier"


def check_can_save(recipe: Recipe) -> None:
    """Refuse, before any work is done, a result that could not be saved as asked."""
    if recipe.settings.save.format == "pretrained":
        pretrained.check_recipe(recipe)


def save_model(run: Run, directory: Path, files: list[str]) -> None:
    """Write the model as the recipe's `save` asks, adding each name to `files` once it is whole."""
    save = run.recipe.settings.save
    _set_aside_earlier_run(directory)
    if save.weights:
        state = state_of(run.network)
        stages = [record for record in run.context.records if record["effect"] == "values"]
        written = (change.get("path") for record in stages for change in record["changes"])
        if unregistered := unregistered_state(run.network, written, state):
            write_state(directory / UNREGISTERED, unregistered)
            files.append(UNREGISTERED)
        write_state(directory / WEIGHTS, state)
        files.append(WEIGHTS)
    if save.format == "pretrained":
        pretrained.export(run.network, run.context, directory / PRETRAINED)
        files.append(PRETRAINED)


def save_records(directory: Path, manifest: Manifest, recipe: dict[str, Any] | None) -> None:
    """Write the recipe, the manifest and the report, whether the run passed or not."""
    from trainprep._report.html import render_report

    if not manifest.get("files"):
        _set_aside_earlier_run(directory)
    recipe_yaml = "" if recipe is None else OmegaConf.to_yaml(recipe)
    if recipe is not None:
        write_text(directory / RECIPE, recipe_yaml)
    text = json.dumps(manifest, indent=1, allow_nan=False, ensure_ascii=False)
    write_text(directory / MANIFEST, text + "\n")
    write_text(directory / REPORT, render_report(manifest, recipe_yaml))


def _set_aside_earlier_run(directory: Path) -> None:
    """Keep the last saved model of a reused directory whole, and never beside another manifest."""
    try:
        listed = json.loads((directory / MANIFEST).read_bytes())["files"]
        results = [name for name in _RESULTS if name in listed]
    except (OSError, ValueError, KeyError, TypeError):
        return
    if not results:
        return
    earlier = directory / _EARLIER
    earlier.mkdir(exist_ok=True)
    for name in (MANIFEST, REPORT, *_RESULTS):
        shutil.rmtree(earlier / name, ignore_errors=True)
        (earlier / name).unlink(missing_ok=True)
    if (directory / RECIPE).exists():  # copied, since it may be the file that is being run
        shutil.copyfile(directory / RECIPE, earlier / RECIPE)
    for name in (MANIFEST, REPORT, *results):
        if (directory / name).exists():
            (directory / name).rename(earlier / name)
