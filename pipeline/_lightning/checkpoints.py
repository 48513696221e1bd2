"""The run inside a Lightning checkpoint."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from trainprep._compat.lightning import has_trainer
from trainprep._lightning.session import Session
from trainprep._run import history
from trainprep._run.history import Past
from trainprep._run.manifest import passed
from trainprep._run.network import find_network, network_at
from trainprep._storage import loading
from trainprep._storage.loading import KEY, OTHERS, runs_in
from trainprep._storage.structures import require_same
from trainprep.core._torch_file import Unreadable, read_checkpoint


def write(sessions: list[Session], checkpoint: dict[str, Any]) -> None:
    for session in sessions:
        if session.saved is not None:
            runs = {**runs_in(checkpoint), session.root: {**session.saved, "root": session.root}}
            first, *others = runs.values()
            checkpoint[KEY] = {**first, OTHERS: others} if others else first


def read_ahead(path: Any) -> dict[str, Any]:
    """The plain part of a checkpoint. It is empty if the file must be left to the Trainer."""
    try:
        checkpoint = read_checkpoint(Path(path))
    except Unreadable:
        return {}
    if not isinstance(checkpoint, dict):
        return {}
    return {key: checkpoint[key] for key in (KEY, "global_step") if key in checkpoint}


def check_structures(
    checkpoint: Mapping[str, Any], sessions: list[Session], module: nn.Module
) -> None:
    """Refuse to restore a checkpoint whose network was given another structure."""
    for root, stored in runs_in(checkpoint).items():
        if not (ours := [session for session in sessions if session.root == root]):
            continue
        network = find_network(module, root) if ours[0].given is None else None
        past = Past(None if network is None else history.remembered(network))
        wanted = past.structure()
        for recipe in (session.recipe for session in ours):
            for step in recipe.steps:
                stage = history.applied(recipe.stored, step.name, step.kind)
                if step.effect == "structure" and not passed(past.take(stage)):
                    wanted.append((step.name, stage))
        hint = "Resume with the checkpoint's stages, or start from it with `stages.build.weights`."
        require_same(Past(stored).structure(), wanted, "ckpt_path", "this run", hint)


def replay(checkpoint: Mapping[str, Any], module: nn.Module, trust: bool = False) -> None:
    """Give a LightningModule the structure and attributes that a checkpoint was saved with.

    Call it in the module's `on_load_checkpoint`, and `load_from_checkpoint` works. It changes
    nothing in a network that has them already, or for a checkpoint without a recipe.

    Args:
        trust: allow running the `_target_`s of the saved stages, which can run any code.
    """
    for root, stored in runs_in(checkpoint).items():
        network = network_at(module, root)
        # For a Trainer's restore, the callbacks have prepared it.
        if not has_trainer(module) or history.remembered(network) is None:
            loading.replay(stored, network, trust=trust)
