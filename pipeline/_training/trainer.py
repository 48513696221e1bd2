"""Lightning's Trainer, from the recipe's `trainer`."""

import importlib
import itertools
import re
import sys
from typing import Any

import torch

from trainprep._compat.lightning import (
    leave_sigterm,
    name_epochs,
    set_mesh_shape,
    set_writer,
)
from trainprep._protocol import validated
from trainprep._recipe.shard import Shard, check_divides, check_precision, shards
from trainprep._recipe.targets import flags_spelled_out, instantiate
from trainprep._recipe.training import Save, TrainerCounts
from trainprep._run.runner import Run
from trainprep._storage.claim import Claim
from trainprep._storage.contents import CHECKPOINTS, LOGS
from trainprep._training.callbacks import Repeatable
from trainprep._training.epochs import EpochLines, epoch_name
from trainprep._training.outputs import Log
from trainprep._training.packages import bound
from trainprep.core._errors import RecipeError, problem

_LISTS = ("callbacks", "logger", "plugins")
_STAGES_ONLY: dict[str, Any] = {
    "limit_train_batches": 0,
    "limit_val_batches": 0,
    "overfit_batches": 0,
    "fast_dev_run": False,
    "max_epochs": -1,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "profiler": None,
    "callbacks": [],
}


def make_trainer(run: Run, claim: Claim, package: str, stages: list[Any]) -> Any:
    """A Trainer with `stages` as its first callbacks, which writes only in the claimed folder."""
    lightning, settings = importlib.import_module(package), run.recipe.settings
    written = {k: v for k, v in settings.trainer.items() if v not in (None, "None")}
    written |= flags_spelled_out(lightning.Trainer, written)
    written |= validated(TrainerCounts, written, "trainer").model_dump(exclude_none=True)
    if settings.mode in ("fit", "test"):
        options = _for_training(_made(written), lightning, claim)
        options["callbacks"].append(bound(Repeatable, package)(run.context.seed))
        if settings.mode == "fit" and claim.sweep is None:
            options["callbacks"].append(bound(EpochLines, package)(run.recipe.environment))
    else:
        options = _made({k: v for k, v in written.items() if k not in _STAGES_ONLY}) | _STAGES_ONLY
    options = {"accelerator": "cpu", "devices": 1, "enable_autolog_hparams": False, **options}
    options |= {"callbacks": [*stages, *options["callbacks"]], "default_root_dir": claim.directory}
    _check_devices(options["accelerator"])
    if shards(written):
        check_precision(options.get("precision"))
        options["strategy"] = lightning.strategies.ModelParallelStrategy()
    try:
        trainer = lightning.Trainer(**options)
    except Exception as error:
        raise _refusal(error, written, options, lightning) from error
    if shards(written):
        _shape_mesh(trainer, settings.shard)
    if settings.mode != "test":
        _check_saving(trainer.strategy, settings.save, lightning)
    leave_sigterm(trainer)
    name_epochs(trainer, epoch_name)
    return trainer


def _made(written: dict[str, Any]) -> dict[str, Any]:
    """Call the `_target_`s. Callbacks, loggers and plugins may be a list, or a mapping by name."""

    def make(value: Any, key: str) -> Any:
        if isinstance(value, list):
            return [make(item, f"{key}.{at}") for at, item in enumerate(value) if item is not None]
        is_call = isinstance(value, dict) and "_target_" in value
        return instantiate(value, key) if is_call else value

    options = {name: make(value, f"trainer.{name}") for name, value in written.items()}
    for name in _LISTS:
        if isinstance(named := options.get(name), dict):
            options[name] = [make(v, f"trainer.{name}.{k}") for k, v in named.items() if v]
    return options


def _for_training(options: dict[str, Any], lightning: Any, claim: Claim) -> dict[str, Any]:
    callbacks = options.get("callbacks", [])
    callbacks = list(callbacks) if isinstance(callbacks, list) else [callbacks]
    for callback in callbacks:
        if not isinstance(callback, lightning.Callback):
            text = f"holds a {type(callback).__name__}, which is no {lightning.__name__}.Callback."
            raise RecipeError(problem("trainer.callbacks", text, "Each entry needs a `_target_`."))
    defaults: dict[str, Any] = {"enable_model_summary": False, "num_sanity_val_steps": 0}
    has_bar = any(isinstance(each, lightning.callbacks.ProgressBar) for each in callbacks)
    defaults["enable_progress_bar"] = has_bar or sys.stdout.isatty()
    if not {"max_epochs", "max_steps", "max_time"} & options.keys():
        defaults["max_epochs"] = options.get("min_epochs", 1)
    bare = options.get("barebones")
    if options.get("logger", not bare) is True:
        options["logger"] = lightning.loggers.CSVLogger(claim.directory, LOGS, _version(claim))
    loggers: Any = options.get("logger")
    for logger in loggers if isinstance(loggers, list) else [loggers]:
        if type(logger) is lightning.loggers.CSVLogger and (name := claim.name_of(logger.log_dir)):
            set_writer(logger, Log(claim, claim.directory / name))
    savers = [c for c in callbacks if isinstance(c, lightning.callbacks.ModelCheckpoint)]
    if not savers and options.get("enable_checkpointing", not bare):
        savers = [
            lightning.callbacks.ModelCheckpoint(filename="last", enable_version_counter=False)
        ]
        callbacks += savers
    for saver in savers:
        saver.dirpath = saver.dirpath or str(claim.directory.resolve() / CHECKPOINTS)
        saver.CHECKPOINT_EQUALS_CHAR = "_"  # Hydra cannot parse an `=` in ckpt_path=...
    return {**defaults, **options, "callbacks": callbacks}


def _version(claim: Claim) -> str:
    """The log's subfolder. A resume in place starts a new one beside the log so far."""
    version, numbers = "", itertools.count(1)
    while claim.continued and (claim.directory / LOGS / version / Log.NAMES[0]).exists():
        version = f"resume{next(numbers)}"
    return version


def _check_devices(accelerator: Any) -> None:
    needs = {"gpu": ("cuda", "mps"), "cuda": ("cuda",), "mps": ("mps",)}.get(
        str(accelerator).lower()
    )
    if needs and not any(getattr(torch, backend).is_available() for backend in needs):
        text = f"is {accelerator!r}, but torch {torch.__version__} finds no such GPU here."
        hint = "Write trainer.accelerator=cpu, or auto to use a GPU where there is one."
        raise RecipeError(problem("trainer.accelerator", text, hint))


def _shape_mesh(trainer: Any, keys: Shard) -> None:
    ranks = trainer.strategy.num_processes * trainer.num_nodes
    check_divides(keys, "tensor_parallel", ranks)
    set_mesh_shape(trainer.strategy, ranks // keys.tensor_parallel, keys.tensor_parallel)


def _check_saving(strategy: Any, save: Save, lightning: Any) -> None:
    """Refuse a strategy that leaves the model in shards which the run could not save whole."""
    # Those that shard are the ones that restore late. DeepSpeed shards weights only at stage 3.
    if not (strategy.restore_checkpoint_after_setup and getattr(strategy, "zero_stage_3", True)):
        return
    if isinstance(strategy, lightning.strategies.ModelParallelStrategy):
        return
    name = type(strategy).__name__
    if save.format != "safetensors":
        text = f"`{save.format}` needs the whole model in one process, and {name} shards it."
        hint = "Leave `save.format` out, and export the trained weights in a run of their own."
        raise RecipeError(problem("save.format", text, hint))
    if save.weights:
        text = f"{name} leaves each rank a part of each weight, which cannot be saved as the model."
        hint = "Write save.weights=false and keep the checkpoint, or use ModelParallelStrategy."
        raise RecipeError(problem("trainer.strategy", text, hint))


def _refusal(
    error: Exception, written: dict[str, Any], options: dict[str, Any], lightning: Any
) -> RecipeError:
    """Lightning's errors rarely name the argument: find the one without which it gives none."""
    named = [name for name in written if re.search(rf"\b{name}\b", str(error), re.IGNORECASE)]
    for name in [*named, *written]:
        try:
            lightning.Trainer(**{k: v for k, v in options.items() if k != name})
        except Exception:
            continue
        named = [name]
        break
    key = f"trainer.{named[0]}" if named else "trainer"
    return RecipeError(problem(key, f"Lightning refuses it: {error}"))
