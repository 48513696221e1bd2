"""Opening the checkpoint of a resume without running a pickle's code, and what it overrules."""

import pickle
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainprep._recipe.training import TrainingKeys
from trainprep._storage.loading import open_for_restore, runs_in


def resume_without_code(trainer: Any) -> None:
    """Let the trainer open the checkpoints that `weights_only=True` refuses for their settings."""
    reader = trainer.strategy.checkpoint_io
    reader.load_checkpoint = _Opener(reader)


class _Opener:
    """A class, as some strategies pickle the Trainer."""

    def __init__(self, reader: Any) -> None:
        self._reader = reader

    def __call__(self, path: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return type(self._reader).load_checkpoint(self._reader, path, *args, **kwargs)
        except (pickle.UnpicklingError, EOFError):
            return open_for_restore(Path(path), mapped=False)


def without_effect(recipe: dict[str, Any], checkpoint: dict[str, Any], step: int) -> list[str]:
    """A warning for each change since the checkpoint's recipe that a fit up to `step` ignored."""
    warnings = []
    for saved in runs_in(checkpoint).values():
        recipes = saved["recipe"], recipe
        for key in ("optimizer", "scheduler"):
            with suppress(ValueError):  # a value from the environment is saved unresolved
                then, now = (
                    getattr(TrainingKeys.model_validate({key: each.get(key)}), key)
                    for each in recipes
                )
                if then != now:
                    text = "differs from the checkpoint's, but a resume restores the saved rates"
                    warnings.append(f"{key}: {text}. To start anew, use `stages.build.weights`.")
        trainers = [each.get("trainer") or {} for each in recipes]
        limits = {(each.get("max_epochs"), each.get("max_steps")) for each in trainers}
        if len(limits) > 1 and step == checkpoint.get("global_step"):
            text = "no step was taken, as the checkpoint has reached `max_epochs` or `max_steps`"
            hint = "An epoch that `max_steps` cut short counts as done. Raise the limit."
            warnings.append(f"trainer: {text}. {hint}")
    return warnings
