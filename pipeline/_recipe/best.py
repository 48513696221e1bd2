"""The recipe's `save.best` key, by which a fit chooses the weights to keep."""

import re
from collections.abc import Collection
from contextlib import suppress
from typing import Annotated, Any

from pydantic import model_validator

from trainprep._protocol import Options, one_of
from trainprep._recipe.objective import SPELLINGS
from trainprep._recipe.targets import targets_in
from trainprep.core._errors import Problem, Problems, nearest, problem

_DIRECTIONS = {
    **dict.fromkeys(("loss", "mae", "mse", "rmse", "error", "perplexity", "wer", "cer"), "min"),
    **dict.fromkeys(("accuracy", "acc", "f1", "auc", "auroc", "iou", "bleu", "r2"), "max"),
}
_TASK_METRICS = {
    "trainprep.tasks.Classification": "accuracy",
    "trainprep.tasks.CausalLM": "accuracy",
    "trainprep.tasks.Regression": "mae",
}


class Best(Options):
    """The metric whose best weights a fit saves, in place of its last."""

    metric: str
    """A logged metric, such as `val_accuracy`."""
    direction: Annotated[str, one_of("min", "max", **SPELLINGS)]
    """Which end is best. It may be left out for a loss, an error, an accuracy and the like."""

    @model_validator(mode="before")
    @classmethod
    def _completed(cls, data: Any) -> Any:
        data = _as_keys(data)
        if isinstance(data, dict) and data.get("metric") and data.get("direction") is None:
            known = usual_directions(str(data["metric"]))
            if len(known) != 1:
                raise ValueError(
                    f"does not say which end of {data['metric']!r} is best. "
                    "Add `direction: min` or `direction: max`."
                )
            return {**data, "direction": known.pop()}
        return data


def _as_keys(best: Any) -> Any:
    is_short = best is True or isinstance(best, str)
    return {"metric": "val_loss" if best is True else best} if is_short else best


def spelled_out(data: dict[str, Any]) -> dict[str, Any]:
    """A recipe with the keys that a short `save.best` stands for, so that overrides find them."""
    save = data.get("save")
    best = save.get("best") if isinstance(save, dict) else None
    if not isinstance(save, dict) or not best or "${" in str(best):
        return data
    return {**data, "save": {**save, "best": _as_keys(best)}}


def usual_directions(metric: str) -> set[str]:
    """The ends that the words in a metric's name speak for."""
    words = re.split(r"[^a-z0-9]+", metric.lower())
    return {_DIRECTIONS[word] for word in words if word in _DIRECTIONS}


def unknown_metric(metric: str, names: Collection[str], *hints: str) -> Problem:
    text = f"the fit does not log {metric!r}. It logs {', '.join(sorted(names)) or 'nothing'}."
    longer = sorted(name for name in names if name.startswith(metric))  # with a loader's number
    guesses = (f"Did you mean {name!r}?" for name in (longer or nearest(metric, list(names)))[:1])
    return problem("save.best.metric", text, *guesses, *hints)


def check_best(data: dict[str, Any], task: str | None, problems: Problems) -> None:
    """Refuse a metric that the recipe alone shows is never logged. `task` is its `_target_`."""
    best = None
    with suppress(ValueError, KeyError, TypeError):  # the schema's check says what is wrong
        best = Best.model_validate(data["save"]["best"])
    if best is None or task not in _TASK_METRICS or may_log(data.get("trainer")):
        return
    names = [f"{s}_{name}" for s in ("train", "val") for name in ("loss", _TASK_METRICS[task])]
    if best.metric.partition("/dataloader_idx_")[0] not in names:
        problems.found.append(unknown_metric(best.metric, names))


def may_log(trainer: Any) -> bool:
    """Whether the recipe's `trainer` has a callback that may log metrics of its own."""
    callbacks = trainer.get("callbacks") if isinstance(trainer, dict) else None
    silent = ("ModelCheckpoint", "EarlyStopping", "ProgressBar", "ModelSummary")
    return any(not str(target).endswith(silent) for _, target in targets_in({"": callbacks}))
