"""The recipe's `optimizer` and `scheduler`, made for the model as the stages left it."""

import math
from functools import partial
from typing import Any

import torch

from trainprep._compat.lightning import will_validate
from trainprep._recipe.calls import LENGTHS, TOTALS, parameters_of, with_totals
from trainprep._recipe.settings import Settings
from trainprep._recipe.targets import instantiate, locate
from trainprep._recipe.training import OptimizerKeys, SchedulerKeys
from trainprep._training.groups import parameter_groups, unquoted
from trainprep.core._errors import RecipeError, problem

_PER_STEP = {"total_steps", "num_training_steps", "num_warmup_steps", "step_size_up"}


def configure_optimizers(
    module: Any, root: str, settings: Settings, details: dict[str, Any]
) -> dict[str, Any]:
    """Lightning's hook. It adds a description for the manifest to `details`."""
    keys, scheduler = settings.optimizer or OptimizerKeys.model_validate({}), settings.scheduler
    groups, described = parameter_groups(module, root, keys)
    config = {"_target_": keys.target, **unquoted(keys.arguments)}
    optimizer = instantiate(config, "optimizer", groups)
    if not isinstance(optimizer, torch.optim.Optimizer):
        text = f"gave a {type(optimizer).__name__}, not a torch.optim.Optimizer."
        raise RecipeError(problem("optimizer._target_", text))
    made: dict[str, Any] = {"optimizer": optimizer}
    if scheduler is not None:
        made["lr_scheduler"] = schedule = _schedule(scheduler, optimizer, module.trainer)
        described |= {"scheduler": scheduler.target, "interval": schedule["interval"]}
    details.update(optimizer=keys.target, **described)
    return made


def _schedule(keys: SchedulerKeys, optimizer: Any, trainer: Any) -> dict[str, Any]:
    config = {"_target_": keys.target, **unquoted(keys.arguments)}
    interval = keys.interval or ("step" if _counts_steps(config) else "epoch")
    scheduler = _scheduler(config, "scheduler", optimizer, partial(_total, trainer), interval)
    if not isinstance(scheduler, torch.optim.lr_scheduler.LRScheduler):
        text = f"gave a {type(scheduler).__name__}, not a torch LRScheduler."
        raise RecipeError(problem("scheduler._target_", text))
    schedule = {"scheduler": scheduler, "interval": interval, "frequency": keys.frequency}
    if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
        validates = will_validate(trainer)
        schedule["monitor"] = keys.monitor or ("val_loss" if validates else "train_loss")
    return schedule


def _counts_steps(value: Any) -> bool:
    if isinstance(value, dict) and "_target_" in value:
        if _PER_STEP & parameters_of(locate(value["_target_"], "scheduler._target_")).keys():
            return True
        return any(map(_counts_steps, value.values()))
    if isinstance(value, list):
        return any(map(_counts_steps, value))
    return isinstance(value, str) and any("steps" in name for name in TOTALS.findall(value))


def _scheduler(config: dict[str, Any], key: str, optimizer: Any, total: Any, interval: str) -> Any:
    """Make one scheduler, after those that it chains, which need the optimizer too."""
    config = {name: value for name, value in config.items() if name != "_partial_"}
    parameters = parameters_of(locate(config["_target_"], f"{key}._target_"))
    for name in LENGTHS:
        if name in parameters and not {name, "epochs"} & config.keys():
            config[name] = "total_steps" if interval == "step" else "total_epochs"
    made = {"optimizer": optimizer}
    if isinstance(chain := config.get("schedulers"), list):
        del config["schedulers"]
        made["schedulers"] = [
            _scheduler(each, f"{key}.schedulers.{at}", optimizer, total, interval)
            for at, each in enumerate(chain)
        ]
    for name, value in config.items():
        annotation = parameters[name].annotation if name in parameters else None
        config[name] = with_totals(value, total, f"{key}.{name}", annotation)
    first = () if "optimizer" in parameters else (made.pop("optimizer"),)
    return instantiate(config, key, *first, **made)


def _total(trainer: Any, name: str) -> int:
    steps = trainer.estimated_stepping_batches
    if name != "total_steps" and 0 < steps < math.inf:
        trainer.fit_loop.setup_data()
        per_epoch = trainer.num_training_batches / trainer.accumulate_grad_batches
        per_epoch = math.ceil(per_epoch) if 0 < per_epoch < math.inf else math.nan
        steps = per_epoch if name == "steps_per_epoch" else -(-steps // per_epoch)
    if not 0 < steps < math.inf:
        hint = "Use data that has a length, or set `trainer.max_steps` and step by `total_steps`."
        raise RecipeError(problem("scheduler", f"needs {name}, which cannot be known.", hint))
    return int(steps)
