"""What Lightning says: its notices are dropped, and its refusals become the recipe's mistakes."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from trainprep._compat import lightning
from trainprep._compat.shards import met_a_shard, optimizer_refused_by_shards
from trainprep._lightning.shard_steps import unsuited_optimizer
from trainprep._recipe.settings import Settings
from trainprep._recipe.shard import shards
from trainprep._run.runner import Run
from trainprep.core._errors import RecipeError, TrainprepError, problem


@contextmanager
def quiet(training: bool) -> Iterator[None]:
    """Drop Lightning's notices, and undo the process-wide settings that a Trainer makes."""
    deterministic = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    benchmark = torch.backends.cudnn.benchmark
    try:
        with lightning.without_advice():
            if not training:
                warnings.filterwarnings("ignore", module=r"(pytorch_)?lightning")
            yield
    finally:
        if torch.are_deterministic_algorithms_enabled() != deterministic:
            torch.use_deterministic_algorithms(deterministic, warn_only=warn_only)
        torch.backends.cudnn.benchmark = benchmark


@contextmanager
def blaming_keys(run: Run) -> Iterator[None]:
    """Some mistakes show only once `fit` has the loaders, or has opened the checkpoint."""
    try:
        yield
    except (TrainprepError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        in_stage = any(record["status"] == "error" for record in run.records.values())
        if not in_stage and (mistake := _mistake(error, run.recipe.settings)):
            raise RecipeError(mistake) from error
        raise


def _mistake(error: Exception, settings: Settings) -> str | None:
    text = " ".join(str(error).split())[:600]
    if lightning.raised_by_restore(error) and settings.mode == "test":
        reason = f"cannot restore {settings.ckpt_path}."
        hint = "The recipe must build the model that was trained, as the run's recipe.yaml does."
        return problem("ckpt_path", reason, f"{type(error).__name__}: {text}", hint)
    if lightning.raised_by_restore(error):
        reason = f"cannot resume from {settings.ckpt_path}."
        hint = (
            "It must be a whole checkpoint of this model and these optimizer groups. "
            "To take only its weights, use `stages.build.weights`."
        )
        return problem("ckpt_path", reason, f"{type(error).__name__}: {text}", hint)
    if name := optimizer_refused_by_shards(error):
        return unsuited_optimizer(name, text)
    if shards(settings.trainer) and met_a_shard(error):
        reason = "a weight was used while it was in shards, outside a call of its block."
        hint = (
            "FSDP gathers a block when it is called as `block(...)`, and the rest when the network "
            "is. Call them so, or leave that block out with `shard.blocks.exclude`."
        )
        return problem("shard.blocks", reason, text, hint)
    if not lightning.raised_by_lightning(error):
        return None
    if "ReduceLROnPlateau" in text and settings.scheduler is not None:
        return problem("scheduler.monitor", text)
    written = (name for name, value in settings.trainer.items() if value is not None)
    if key := next((name for name in written if "_" in name and name in text), None):
        return problem(f"trainer.{key}", f"Lightning refuses it: {text}")
    if type(error).__name__ == "MisconfigurationException":
        return problem("trainer", f"Lightning refuses the run: {text}")
    return None
