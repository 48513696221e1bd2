"""The run inside a Lightning checkpoint."""

import difflib
import functools
import json
import pickle
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from trainprep import _history, _storage
from trainprep._history import Past, Saved
from trainprep._lightning.network import find_network, network_at
from trainprep._storage.loading import check_format
from trainprep.core._errors import RecipeError, problem

if TYPE_CHECKING:
    from trainprep._lightning.session import Session

KEY = "trainprep"
#: Inside it, the runs of further networks of one LightningModule.
_OTHERS = "others"


def runs_in(checkpoint: Mapping[str, Any]) -> dict[str, Saved]:
    """The checkpoint's runs, by the path of their network."""
    if KEY not in checkpoint:
        return {}
    check_format(checkpoint[KEY], "the checkpoint")
    first = {key: value for key, value in checkpoint[KEY].items() if key != _OTHERS}
    return {run.get("root") or "": run for run in (first, *checkpoint[KEY].get(_OTHERS, []))}


def write(checkpoint: dict[str, Any], session: "Session") -> None:
    if (saved := session.saved) is not None:
        runs = {**runs_in(checkpoint), session.root: {**saved, "root": session.root}}
        first, *others = runs.values()
        checkpoint[KEY] = {**first, _OTHERS: others} if others else first


def add_to_every_checkpoint(strategy: Any, sessions: "list[Session]") -> None:
    """Callbacks are not asked for their part of a checkpoint that has only weights."""
    save = strategy.save_checkpoint
    if isinstance(save, functools.partial) and save.func is _save:
        save = save.args[0]
    if getattr(save, "__self__", None) is strategy:  # a bound method would pickle as this wrapper
        save = functools.partial(save.__func__, strategy)
    strategy.save_checkpoint = functools.partial(_save, save, sessions)


def _save(
    save: Callable[..., None],
    sessions: "list[Session]",
    checkpoint: dict[str, Any],
    *args: Any,
    **kwargs: Any,
) -> None:
    for session in sessions:
        write(checkpoint, session)
    save(checkpoint, *args, **kwargs)


def read_ahead(path: Any) -> dict[str, Any]:
    """The plain part of a checkpoint. It is empty if the file must be left to the Trainer."""
    file = Path(path) / "meta.pt" if Path(path).is_dir() else Path(path)
    try:
        checkpoint = torch.load(file, "cpu", weights_only=True, mmap=True)
    except (OSError, RuntimeError, pickle.UnpicklingError):
        return {}
    return {key: checkpoint[key] for key in (KEY, "global_step") if key in checkpoint}


def check_structures(
    checkpoint: Mapping[str, Any], sessions: "list[Session]", module: nn.Module
) -> None:
    """Refuse to restore a checkpoint whose network was given another structure."""
    for root, stored in runs_in(checkpoint).items():
        if not (ours := [session for session in sessions if session.root == root]):
            continue
        network = find_network(module, root) if ours[0].given is None else None
        earlier = None if network is None else _history.remembered(network)
        wanted, past = _structure(earlier), Past(earlier)
        for recipe in (session.recipe for session in ours):
            wanted += [
                (step.name, step.kind, _history.options_of(recipe.stored["stages"][step.name]))
                for step in recipe.steps
                if step.effect == "structure" and not _passed(past.take(step, recipe))
            ]
        _require_same(_structure(stored), wanted, "this run")


def _passed(record: dict[str, Any] | None) -> bool:
    return record is not None and record["status"] == "passed"


def _structure(saved: Saved | None) -> list[tuple[str, str, Any]]:
    past = Past(saved)
    done = (record for record in past.left if record["effect"] == "structure" and _passed(record))
    return [(record["name"], record["kind"], past.options(record)) for record in done]


def _require_same(stored: list[Any], wanted: list[Any], whose: str) -> None:
    if [stage[1:] for stage in stored] == [stage[1:] for stage in wanted]:
        return
    marked = difflib.ndiff(_lines(stored), _lines(wanted))
    lines = [line for line in marked if line[0] in "-+"]
    text = f"the checkpoint (-) was saved with another structure than {whose} (+) has."
    hint = "Resume with the checkpoint's stages, or start from it with `stages.build.weights`."
    raise RecipeError(problem("ckpt_path", text, *lines, hint))


def _lines(stages: list[tuple[str, str, Any]]) -> list[str]:
    def flat(key: str, value: Any) -> list[str]:
        if isinstance(value, dict) and value:
            return [line for name in value for line in flat(f"{key}.{name}", value[name])]
        return [f"{key}: {json.dumps(value, ensure_ascii=False)}"]

    entries = ((name, options or {"kind": kind}) for name, kind, options in stages)
    return [line for name, options in entries for line in flat(f"stages.{name}", options)]


def replay(checkpoint: Mapping[str, Any], module: nn.Module, trust: bool = False) -> None:
    """Give a LightningModule the structure and attributes that a checkpoint was saved with.

    Call it in the module's `on_load_checkpoint`, and `load_from_checkpoint` works. It changes
    nothing in a network that has them already, or for a checkpoint without a recipe.

    Args:
        trust: allow running the `_target_`s of the saved stages, which can run any code.
    """
    for root, stored in runs_in(checkpoint).items():
        network = network_at(module, root)
        earlier = _history.remembered(network)
        if earlier is not None and getattr(module, "_trainer", None) is not None:
            continue  # a Trainer's restore, for which the callbacks have prepared it
        have = _structure(earlier)
        _require_same(_structure(stored)[: len(have)], have, "this module")
        _storage.replay(_without(stored, earlier), network, trust=trust)
        _history.remember(network, stored, trained=True)


def _without(stored: Saved, earlier: Saved | None) -> Saved:
    """`stored`, less the stages that the network has been through."""
    theirs, ours = Past(stored), Past(earlier)
    done = [(record["kind"], ours.options(record)) for record in ours.left if _passed(record)]
    records = []
    for record in theirs.left:
        if (stage := (record["kind"], theirs.options(record))) in done:
            done.remove(stage)
        else:
            records.append(record)
    return {**stored, "manifest": {**stored["manifest"], "stages": records}}
