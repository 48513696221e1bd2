"""`save.format: pretrained`: a folder that transformers opens alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainprep._protocol import Context
from trainprep._recipe import Recipe
from trainprep._storage.atomic import replacing, scratch_beside
from trainprep._storage.secrets import hide_in_files
from trainprep.core._batch import Batch
from trainprep.core._cut import needs_runtime
from trainprep.core._errors import RecipeError, listing, problem
from trainprep.core._trace.compare import difference
from trainprep.core._trace.probe import placement, probe
from trainprep.core._values import copied
from trainprep.core._walk import unwrap

_KEY = "save.format"
_OTHERWISE = "Leave `save.format` out, and open the run with trainprep.load."


def check_recipe(recipe: Recipe) -> None:
    for step in recipe.steps:
        cuts = step.kind == "prune" and (step.options.get("fetch") or step.options.get("feed"))
        if cuts or step.kind == "head":
            raise _needs_trainprep(f"the stage {step.name!r}")


def _needs_trainprep(cause: str) -> RecipeError:
    text = f"after {cause} the model needs trainprep to run, so transformers cannot open it alone."
    hint = "To shorten a model and keep its head, use prune's `remove`."
    return RecipeError(problem(_KEY, text, hint, _OTHERWISE))


def export(model: nn.Module, context: Context, folder: Path, environment: dict[str, str]) -> None:
    """Write the folder. It appears only once a reloaded copy has given the same outputs."""
    with replacing(folder) as scratch:
        _write_checked(model, context, scratch, environment)


def rehearse_export(
    model: nn.Module, context: Context, folder: Path, environment: dict[str, str]
) -> None:
    """Fail as `export` would, and leave nothing."""
    with scratch_beside(folder) as scratch:
        _write_checked(model, context, scratch, environment)


def _write_checked(
    model: nn.Module, context: Context, scratch: Path, environment: dict[str, str]
) -> None:
    network: Any = unwrap(model)
    if not hasattr(network, "save_pretrained"):
        text = f"`pretrained` is for transformers' models, and {type(network).__name__} is none."
        raise RecipeError(problem(_KEY, text, _OTHERWISE))
    if needs_runtime(network):
        raise _needs_trainprep("its cut")
    with _quiet_transformers():
        network.save_pretrained(scratch)
        if not (scratch / "config.json").exists():
            text = f"{type(network).__name__} saves no whole model, as with peft's adapters."
            raise RecipeError(problem(_KEY, text, "Merge them into the model first.", _OTHERWISE))
        hide_in_files(scratch.glob("*config.json"), environment)
        reloaded = _reloaded(network, scratch)
        if context.has_batches:
            batch = context.example(network, _KEY)
        else:
            batch = Batch(kwargs=network.dummy_inputs).to(*placement(network))
        reloaded.to(placement(network)[0])
        if found := difference(_outputs(reloaded, batch), _outputs(network, batch)):
            text = "a reload computes other outputs: a stage changed what no config records."
            raise RecipeError(problem(_KEY, text, f"Its output {found}.", _OTHERWISE))


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    from transformers.utils import logging

    shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            logging.enable_progress_bar()


def _reloaded(network: Any, folder: Path) -> Any:
    options = {"output_loading_info": True, "ignore_mismatched_sizes": True}
    try:
        reloaded, info = type(network).from_pretrained(folder, dtype=network.dtype, **options)
    except Exception as error:
        text = f"{type(network).__name__}.from_pretrained cannot open what was saved."
        reason = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
        raise RecipeError(problem(_KEY, text, reason, _OTHERWISE)) from error
    lines = [
        f"{kind.capitalize()}: {listing(sorted(map(str, keys)))}."
        for kind in ("missing", "unexpected", "mismatched")
        if (keys := info.get(f"{kind}_keys"))
    ]
    if lines:
        text = "the model's config no longer describes its tensors, so it would not reload."
        raise RecipeError(problem(_KEY, text, *lines, _OTHERWISE))
    return reloaded


def _outputs(model: nn.Module, batch: Batch) -> Any:
    with probe(model, training=False), torch.no_grad():
        return copied(batch.to().run(model))
