"""Carrying a checked recipe out in this process, which may be one rank of several."""

from dataclasses import replace
from functools import partial

from trainprep._cli import collector
from trainprep._cli.secrets import trace_if_unexpected
from trainprep._cli.signals import interruption, is_interrupt
from trainprep._cli.topology import own_rank, planned_ranks, with_started_processes
from trainprep._recipe import Recipe
from trainprep._recipe.shard import shards
from trainprep._recipe.targets import is_users, targets_in
from trainprep._report.narrator import Narrator
from trainprep._report.progress import progress
from trainprep._run.manifest import Manifest
from trainprep._run.ranks import Ranks
from trainprep._run.runner import Run
from trainprep._run.shards import is_sharded
from trainprep._storage.claim import Claim
from trainprep._storage.run_directory import save_model
from trainprep._training.groups import parameter_groups
from trainprep._training.memory import plan_sharding
from trainprep.core._lockstep import note_rank

#: A job's manifest, the traceback of an unexpected error, and what has been told of the run.
Report = tuple[Manifest, str, Narrator]


def attempt(recipe: Recipe, claim: Claim, narrator: Narrator, ranks: Ranks | None = None) -> Report:
    """Run the recipe and save its model. The manifest records any error."""
    settings, rank = recipe.settings, own_rank(recipe.settings.trainer)
    if rank is not None:
        trainer = with_started_processes(settings.trainer)
        recipe = replace(recipe, settings=settings.model_copy(update={"trainer": trainer}))
    run = Run(recipe, dry=settings.mode in ("plan", "inspect"))
    run.ranks = ranks or run.ranks
    run.context.sharded = shards(settings.trainer) and settings.mode != "inspect"
    if claim.sweep is None:
        run.on_stage = partial(narrator.tell, aloud=not rank)
    if not rank:
        run.context.progress = progress
    files, trace = list[str](), ""
    try:
        _carry_out(run, claim)
        saves = not run.context.dry and settings.mode != "test"
        if saves and (not rank or is_sharded(run.network)):
            save_model(run, claim, files)
    except (Exception, SystemExit, KeyboardInterrupt) as error:
        cause = interruption() if is_interrupt(error) else error
        if rank:
            note_rank(cause, rank)
        run.fail(cause)
        trace = trace_if_unexpected(cause, recipe.environment)
    return {**run.manifest, "mode": settings.mode, "files": files}, trace, narrator


def _carry_out(run: Run, claim: Claim) -> None:
    mode = run.recipe.settings.mode
    names_own_code = any(is_users(target) for _, target in targets_in(run.recipe.data))
    if run.context.dry:
        collector.catch_up(names_own_code)
    if mode == "inspect":
        from trainprep._report.inspection import show_model

        run.execute(run.recipe.steps[0])
        show_model(run)
    elif mode == "plan":
        for step in run.recipe.steps:
            run.execute(step)
        if (optimizer := run.recipe.settings.optimizer) and optimizer.groups:
            assert run.model is not None
            parameter_groups(run.model, "", optimizer)  # for its mistakes
        if run.context.sharded:
            plan_sharding(run, planned_ranks(run.recipe.settings.trainer))
    else:
        from trainprep._training.fit import run_with_trainer

        collector.catch_up(names_own_code)
        run_with_trainer(run, claim)
        run.ranks.exchange()  # nothing is saved unless every rank has got here
    run.finish()
