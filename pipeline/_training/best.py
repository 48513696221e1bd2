"""`save.best`: a checkpoint of the best weights so far, which the module gets back at the end."""

import math
from functools import partial
from pathlib import Path
from typing import Any

from trainprep._compat.lightning import will_validate
from trainprep._lightning.shard_folders import read_whole
from trainprep._recipe.best import Best, may_log, unknown_metric, usual_directions
from trainprep._run.runner import Run
from trainprep._run.timed import return_to_best
from trainprep._storage.contents import BEST, LAST
from trainprep._storage.loading import runs_in
from trainprep._training.modules import TaskModule
from trainprep._training.outputs import Outputs
from trainprep._training.packages import Checkpoint
from trainprep._training.scores import SCORES, Scores, metrics_of
from trainprep.core._errors import RecipeError, problem
from trainprep.core._torch_file import Unreadable, read_checkpoint

#: A checkpoint's key for the best weights up to then: what `Scores` said of them, and their `file`.
_SO_FAR = "trainprep_best"


def read_scores(checkpoint: Path) -> dict[str, Any]:
    """What a checkpoint says of its own weights and of the best, as far as it can be read."""
    try:
        content = read_checkpoint(checkpoint)
    except (Unreadable, OSError):
        return {}
    is_ours = isinstance(content, dict) and SCORES in content
    return {**content[SCORES], "best": content.get(_SO_FAR)} if is_ours else {}


def best_beside(checkpoint: Path) -> Path | None:
    """The best weights of the fit that a checkpoint is from. Its folder may have been moved."""
    own = read_scores(checkpoint)
    if not own.get("best"):
        return None
    file = Path(own["best"]["file"])
    places = (checkpoint.with_name(file.name), file)
    return next((p for p in places if read_scores(p).get("lineage") == own["lineage"]), None)


def _is_early(trainer: Any) -> bool:
    """At the end of an epoch, whether at least half of the fit is still to come."""
    counts = (
        (trainer.current_epoch + 1, trainer.max_epochs),
        (trainer.global_step, trainer.max_steps),
    )
    return not trainer.should_stop and all(n in (None, -1) or 2 * done <= n for done, n in counts)


class KeepBest(Checkpoint):
    """The last of the callbacks, so that it sees all metrics. Rank 0's decide."""

    def __init__(self, run: Run, keys: Best, scores: Scores, outputs: Outputs) -> None:
        self._run, self.keys, self._scores, self._outputs = run, keys, scores, outputs
        self.name = BEST
        #: What `Scores` said of the best weights.
        self.best: dict[str, Any] | None = None
        self.warnings: list[str] = []
        self._recorded: dict[str, Any] | None = None
        self._logged: set[str] | None = None
        self._has_stepped = self._has_inherited = self._validates = False
        if usual_directions(keys.metric) == {"min", "max"} - {keys.direction}:
            text = f"is {keys.direction}, which usually is the worst end of {keys.metric}."
            self.warnings.append(f"save.best.direction: {text}")

    @property
    def file(self) -> Path:
        return self._outputs.claim.directory.absolute() / self.name

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._recorded = checkpoint.get(_SO_FAR)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint[_SO_FAR] = {"metrics": {}, **(self.best or {}), "file": str(self.file)}

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if any(getattr(each, "filename", None) == "best" for each in trainer.checkpoint_callbacks):
            self.name = BEST.replace("best", "best-weights")
        if trainer.is_global_zero:
            self._outputs.claim.check([self.name])

    def _inherit(self, trainer: Any) -> None:
        """Go on from the better of the earlier best weights and the resumed ones."""
        if self._has_inherited or (resumed := self._outputs.resumed) is None:
            return
        self._has_inherited = True

        def found() -> list[tuple[Path, dict[str, Any]]]:
            return [(file, read_scores(file)) for file in (best_beside(resumed), resumed) if file]

        for file, scores in self._run.ranks.from_first(found):
            if self._beats(scores):
                self.best = {key: value for key, value in scores.items() if key != "best"}
                self._outputs.carried[self.file] = file
        if (lost := self._recorded) and self._beats(lost):
            self.warnings.append(
                f"save.best: {lost['file']} no longer holds the weights of epoch {lost['epoch']}, "
                f"where {self.keys.metric} was {lost['metrics'][self.keys.metric]:.4g}. "
                "The best is chosen among the others."
            )

    def _beats(self, scores: dict[str, Any]) -> bool:
        """Of equals, the earlier stays."""
        value = scores.get("metrics", {}).get(self.keys.metric, math.nan)
        if self.best is None or not math.isfinite(value):
            return math.isfinite(value)
        best = self.best["metrics"][self.keys.metric]
        return bool(value > best if self.keys.direction == "max" else value < best)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._inherit(trainer)
        self._validates = will_validate(trainer)
        is_ours = isinstance(pl_module, TaskModule)
        if is_ours and self.keys.metric.startswith("val_") and not self._validates:
            text = f"is {self.keys.metric!r}, but the fit has no validation batches."
            hint = "Give `data` a validation split, or name a metric of training."
            raise RecipeError(problem("save.best.metric", text, hint))

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *args: Any) -> None:
        if self._has_stepped or not isinstance(pl_module, TaskModule):
            return
        self._has_stepped = True
        # One batch shows all metrics of our tasks. A user's may have more in validation.
        if not pl_module.task.metrics.__module__.startswith("trainprep."):
            return
        if not may_log(self._run.recipe.settings.trainer):
            splits = ("train", "val") if self._validates else ("train",)
            names = [f"{split}_{name}" for split in splits for name in pl_module.metric_names]
            name = self.keys.metric.partition("/dataloader_idx_")[0]
            if name not in names:
                raise RecipeError(unknown_metric(self.keys.metric, names))

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        # A checkpoint from the epoch's end has training's metrics too, and resumes exactly.
        if not (trainer.sanity_checking or trainer.is_last_batch or trainer.should_stop):
            self._judge(trainer)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._judge(trainer)
        if self._scores.validated_at is not None or not self._validates:
            self._require_metric(trainer)

    def _require_metric(self, trainer: Any) -> None:
        """End the fit for a metric that it does not log, unless that loses most of its work."""
        if self._logged and self.keys.metric in self._logged:
            return
        own = set(metrics_of(trainer)) - {"step_loss"}, LAST in self._outputs.saved
        names, can_resume = trainer.strategy.broadcast(own)
        self._logged = names
        if self.keys.metric not in names and (can_resume or _is_early(trainer)):
            hint = "To go on from here, mend it and name this run's folder in `ckpt_path`."
            hints = [hint] if can_resume else []
            raise RecipeError(unknown_metric(self.keys.metric, names, *hints))

    def _judge(self, trainer: Any) -> None:
        scores = trainer.strategy.broadcast(self._scores.describe(trainer))
        if self._beats(scores) and not trainer.fast_dev_run:
            self.best = scores
            trainer.save_checkpoint(self.file, weights_only=False)

    def _why_none(self) -> str:
        metric = self.keys.metric
        if self._logged is None:
            return f"save.best: {metric} was not measured, as this run had no validation."
        if metric not in self._logged:
            return " ".join(unknown_metric(metric, self._logged).split())
        return f"save.best: {metric} never had a finite value."

    def restore(self, trainer: Any) -> None:
        """After the fit, give the module the best weights, if there are any."""
        self._inherit(trainer)  # a resume may have had no step left
        self._outputs.carry_over(trainer)
        if self.best is None:
            if not trainer.fast_dev_run:
                self.warnings.append(f"{self._why_none()} The last weights are saved.")
            return
        strategy, module = trainer.strategy, trainer.lightning_module
        strategy.barrier()
        # Other nodes may lack the file, and only rank 0 saves a model that is not sharded.
        if trainer.is_global_zero or strategy.restore_checkpoint_after_setup:
            load = strategy.load_checkpoint
            if not strategy.restore_checkpoint_after_setup:  # they may be from a sharded fit
                load = partial(read_whole, strategy, load)
            checkpoint = load(self.file, weights_only=True)
            for saved in runs_in(checkpoint).values():
                return_to_best(self._run.network, saved, list(self._run.records.values()))
            module.on_load_checkpoint(checkpoint)
            strategy.load_model_state_dict(checkpoint, strict=module.strict_loading)
