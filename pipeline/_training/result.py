"""What a fit ends with: the weights that it keeps, and the metrics that describe them."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from trainprep._run.runner import Run
from trainprep._storage.contents import LAST, MANIFEST, read_record
from trainprep._training.best import KeepBest
from trainprep._training.outputs import Outputs
from trainprep._training.packages import bound
from trainprep._training.resuming import resume_without_code
from trainprep._training.savers import Savers
from trainprep._training.scores import Scores, metrics_of
from trainprep.core._errors import RecipeError, listing


class Result:
    """Adds its callbacks to the Trainer. Call `record` after the fit."""

    def __init__(self, run: Run, trainer: Any, outputs: Outputs, package: str) -> None:
        self._run, self._trainer, self._outputs = run, trainer, outputs
        self._scores: Scores = bound(Scores, package)(outputs.claim.id)
        self._savers: Savers = bound(Savers, package)(run, outputs)
        self._keeper: KeepBest | None = None
        last: list[Any] = [self._savers] if trainer.checkpoint_callbacks else []
        if (keys := run.recipe.settings.save.best) is not None:
            self._keeper = bound(KeepBest, package)(run, keys, self._scores, outputs)
            last.append(self._keeper)
            resume_without_code(trainer)
        trainer.callbacks = [self._scores, *trainer.callbacks, *last]

    def record(self, details: dict[str, Any]) -> None:
        """Give the module the weights to save, and the manifest their metrics."""
        run, trainer, outputs, keeper = self._run, self._trainer, self._outputs, self._keeper
        resumed = None if outputs.has_stepped else outputs.resumed  # it had no step left
        metrics = metrics_of(trainer)
        if resumed:
            beside = _metrics_beside(resumed, trainer.global_step)
            metrics = outputs.restored_metrics | beside | metrics
        if LAST in outputs.saved or (resumed and outputs.claim.name_of(resumed) == LAST):
            details["checkpoint"] = LAST
        weights = {"kind": "last", "epoch": trainer.current_epoch, "step": trainer.global_step}
        warnings = [*details.get("warnings", []), *self._savers.warnings, *self._staleness()]
        if keeper is not None:
            keeper.restore(trainer)
            warnings += keeper.warnings
        outputs.carry_over(trainer)
        if keeper is not None and (best := keeper.best) is not None:
            weights = {"kind": "best", "epoch": best["epoch"], "step": best["step"]}
            weights |= {**keeper.keys.model_dump(), "checkpoint": keeper.name}
            details["last_metrics"], metrics = metrics, best["metrics"]
        run.add_metrics(metrics)
        run.annotate("weights", weights)
        run.annotate("training", details | {"warnings": warnings})

    def _staleness(self) -> list[str]:
        at, last = self._scores.validated_at, self._trainer.global_step
        if at in (None, last) or not self._scores.validated:
            return []
        text = f"the last validation was at step {at:,} of {last:,}, so the last weights have no "
        return [f"{text}{listing(sorted(self._scores.validated))} of their own."]


def _metrics_beside(checkpoint: Path, steps: int) -> dict[str, float]:
    """The metrics of the run that ended with this checkpoint. Release 0.1.0 saved none in it."""
    with suppress(RecipeError, OSError):
        manifest = read_record(checkpoint.absolute().parent.parent / MANIFEST)
        training = manifest.get("training", {})
        if training.get("steps") == steps and checkpoint.match(training.get("checkpoint", "?")):
            return dict(training.get("last_metrics", manifest["metrics"]))
    return {}
