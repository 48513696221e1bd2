"""The run inside a Lightning checkpoint."""

import functools
import pickle
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from trainprep import _storage
from trainprep._lightning.network import find_network, network_at
from trainprep._run import history
from trainprep._run.history import Past
from trainprep._storage.loading import KEY, OTHERS, runs_in
from trainprep._storage.structures import passed, require_same, structure_of

if TYPE_CHECKING:
    from trainprep._lightning.session import Session


def write(checkpoint: dict[str, Any], session: "Session") -> None:
    if (saved := session.saved) is not None:
        runs = {**runs_in(checkpoint), session.root: {**saved, "root": session.root}}
        first, *others = runs.values()
        checkpoint[KEY] = {**first, OTHERS: others} if others else first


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
        earlier = None if network is None else history.remembered(network)
        wanted, past = structure_of(earlier), Past(earlier)
        for recipe in (session.recipe for session in ours):
            wanted += [
                (step.name, step.kind, history.options_of(recipe.stored["stages"][step.name]))
                for step in recipe.steps
                if step.effect == "structure" and not passed(past.take(step, recipe))
            ]
        hint = "Resume with the checkpoint's stages, or start from it with `stages.build.weights`."
        require_same(structure_of(stored), wanted, "ckpt_path", "this run", hint)


def replay(checkpoint: Mapping[str, Any], module: nn.Module, trust: bool = False) -> None:
    """Give a LightningModule the structure and attributes that a checkpoint was saved with.

    Call it in the module's `on_load_checkpoint`, and `load_from_checkpoint` works. It changes
    nothing in a network that has them already, or for a checkpoint without a recipe.

    Args:
        trust: allow running the `_target_`s of the saved stages, which can run any code.
    """
    for root, stored in runs_in(checkpoint).items():
        network = network_at(module, root)
        in_trainer = getattr(module, "_trainer", None) is not None
        # For a Trainer's restore, the callbacks have prepared it.
        if not in_trainer or history.remembered(network) is None:
            _storage.replay(stored, network, trust=trust)
