"""What Lightning says: its notices are dropped, and its refusals become the recipe's mistakes."""

import logging
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from trainprep._recipe.settings import Settings
from trainprep.core._errors import RecipeError, TrainprepError, problem

_LOGS = ("pytorch_lightning", "lightning_fabric", "lightning.pytorch", "lightning.fabric")
# Advice about choices that trainprep makes, and that the user cannot act on.
_NOISE = (
    "does not have many workers",
    "smaller than the logging interval",
    "but have no `val_dataloader`",
    "configure_optimizers` returned `None`",
    "module\\(s\\) in eval mode",
    "treespec, LeafSpec",
    "Total length of `list` across ranks is zero",
    "exists and is not empty",
    "The dirpath has changed",
)
_RESTORING = {"resume_start", "restore_model", "restore_training_state"}


@contextmanager
def quiet(training: bool) -> Iterator[None]:
    """Drop Lightning's notices, and undo the process-wide settings that a Trainer makes."""
    loggers = [logging.getLogger(f"{name}.utilities.rank_zero") for name in _LOGS]
    loggers += [logging.getLogger(f"{name}.utilities.distributed") for name in _LOGS]
    loggers += [logging.getLogger(f"{name}.accelerators.cuda") for name in _LOGS]
    levels = [logger.level for logger in loggers]
    deterministic = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    benchmark = torch.backends.cudnn.benchmark
    try:
        for logger in loggers:
            logger.setLevel(logging.WARNING)
        with warnings.catch_warnings():
            for text in _NOISE:
                warnings.filterwarnings("ignore", message=f"(?s).*{text}")
            if not training:
                warnings.filterwarnings("ignore", module=r"(pytorch_)?lightning")
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
        if torch.are_deterministic_algorithms_enabled() != deterministic:
            torch.use_deterministic_algorithms(deterministic, warn_only=warn_only)
        torch.backends.cudnn.benchmark = benchmark


@contextmanager
def blaming_keys(settings: Settings) -> Iterator[None]:
    """Some mistakes show only once `fit` has the loaders, or has opened the checkpoint."""
    try:
        yield
    except (TrainprepError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if mistake := _mistake(error, settings):
            raise RecipeError(mistake) from error
        raise


def _mistake(error: Exception, settings: Settings) -> str | None:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    modules = [frame.f_globals.get("__name__", "") for frame in frames]
    if "trainprep._run.runner" in modules:  # a stage's own error
        return None
    text = " ".join(str(error).split())[:600]
    if _RESTORING & {frame.f_code.co_name for frame in frames}:
        reason = f"cannot resume from {settings.ckpt_path}."
        hint = (
            "It must be a whole checkpoint of this model and these optimizer groups. "
            "To take only its weights, use `stages.build.weights`."
        )
        return problem("ckpt_path", reason, f"{type(error).__name__}: {text}", hint)
    if not modules[-1].startswith(_LOGS):
        return None
    if "ReduceLROnPlateau" in text and settings.scheduler is not None:
        return problem("scheduler.monitor", text)
    written = (name for name, value in settings.trainer.items() if value is not None)
    if key := next((name for name in written if "_" in name and name in text), None):
        return problem(f"trainer.{key}", f"Lightning refuses it: {text}")
    if type(error).__name__ == "MisconfigurationException":
        return problem("trainer", f"Lightning refuses the run: {text}")
    return None
