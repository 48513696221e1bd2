"""The recipe's `optimizer` and `scheduler`, made for the model as the stages left it."""

import math
import re
from functools import partial
from typing import Any

import torch
from torch import nn

from trainprep._plain import map_leaves
from trainprep._recipe.calls import LENGTHS, TOTALS, parameters_of, with_totals
from trainprep._recipe.training import OptimizerKeys, SchedulerKeys
from trainprep._targets import instantiate, locate
from trainprep.core._errors import Problems, RecipeError, problem
from trainprep.core._select import select_tensors
from trainprep.core._walk import Tree

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
_PER_STEP = {"total_steps", "num_training_steps", "num_warmup_steps", "step_size_up"}


def configure_optimizers(
    module: Any, root: str, keys: OptimizerKeys | None, scheduler: SchedulerKeys | None
) -> dict[str, Any]:
    """Lightning's hook. It leaves a description for the manifest on `module`."""
    keys = keys or OptimizerKeys.model_validate({})
    groups, described = parameter_groups(module, root, keys)
    config = {"_target_": keys.target, **_unquoted(keys.arguments)}
    optimizer = instantiate(config, "optimizer", groups)
    if not isinstance(optimizer, torch.optim.Optimizer):
        text = f"gave a {type(optimizer).__name__}, not a torch.optim.Optimizer."
        raise RecipeError(problem("optimizer._target_", text))
    made: dict[str, Any] = {"optimizer": optimizer}
    if scheduler is not None:
        made["lr_scheduler"] = schedule = _schedule(scheduler, optimizer, module.trainer)
        described |= {"scheduler": scheduler.target, "interval": schedule["interval"]}
    module._trainprep_training = {"optimizer": keys.target, **described}
    return made


def _unquoted(arguments: Any) -> Any:
    def number(value: Any) -> Any:
        if not isinstance(value, str) or not _NUMBER.fullmatch(value):
            return value
        return int(value) if value.isdecimal() else float(value)

    return map_leaves(arguments, number)


def parameter_groups(
    module: nn.Module, root: str, keys: OptimizerKeys
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Each trainable parameter in one group, shared with those that the same selectors took."""
    everything, problems, warnings = Tree(module), Problems(), []
    network = Tree(everything[root].value)
    taken: dict[int, list[str]] = {
        id(node.value): [] for node in everything.parameters if node.value.requires_grad
    }
    if not taken:
        hint = "Leave some parameters out of the stage that freezes them, or add a `head`."
        raise RecipeError(problem("optimizer", "has nothing to train: all is frozen.", hint))
    for name, group in keys.groups.items():
        with problems.collect():
            sites = select_tensors(network, group.selector, f"optimizer.groups.{name}")
            trainable = {id(site.tensor.value) for site in sites} & taken.keys()
            for identity in trainable:
                taken[identity].append(name)
            if not trainable and not group.optional:
                warnings.append(f"optimizer.groups.{name}: selects no trainable parameter.")
    problems.raise_any()
    members: dict[tuple[str, ...], list[nn.Parameter]] = {}
    for node in everything.parameters:
        if id(node.value) in taken:
            members.setdefault(tuple(taken[id(node.value)]), []).append(node.value)
    # In written order, after the rest: a scheduler may take a list with a value for each group.
    places = {name: place for place, name in enumerate(keys.groups)}
    groups, described = [], []
    for names in sorted(members, key=lambda names: [places[name] for name in names]):
        options = {k: v for name in names for k, v in keys.groups[name].arguments.items()}
        label, options = "+".join(names) or "default", _unquoted(options)
        groups.append({"params": members[names], "name": label, **options})
        count = sum(parameter.numel() for parameter in members[names])
        described.append(
            {"name": label, "tensors": len(members[names]), "parameters": count, "options": options}
        )
    return groups, {"groups": described, "warnings": warnings}


def _schedule(keys: SchedulerKeys, optimizer: Any, trainer: Any) -> dict[str, Any]:
    config = {"_target_": keys.target, **_unquoted(keys.arguments)}
    interval = keys.interval or ("step" if _counts_steps(config) else "epoch")
    scheduler = _scheduler(config, "scheduler", optimizer, partial(_total, trainer), interval)
    if not isinstance(scheduler, torch.optim.lr_scheduler.LRScheduler):
        text = f"gave a {type(scheduler).__name__}, not a torch LRScheduler."
        raise RecipeError(problem("scheduler._target_", text))
    schedule = {"scheduler": scheduler, "interval": interval, "frequency": keys.frequency}
    if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
        trainer.fit_loop.epoch_loop.val_loop.setup_data()
        validates = trainer.enable_validation and sum(trainer.num_val_batches)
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
        made["schedulers"] = [
            _scheduler(each, f"{key}.schedulers.{at}", optimizer, total, interval)
            for at, each in enumerate(config.pop("schedulers") and chain)
        ]
    config = {name: with_totals(value, total, f"{key}.{name}") for name, value in config.items()}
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
