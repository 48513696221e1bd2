"""`save.format: pretrained`: a folder that transformers opens alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from trainprep._compat.transformers import kernels_of
from trainprep._protocol import Context
from trainprep._recipe import Recipe
from trainprep._run.manifest import Record
from trainprep._run.reload import RELOAD_CHECKS, eval_outputs, output_fault
from trainprep._storage.atomic import replacing, scratch_beside
from trainprep._storage.secrets import hide_in_files
from trainprep.core._configs import dummy_batch, first_line
from trainprep.core._cut import needs_runtime
from trainprep.core._errors import RecipeError, listing, problem
from trainprep.core._trace.probe import placement
from trainprep.core._walk import Tree, unwrap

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
        try:
            getattr(getattr(network, "config", None), "validate", lambda: None)()
        except Exception as error:
            text = "transformers refuses to save the model's config."
            raise RecipeError(problem(_KEY, text, first_line(error), _OTHERWISE)) from error
        network.save_pretrained(scratch)
        if not (scratch / "config.json").exists():
            text = f"{type(network).__name__} saves no whole model, as with peft's adapters."
            raise RecipeError(problem(_KEY, text, "Merge them into the model first.", _OTHERWISE))
        if context.processor is not None:
            context.processor.save_pretrained(scratch)
        hide_in_files(scratch.glob("*config.json"), environment)
        try:
            _check_reload(network, context, scratch)
        except RecipeError as error:
            reasons = [f"{record['name']}: {found['message']}" for record, found in _told(context)]
            explained = (each.with_hints(*reasons, _OTHERWISE) for each in error.problems)
            raise RecipeError(*explained) from error.__cause__


def _told(context: Context) -> Iterator[tuple[Record, dict[str, Any]]]:
    """What the stages have said against a reload."""
    for record in context.records:
        yield from ((record, f) for f in record["findings"] if f.get("check") in RELOAD_CHECKS)


def _check_reload(network: Any, context: Context, folder: Path) -> None:
    reloaded = _reloaded(network, folder).to(placement(network)[0])
    batch = context.example(network, _KEY) if context.has_batches else dummy_batch(network)
    if batch is None:
        text = "needs an example batch, to compare the outputs of a reload."
        raise RecipeError(problem(_KEY, text, "Add `inputs` or `data`."))
    if fault := output_fault(reloaded, batch, eval_outputs(network, batch)):
        raise RecipeError(problem(_KEY, f"{fault}: a stage changed what no config records."))
    # A setting such as an attention window shows only on inputs longer than the example.
    trees = Tree(network, tensors=False), Tree(reloaded, tensors=False)
    for path in (path for _, found in _told(context) for path in found.get("attributes", ())):
        layer, _, name = path.rpartition(".")
        ours, theirs = (getattr(getattr(t.get(layer), "value", None), name, None) for t in trees)
        if ours != theirs:
            raise RecipeError(problem(_KEY, f"a reload has {theirs!r} for {path}, not {ours!r}."))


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
    options |= kernels_of(network.config)
    try:
        reloaded, info = type(network).from_pretrained(folder, dtype=network.dtype, **options)
    except Exception as error:
        text = f"{type(network).__name__}.from_pretrained cannot open what was saved."
        raise RecipeError(problem(_KEY, text, first_line(error))) from error
    lines = [
        f"{kind.capitalize()}: {listing(sorted(map(str, keys)))}."
        for kind in ("missing", "unexpected", "mismatched")
        if (keys := info.get(f"{kind}_keys"))
    ]
    if lines:
        text = "the model's config no longer describes its tensors, so it would not reload."
        raise RecipeError(problem(_KEY, text, *lines))
    return reloaded
