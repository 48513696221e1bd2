"""Running a recipe from Python."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf
from torch import nn

from trainprep._recipe import RecipeLike, load_recipe
from trainprep._recipe.recipe import with_seed
from trainprep._report import log
from trainprep._run.lock import exclusive
from trainprep._run.manifest import Record
from trainprep._run.mup import warn_of_optimizers, watch_first_steps
from trainprep._run.prepare import Result as Prepared
from trainprep._run.ranks import Ranks, agreed_seed, current_ranks, first_ranks_seed
from trainprep._run.recording import stop_recording
from trainprep._run.runner import Run
from trainprep._run.task import make_task
from trainprep._storage.atomic import reporting, write_text
from trainprep._storage.contents import REPORT
from trainprep.core._errors import RecipeError, counted, problem
from trainprep.core._random import isolated_rng

_OWN_SEED = "rank 0 did not prepare this recipe, so this rank used its own seed. Set `seed`."


@dataclass(frozen=True, repr=False)
class Result(Prepared):
    """The prepared model, and the manifest as a plain dict."""

    #: As it is stored, for the report.
    _recipe: dict[str, Any] | None = field(default=None, kw_only=True, compare=False)

    def summary(self) -> str:
        """What the command prints of such a run, as plain text."""
        from trainprep._report.terminal import run_lines

        return "\n".join(text.plain for text in run_lines(self.manifest))

    def write_report(self, path: str | os.PathLike[str] = REPORT) -> Path:
        """Write the HTML report to a file, or as `report.html` into a folder. Gives its path."""
        file = Path(path).expanduser()
        if file.is_dir() or not file.suffix:
            file /= REPORT
        with reporting(file):
            file.parent.mkdir(parents=True, exist_ok=True)
        write_text(file, self._page())
        return file

    def __repr__(self) -> str:
        manifest = self.manifest
        warnings = sum(len(record["findings"]) for record in manifest["stages"])
        parts = [manifest["model"], "planned" if manifest["mode"] == "plan" else manifest["status"]]
        parts += [counted(manifest["parameters"].get("after", 0), "parameter")]
        parts += [counted(warnings, "warning")] if warnings else []
        return f"<trainprep.Result: {', '.join(map(str, parts))}>"

    def _repr_html_(self) -> str:
        from trainprep._report.html import in_notebook

        return in_notebook(self.summary(), self._page())

    def _page(self) -> str:
        from trainprep._report.html import render_report

        return render_report(self.manifest, OmegaConf.to_yaml(self._recipe) if self._recipe else "")


@exclusive()
def prepare(
    recipe: RecipeLike,
    model: nn.Module | None = None,
    inputs: Any = None,
    optimizer: torch.optim.Optimizer | None = None,
    overrides: Sequence[str] = (),
    *,
    shard: Callable[[Any], object] | None = None,
) -> Result:
    """Run a recipe's stages. Writes no file, and leaves the random state alone.

    Warnings go to the logger `trainprep`.

    Args:
        recipe: a path, a dict or a DictConfig.
        model: a model to change in place, instead of the one that the recipe constructs.
        inputs: an example batch: a tensor, a tuple of positional arguments, or a dict of keywords.
        optimizer: an optimizer over `model`, kept in step with what stages add and remove.
        overrides: as on the command line, such as `["seed=1", "stages.prune=null"]`.
        shard: a function that shards the model in place, as with `fully_shard`. It is called after
            the stages that change the model, and before any weight has values. Every rank of the
            process group must then make this call.

    Raises:
        RecipeError: the recipe, or a file that it names, is wrong.
        CheckFailed: a stage found an error in the model.
    """
    if model is not None and not isinstance(model, nn.Module):
        raise RecipeError(problem("model", f"should be a torch.nn.Module, got {model!r:.80}."))
    if shard is not None and not callable(shard):
        text = f"should be a function that shards the model, got {shard!r:.80}."
        raise RecipeError(problem("shard", text))
    stop_recording()
    with isolated_rng():  # importing a `_target_` may draw or seed
        loaded = load_recipe(recipe, overrides, handed_in=model is not None)
    dry = loaded.settings.mode == "plan"
    if dry and model is not None:
        hint = "Name the model in the recipe's `model`, or leave `mode` out."
        raise RecipeError(
            problem("mode", "`plan` builds a model of its own, without weights.", hint)
        )
    seed = loaded.settings.seed
    ranks = Ranks() if shard is None else current_ranks()
    if shard is not None:
        seed = agreed_seed(ranks, seed, repr(loaded.stored["stages"]))
    elif seed is None:
        seed = first_ranks_seed(repr(loaded.stored))
    run = Run(
        loaded if seed is None else with_seed(loaded, seed), model, inputs, optimizer, dry=dry
    )
    run.ranks, run.context.sharded = ranks, shard is not None
    with loaded.imports(), isolated_rng():
        make_task(run)
    last = [step for step in loaded.steps if step.effect != "check"][-1]
    with _logged(run):
        for step in loaded.steps:
            run.execute(step)
            if step is last and shard is not None and not dry:
                with run.sharding(), isolated_rng():
                    shard(run.network)
        if seed is None:
            run.warn(loaded.steps[0], "seed", _OWN_SEED)
        if not dry and any(step.kind == "mup" for step in loaded.steps):
            warn_of_optimizers(run, [optimizer] if optimizer else [])
            watch_first_steps(run.network)
        return Result(run.network, run.finish(), _recipe=run.recipe.stored)


@contextmanager
def _logged(run: Run) -> Iterator[None]:
    """Log each stage's warnings as it ends, and the rest after the block, however that ends."""
    told = set[str]()

    def warn(record: Record) -> None:
        if run.ranks.rank == 0:
            log.warn(log.finding_lines(record), told)

    run.on_stage = warn
    try:
        yield
    finally:
        for record in run.manifest["stages"]:
            warn(record)
