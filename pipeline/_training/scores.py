"""Which of the logged metrics describe the weights that the module has now."""

from typing import Any

import torch

from trainprep._training.packages import Callback

#: A checkpoint's key.
SCORES = "trainprep_scores"


def metrics_of(trainer: Any) -> dict[str, float]:
    logged = trainer.callback_metrics.items()
    return {k: float(v) for k, v in logged if isinstance(v, torch.Tensor) and v.numel() == 1}


class Scores(Callback):
    """Lightning keeps a metric until it is logged again, however far training has moved on."""

    def __init__(self, lineage: str) -> None:
        #: Shared by the checkpoints of a fit and of all that resume it.
        self.lineage = lineage
        #: The names that validation logs, and the step of its last run.
        self.validated: set[str] = set()
        self.validated_at: int | None = None
        #: What `describe` gave for the checkpoint that is resumed.
        self.restored: dict[str, Any] | None = None
        self._before: dict[str, Any] = {}
        self._epoch_ended_at: int | None = None

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._before = dict(trainer.callback_metrics)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.sanity_checking:
            logged = trainer.callback_metrics.items()
            self.validated = {name for name, value in logged if value is not self._before.get(name)}
            self.validated_at = trainer.global_step

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._epoch_ended_at = trainer.global_step

    def describe(self, trainer: Any) -> dict[str, Any]:
        """The weights' step and epoch, counted from 1, and the metrics that were measured there."""
        step = trainer.global_step
        if self.restored and self.restored["step"] == step:
            return self.restored
        metrics = {
            name: value
            for name, value in metrics_of(trainer).items()
            if step == (self.validated_at if name in self.validated else self._epoch_ended_at)
        }
        epoch = trainer.current_epoch + 1
        return {"lineage": self.lineage, "step": step, "epoch": epoch, "metrics": metrics}

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint[SCORES] = self.describe(trainer)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if SCORES in checkpoint:
            self.restored, self.lineage = checkpoint[SCORES], checkpoint[SCORES]["lineage"]
