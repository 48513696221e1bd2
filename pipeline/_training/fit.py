"""The modes `prep`, `fit` and `test`: a recipe's stages, and what follows, under a Trainer."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

from torch import nn

from trainprep._compat.lightning import editing_evaluation, overrides, replaced_hook
from trainprep._lightning.checkpoints import read_ahead
from trainprep._lightning.hooks import stage_callbacks
from trainprep._recipe.calls import (
    NO_DATA,
    NO_TASK,
    TWO_TASKS,
    checkpoint_file,
    may_be_lightning,
)
from trainprep._recipe.targets import instantiate
from trainprep._recipe.training import check_training
from trainprep._run.batches import check_source
from trainprep._run.runner import Run
from trainprep._run.task import make_task
from trainprep._storage.claim import Claim
from trainprep._storage.tested import tested_by
from trainprep._training.callbacks import OwnBatches
from trainprep._training.feeding import datamodule_for
from trainprep._training.messages import blaming_keys, quiet
from trainprep._training.modules import Host, TaskModule
from trainprep._training.optimizers import configure_optimizers, depths_for
from trainprep._training.outputs import Outputs
from trainprep._training.packages import bound, package_for
from trainprep._training.recording import Recorder
from trainprep._training.repeats import Repeats
from trainprep._training.result import Result
from trainprep._training.resuming import resume_without_code, without_effect
from trainprep._training.testing import evaluate
from trainprep._training.trainer import make_trainer
from trainprep.core._errors import Problems, RecipeError, problem
from trainprep.core._random import derive_seed, isolated_rng
from trainprep.core._walk import Tree, unwrap
from trainprep.tasks import Task


def run_with_trainer(run: Run, claim: Claim) -> None:
    """Run the stages as callbacks, then train or test. Writes only under `claim`."""
    settings = run.recipe.settings
    fit, has_steps = settings.mode == "fit", settings.mode != "prep"
    with run.recipe.imports(), isolated_rng(derive_seed(run.context.seed, "fit")), quiet(fit):
        problems = Problems()
        check_training(run.recipe.data, problems)
        problems.raise_any()
        tested = tested_by(run.recipe) if settings.mode == "test" else None
        if tested is not None and tested.saved:  # a user's module is built before the restore
            run.feed.saved = tested.saved["manifest"].get("data", {})
        data = run.data if has_steps and settings.data is not None else None
        if data is not None:
            check_source(data, settings.batch)
        task = make_task(run)
        module, root = _own_module(run, task)
        package = package_for(module, data, settings.trainer)
        extra = [] if module is None else [bound(OwnBatches, package)(run)]
        if module is None and has_steps:
            module, root = bound(TaskModule, package)(task, settings.batch), "net"
        elif module is None:
            module, root = bound(Host, package)(task), "net"
        resumed = checkpoint_file(settings.ckpt_path) if settings.ckpt_path and not tested else None
        outputs = bound(Outputs, package)(run, claim, resumed)
        recorder = bound(Recorder, package)(run)
        extra += [outputs, recorder] if fit else []
        depths = cache(partial(depths_for, run))
        extra += stage_callbacks(run, root, claim, before_sharding=depths)
        trainer = make_trainer(run, claim, package, extra)
        result = Result(run, trainer, outputs, package) if fit else None
        if fit and data is None and not overrides(module, "train_dataloader"):
            raise RecipeError(problem("data", *NO_DATA))
        datamodule = datamodule_for(data, run, package)
        repeats = Repeats(module)
        if settings.mode == "test":
            with blaming_keys(run), editing_evaluation(trainer, repeats.leave_out):
                evaluate(run, trainer, module, datamodule, tested)
            for text in repeats.warnings:
                run.warn(run.recipe.steps[0], "repeated_samples", text)
            return
        stored = read_ahead(resumed) if resumed else {}
        if resumed:
            resume_without_code(trainer)
        details: dict[str, Any] = {}
        with (
            _recipe_optimizer(module, root, run, depths, details),
            blaming_keys(run),
            editing_evaluation(trainer, repeats.leave_out),
            _recorded(run, trainer, recorder, details),
        ):
            trainer.fit(module, datamodule=datamodule, ckpt_path=resumed, weights_only=True)
        if result is not None:
            ignored = without_effect(run.recipe.stored, stored, trainer.global_step)
            details["warnings"] = [*details.get("warnings", []), *ignored, *repeats.warnings]
            result.record(details)


@contextmanager
def _recorded(
    run: Run, trainer: Any, recorder: Recorder, details: dict[str, Any]
) -> Iterator[None]:
    """Record how far training came, also if it fails or is interrupted."""
    try:
        yield
    finally:
        recorder.close()
        details |= {"steps": trainer.global_step, "epochs": trainer.current_epoch}
        details["curves"] = recorder.stored()
        if recorder.has_started:
            run.annotate("training", details)


def _own_module(run: Run, task: Task | None) -> tuple[Any, str]:
    """The user's LightningModule, if there is one, and the network's path in it."""
    settings = run.recipe.settings
    if task is not None and may_be_lightning(settings.model):
        raise RecipeError(problem("task", *TWO_TASKS))
    has_steps, wraps = settings.mode != "prep", task is None and settings.task is not None
    if task is not None or not (has_steps or may_be_lightning(settings.model)):
        return None, ""
    run.execute(run.recipe.steps[0])
    if wraps and settings.task is not None:
        run.settle()
        config = {"_target_": settings.task.target, **settings.task.arguments}
        with run.context.computing():
            module = instantiate(config, "task", run.network)
        if (node := Tree(module).find(run.network)) is None:
            text = "must keep the network, its first argument, as an attribute."
            raise RecipeError(problem("task._target_", text))
        return module, node.path
    if not hasattr(unwrap(run.network), "training_step"):
        raise RecipeError(problem("task", *NO_TASK))
    run.settle()  # its hooks are the user's code, and may read any weight
    return run.network, ""


def _recipe_optimizer(
    module: nn.Module, root: str, run: Run, depths: Callable[[], Any], details: dict[str, Any]
) -> AbstractContextManager[None]:
    """For a block, let the recipe's optimizer stand in for the module's own."""
    settings, module, hook = run.recipe.settings, unwrap(module), "configure_optimizers"
    if settings.mode != "fit":
        return replaced_hook(module, hook, _no_optimizer)
    if settings.optimizer is not None or not overrides(module, hook):
        configure = partial(configure_optimizers, module, root, run, depths, details)
        return replaced_hook(module, hook, configure)
    if settings.scheduler is not None:
        text = f"needs the recipe's `optimizer`: {type(module).__name__} configures its own."
        raise RecipeError(problem("scheduler", text, "Add `optimizer`, which then replaces that."))
    return nullcontext()


def _no_optimizer() -> None:
    return None
