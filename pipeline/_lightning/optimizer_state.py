"""A resume gives each parameter its own optimizer state. Torch alone goes by position."""

from collections import Counter
from itertools import count
from typing import Any

from torch import nn
from torch.optim import LBFGS, Optimizer

from trainprep._compat.torch import without_wrapper_names
from trainprep._lightning.session import Session
from trainprep._run.history import Past
from trainprep._storage.loading import runs_in
from trainprep.core._errors import RecipeError, listing, problem
from trainprep.core._walk import Tree

#: A checkpoint's key for the paths of the parameters, by optimizer and group.
NAMES = "trainprep_optimizers"

Names = list[list[str]]
#: For each group, the index of the saved one that it goes on from.
Sources = list[int | None]


def write_names(trainer: Any, checkpoint: dict[str, Any]) -> None:
    is_sharded = trainer.strategy.restore_checkpoint_after_setup
    if "optimizer_states" in checkpoint and NAMES not in checkpoint and not is_sharded:
        checkpoint[NAMES] = _names(trainer.lightning_module, trainer.optimizers)


def _names(module: nn.Module, optimizers: list[Optimizer]) -> list[Names]:
    """What is no part of the module has a number."""
    tree, numbers = Tree(module), count()

    def name(parameter: Any) -> str:
        node = tree.find(parameter)
        return f"#{next(numbers)}" if node is None else without_wrapper_names(node.path)

    return [[list(map(name, g["params"])) for g in each.param_groups] for each in optimizers]


def match_by_name(trainer: Any, checkpoint: dict[str, Any], sessions: list[Session]) -> None:
    """Rearrange the checkpoint's optimizers and schedulers as this fit's are."""
    optimizers, states = trainer.optimizers, checkpoint["optimizer_states"]
    now = _names(trainer.lightning_module, optimizers)
    if NAMES not in checkpoint:
        _refuse_other_freezing(trainer, checkpoint, sessions, now)
        return
    for index, (optimizer, saved, names, new) in enumerate(
        zip(optimizers, states, checkpoint[NAMES], now, strict=False)
    ):
        old = [list(map(without_wrapper_names, group)) for group in names]
        if old == new or not saved.keys() >= {"state", "param_groups"}:
            continue
        sources = _sources(saved["param_groups"], old, optimizer.param_groups, new)
        states[index] = _rearranged(saved, old, optimizer, new, sources)
        schedulers = checkpoint.get("lr_schedulers", [])
        for at, config in enumerate(trainer.lr_scheduler_configs[: len(schedulers)]):
            if config.scheduler.optimizer is optimizer and sources != list(range(len(old))):
                fresh = config.scheduler.state_dict()
                schedulers[at] = _regrouped(schedulers[at], fresh, sources, len(old))
        if (message := _differences(old, new, optimizer)) and (run := sessions[0].training_run):
            run.warn(run.recipe.steps[0], "resume", message)
            sessions[0].publish(trainer, run)


def _sources(saved: list[Any], old: Names, groups: list[Any], new: Names) -> Sources:
    """By the members in common, or else by the group's name, or else by its place."""
    homes = {name: index for index, names in enumerate(old) for name in names}
    shared = [{homes[name] for name in names if name in homes} for names in new]
    uses = Counter(home for each in shared for home in each)
    for names, own in zip(new, shared, strict=True):
        if len(own) > 1 or any(uses[home] > 1 for home in own):  # their rates would be a guess
            text = f"its optimizer has {listing(names, 3)} in other groups than this run's."
            hint = "Resume with its groups, or start from it with `stages.build.weights`."
            raise RecipeError(problem("ckpt_path", text, hint))
    sources: Sources = [min(each, default=None) for each in shared]
    labels = {group["name"]: index for index, group in enumerate(saved) if "name" in group}
    for index, group in enumerate(groups):
        if sources[index] is None and "name" in group:
            sources[index] = labels.get(group["name"])
        elif sources[index] is None and len(old) == len(new) == 1:
            sources[index] = index
    return sources


def _rearranged(
    saved: dict[str, Any], old: Names, optimizer: Optimizer, new: Names, sources: Sources
) -> dict[str, Any]:
    by_name = {
        name: saved["state"].get(number)
        for names, group in zip(old, saved["param_groups"], strict=True)
        for name, number in zip(names, group["params"], strict=True)
    }
    if isinstance(optimizer, LBFGS):  # it keeps one history for all, with the first parameter
        by_name = {}
    state: dict[Any, Any] = {
        key: value for key, value in saved["state"].items() if not isinstance(key, int)
    }
    groups, numbers = [], count()
    for group, names, source in zip(optimizer.param_groups, new, sources, strict=True):
        options = _as_far_along(group, saved) if source is None else saved["param_groups"][source]
        own = {key: group[key] for key in ("name", "param_names") if key in group}
        options = {key: value for key, value in options.items() if key != "param_names"}
        groups.append(options | own | {"params": [next(numbers) for _ in names]})
        for name, number, held in zip(names, groups[-1]["params"], group["params"], strict=True):
            if values := by_name.get(name) or optimizer.state.get(held):
                state[number] = values
    return {**saved, "state": state, "param_groups": groups}


def _as_far_along(group: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    """A new group's options, with its rate at the point that the schedule has reached."""
    other = next((each for each in saved["param_groups"] if each.get("initial_lr")), None)
    if other is None or "initial_lr" not in group:
        return group
    return {**group, "lr": group["initial_lr"] * other["lr"] / other["initial_lr"]}


def _regrouped(saved: Any, fresh: Any, sources: Sources, groups: int) -> Any:
    """A scheduler's state, whose lists with a value for each group follow the groups."""
    if isinstance(saved, dict) and isinstance(fresh, dict):
        return {k: _regrouped(v, fresh.get(k), sources, groups) for k, v in saved.items()}
    if not isinstance(saved, list) or not isinstance(fresh, list):
        return saved
    if len(saved) == len(fresh) and all(isinstance(each, dict) for each in saved):  # a chain
        return [_regrouped(*pair, sources, groups) for pair in zip(saved, fresh, strict=True)]
    if (len(saved), len(fresh)) != (groups, len(sources)) or saved == fresh:
        return saved
    return [fresh[index] if old is None else saved[old] for index, old in enumerate(sources)]


def _differences(old: Names, new: Names, optimizer: Optimizer) -> str:
    before, now = ([name for group in names for name in group] for names in (old, new))
    known, kept, parts = set(before), set(now), []
    if added := [name for name in now if name not in known or isinstance(optimizer, LBFGS)]:
        parts.append(f"starts anew for {listing(added, 3)}")
    if gone := [name for name in before if name not in kept]:
        parts.append(f"is dropped for {listing(gone, 3)}")
    if not parts:
        return ""
    return f"other parameters train than in the checkpoint. Optimizer state {', and '.join(parts)}."


def _refuse_other_freezing(
    trainer: Any, checkpoint: dict[str, Any], sessions: list[Session], now: list[Names]
) -> None:
    """Without names, positions hold only if the same is frozen, or the optimizers hold all."""
    held = {name for names in now for group in names for name in group}
    saved = sum(len(g["params"]) for s in checkpoint["optimizer_states"] for g in _groups(s))
    if saved == len(held) >= len(Tree(trainer.lightning_module).parameters):
        return
    ours = {session.root: session.saved for session in sessions if session.saved}
    for root, stored in runs_in(checkpoint).items():
        if root in ours and _frozen(stored) != _frozen(ours[root]):
            text = "does not name its optimizer's parameters, and this run freezes other ones."
            hint = "Resume with its stages, or start from it with `stages.build.weights`."
            raise RecipeError(problem("ckpt_path", text, hint))


def _groups(state: dict[str, Any]) -> list[Any]:
    return list(state.get("param_groups", []))


def _frozen(saved: dict[str, Any]) -> set[str]:
    """The paths that setattr stages keep out of the optimizer."""
    frozen: set[str] = set()
    for _, record in Past(saved).left:
        for change in record["changes"] if record["kind"] == "setattr" else ():
            if change["attribute"] == "requires_grad" and change["new"]:
                frozen.discard(change["path"])
            elif change["attribute"] == "requires_grad" and "at" not in record["details"]:
                frozen.add(change["path"])
    return frozen
