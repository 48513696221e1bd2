"""The recipe's `optimizer` and `scheduler`, made for the model as the stages left it."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from trainprep._compat.lightning import will_validate
from trainprep._recipe.calls import LENGTHS, TOTALS, parameters_of, with_totals
from trainprep._recipe.targets import instantiate, locate
from trainprep._recipe.training import OptimizerKeys, SchedulerKeys, unquoted
from trainprep._run.mup import Scaling
from trainprep._run.runner import Run
from trainprep._training.depths import Depths, depths_of
from trainprep._training.groups import parameter_groups
from trainprep._training.ratios import RatioWatch, for_each_group, rates_of
from trainprep.core._errors import RecipeError, problem
from trainprep.core._mup import Factors
from trainprep.core._walk import unwrap

_PER_STEP = {"total_steps", "num_training_steps", "num_warmup_steps", "step_size_up"}


def depths_for(run: Run) -> Depths | None:
    """The depths, if the recipe's optimizer goes by them. Every rank must call it."""
    settings = run.recipe.settings
    if (
        settings.mode != "fit"
        or not settings.optimizer
        or settings.optimizer.layer_decay in (None, 1)
    ):
        return None
    # Every rank runs the forward, as it may hold collectives.
    depths: Depths = run.ranks.exchange(depths_of(unwrap(run.network), run.context))[0]
    return depths


def configure_optimizers(
    module: Any,
    root: str,
    run: Run,
    find_depths: Callable[[], Depths | None],
    details: dict[str, Any],
) -> dict[str, Any]:
    """Lightning's hook. It adds a description for the manifest to `details`."""
    settings = run.recipe.settings
    keys, scheduler = settings.optimizer or OptimizerKeys.model_validate({}), settings.scheduler
    depths = find_depths()
    below_head = None if depths is None else depths.below_head
    mup = Scaling(module).factors(locate(keys.target, "optimizer._target_"))
    groups, described = parameter_groups(module, root, keys, below_head, mup)
    config = {"_target_": keys.target, **unquoted(keys.arguments)}
    optimizer = instantiate(config, "optimizer", groups)
    if not isinstance(optimizer, torch.optim.Optimizer):
        text = f"gave a {type(optimizer).__name__}, not a torch.optim.Optimizer."
        raise RecipeError(problem("optimizer._target_", text))
    if depths is not None and keys.layer_decay is not None:
        _decay(optimizer, keys.layer_decay, depths, described)
    highest = max(rates_of(optimizer))
    if mup:
        _scale(optimizer, mup, described)
    made: dict[str, Any] = {"optimizer": optimizer}
    if scheduler is not None:
        RatioWatch(optimizer, described["warnings"])
        made["lr_scheduler"] = schedule = _schedule(scheduler, optimizer, module.trainer, highest)
        described |= {"scheduler": scheduler.target, "interval": schedule["interval"]}
    details.update(optimizer=keys.target, **described)
    return made


def _decay(optimizer: Any, decay: float, depths: Depths, described: dict[str, Any]) -> None:
    """Lower the rates by depth. Only the optimizer knows its default rate."""
    groups, key = optimizer.param_groups, "optimizer.layer_decay"
    if len(groups) != len(described["groups"]) or any(g.get("lr") is None for g in groups):
        text = f"needs a rate for each group, which {type(optimizer).__name__} does not keep."
        raise RecipeError(problem(key, text, "Set `optimizer.lr`, or leave `layer_decay` out."))
    top = max(depths.units, default=0)
    for group, listed in zip(groups, described["groups"], strict=True):
        group["lr"] = group["lr"] * decay ** (top - listed["depth"])
        listed["options"] = {**listed["options"], "lr": float(group["lr"])}
    described["layer_decay"] = {
        "order": "registration" if depths.untraced else "forward",
        "depths": [
            {"depth": top - below, "scale": decay**below, "paths": paths}
            for below, paths in sorted(depths.units.items(), reverse=True)
        ],
    }
    if depths.untraced:
        described["warnings"].append(
            f"{key}: goes by the order in which the layers were registered, as no forward could "
            f"be traced: {depths.untraced.rstrip('.')}. Add `inputs` that the network takes."
        )
    if len({listed["depth"] for listed in described["groups"]}) == 1:
        described["warnings"].append(f"{key}: all that trains is at one depth.")


def _scale(optimizer: Any, mup: dict[int, Factors], described: dict[str, Any]) -> None:
    """Apply muP's factors. Only the optimizer knows its default rate, eps and weight decay."""
    groups = optimizer.param_groups
    if len(groups) != len(described["groups"]) or any(g.get("lr") is None for g in groups):
        text = f"muP needs a rate for each group, which {type(optimizer).__name__} does not keep."
        raise RecipeError(problem("optimizer", text, "Set `optimizer.lr`."))
    for group, listed in zip(groups, described["groups"], strict=True):
        scaled = mup.get(id(group["params"][0]), Factors()).scaled(group)
        group.update(scaled)
        listed["options"] = {**listed["options"], **scaled}


def _schedule(keys: SchedulerKeys, optimizer: Any, trainer: Any, highest: float) -> dict[str, Any]:
    """`highest` is the greatest rate before muP, which a single `max_lr` stands for."""
    config = {"_target_": keys.target, **unquoted(keys.arguments)}
    interval = keys.interval or ("step" if _counts_steps(config) else "epoch")
    total = partial(_total, trainer)
    shares = [rate / highest if highest else 1.0 for rate in rates_of(optimizer)]
    scheduler = _scheduler(config, "scheduler", optimizer, total, interval, shares)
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


def _scheduler(
    config: dict[str, Any], key: str, optimizer: Any, total: Any, interval: str, shares: list[float]
) -> Any:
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
            _scheduler(each, f"{key}.schedulers.{at}", optimizer, total, interval, shares)
            for at, each in enumerate(chain)
        ]
    for name, value in config.items():
        annotation = parameters[name].annotation if name in parameters else None
        config[name] = with_totals(value, total, f"{key}.{name}", annotation)
    config |= for_each_group(config, parameters, shares)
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
