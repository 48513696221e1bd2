"""`save.format`: folders for other libraries. Each appears once a reload has given the outputs."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path

from trainprep._recipe import Recipe
from trainprep._run.runner import Run
from trainprep._run.shards import is_sharded
from trainprep._run.sources import task_name
from trainprep._storage import adapter, pretrained
from trainprep._storage.atomic import replacing, scratch_beside
from trainprep._storage.contents import ADAPTER, PRETRAINED, UNREGISTERED, WEIGHTS
from trainprep._storage.copies import as_if_trained, unsharded_copy
from trainprep._storage.exporting import KEY, OTHERWISE, Export
from trainprep._storage.merge import has_adapters
from trainprep._storage.scratch import Scratch
from trainprep._storage.secrets import hide_in_files
from trainprep._storage.weights import read_state
from trainprep.core._cut import needs_runtime
from trainprep.core._errors import RecipeError, problem
from trainprep.core._random import derive_seed, isolated_rng
from trainprep.core._trace.probe import copying_at_most
from trainprep.core._walk import unwrap

#: By the format, which is also the folder's name.
#: Copies of all tensors up to a probe's usual limit could add up to the whole of a sharded model.
_FEW = 1 << 14
_WRITERS = {PRETRAINED: pretrained.write, ADAPTER: adapter.write}
#: The models of these come without adapters.
_PLAIN = ("transformers.", "timm.", "torchvision.", "torch.", "trainprep.models.")


def check_recipe(recipe: Recipe) -> None:
    """Refuse an export that the recipe alone shows to be impossible."""
    kind = recipe.settings.save.format
    for step in recipe.steps:
        cuts = step.kind == "prune" and (step.options.get("fetch") or step.options.get("feed"))
        if cuts or step.kind == "head":
            raise _needs_trainprep(kind, f"the stage {step.name!r}")
    is_plain = (recipe.settings.model or {}).get("_target_", "").startswith(_PLAIN)
    is_ours = all(step.cls.__module__.startswith("trainprep.") for step in recipe.steps)
    if kind == ADAPTER and is_plain and is_ours and all(s.kind != "lora" for s in recipe.steps):
        raise adapter.no_adapters()


def _needs_trainprep(kind: str, cause: str) -> RecipeError:
    reader = "PEFT" if kind == ADAPTER else "transformers"
    text = f"after {cause} the model needs trainprep to run, so {reader} cannot open it alone."
    hints = [
        "For a classifier, use the library's own, such as AutoModelForSequenceClassification.",
        "To shorten a model and keep its head, use prune's `remove`." * (kind == PRETRAINED),
    ]
    return RecipeError(problem(KEY, text, *hints, OTHERWISE))


def export(run: Run, folder: Path) -> None:
    """Write the folder, and add what there is to say of it to the manifest."""
    with replacing(folder) as scratch:
        job = _write(run, scratch)
    run.annotate("export", {"format": run.recipe.settings.save.format, **job.record})
    for check, message in job.warnings.items():
        run.warn(run.recipe.steps[0], check, message)


def rehearse(run: Run, folder: Path, *, trains: bool) -> None:
    """Fail as `export` would, now or once the model has trained, and leave nothing."""
    with scratch_beside(folder) as scratch:
        _write(run, scratch, trains)


def _write(run: Run, scratch: Path, trains: bool = False) -> Export:
    recipe, model = run.recipe, unwrap(run.network)
    if needs_runtime(model):
        raise _needs_trainprep(recipe.settings.save.format, "its cut")
    job = Export(model, run.context, task_name(recipe), run.manifest.get("data", {}))
    copies: AbstractContextManager[None] = nullcontext()
    if is_sharded(model):
        job = _from_saved_weights(job, scratch.parent)
        copies = copying_at_most(_FEW)
    with recipe.imports(), isolated_rng(derive_seed(run.context.seed, "export")), copies:
        if trains and has_adapters(model):
            job = replace(job, model=as_if_trained(model))
        _WRITERS[recipe.settings.save.format](job, scratch)
    hide_in_files([*scratch.glob("*config.json"), scratch / "README.md"], recipe.environment)
    return job


def _from_saved_weights(job: Export, directory: Path) -> Export:
    """The job on a copy of a sharded model, which maps the weights that the run has just saved."""
    files = (directory / name for name in (WEIGHTS, UNREGISTERED))
    saved = {k: v for file in files if file.exists() for k, v in read_state(file).items()}
    return replace(job, model=unsharded_copy(job.model, saved), scratch=Scratch(directory))
