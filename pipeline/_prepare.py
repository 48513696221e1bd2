"""Running a recipe from Python."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from trainprep._recipe import RecipeLike, load_recipe
from trainprep._recipe.recipe import with_seed
from trainprep._run.lock import exclusive
from trainprep._run.prepare import Result as Prepared
from trainprep._run.ranks import Ranks, agreed_seed, current_ranks, first_ranks_seed
from trainprep._run.runner import Run
from trainprep._run.task import make_task
from trainprep.core._errors import RecipeError, problem
from trainprep.core._random import isolated_rng

_OWN_SEED = "rank 0 did not prepare this recipe, so this rank used its own seed. Set `seed`."


class Result(Prepared):
    """The prepared model, and the manifest as a plain dict."""

    def summary(self) -> str:
        """What the command prints of such a run, as plain text."""
        from trainprep._report.terminal import run_lines

        return "\n".join(text.plain for text in run_lines(self.manifest))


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
    """Run a recipe's stages. Writes no file, prints nothing, and leaves the random state alone.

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
    for step in loaded.steps:
        run.execute(step)
        if step is last and shard is not None and not dry:
            with run.sharding(), isolated_rng():
                shard(run.network)
    if seed is None:
        run.warn(loaded.steps[0], "seed", _OWN_SEED)
    return Result(run.network, run.finish())
