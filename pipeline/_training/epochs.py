"""A line for each epoch of a fit that has no progress bar, and further ones in a long epoch."""

import math
import time
from typing import Any

from torch import Tensor

from trainprep._recipe.secrets import Environment, redacted
from trainprep._report import progress
from trainprep._report.formats import number
from trainprep._report.terminal import line, say
from trainprep._training.packages import Callback
from trainprep.core._finite import fetched

_METRICS = 8


def epoch_name(trainer: Any, epoch: int) -> str:
    """Counted from 1, as in the summary and the manifest."""
    total = f"/{trainer.max_epochs:,}" if trainer.max_epochs > epoch else ""
    return f"epoch {epoch + 1:,}{total}"


class EpochLines(Callback):
    """It only reads what Lightning has reduced already, so one rank can print alone."""

    def __init__(self, environment: Environment) -> None:
        self._environment = environment
        self._ended: int | None = None

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._speaks = trainer.is_global_zero and trainer.progress_bar_callback is None
        # Lightning keeps this dict up to date. To ask for it again may be a collective.
        self._logged: dict[str, Any] = trainer.callback_metrics
        self._first_step = trainer.global_step
        self._start = self._shown = time.monotonic()

    def on_train_batch_start(self, trainer: Any, *args: Any) -> None:
        if time.monotonic() - self._shown >= progress.LINE_SECONDS:
            self._show(trainer, trainer.current_epoch, has_ended=False)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._ended = trainer.current_epoch  # the module and Lightning have yet to log for it

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        ended, self._ended = self._ended, None
        if ended is not None:
            self._show(trainer, ended, has_ended=True)

    on_train_end = on_train_epoch_start

    def _show(self, trainer: Any, epoch: int, has_ended: bool) -> None:
        self._shown = time.monotonic()
        if not self._speaks:
            return
        step, total = trainer.global_step, trainer.estimated_stepping_batches
        # With several optimizers, Lightning counts each one's steps but estimates batches.
        is_known = len(trainer.optimizers) == 1 and step <= total < math.inf
        parts = [f"step {step:,}" + (f" of {total:,}" if is_known else "")]
        values = self._values(has_ended)
        numbers = fetched([value.detach().reshape(()) for value in values.values()])
        parts += [f"{name} {number(value)}" for name, value in zip(values, numbers, strict=True)]
        if is_known and self._first_step < step < total:
            done = step - self._first_step
            parts.append(progress.time_left(self._shown - self._start, done, total - step))
        text = redacted("  ".join(parts), self._environment)
        say(line((epoch_name(trainer, epoch), "bold"), f"  {text}"))

    def _values(self, has_ended: bool) -> dict[str, Tensor]:
        """An epoch's means at its end. Within it, those are the last epoch's, so the steps' own."""
        logged = self._logged
        names = [
            name
            for name, value in logged.items()
            if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex()
            if f"{name}_step" not in logged
            if (name == "step_loss" or name.endswith("_step")) != has_ended
        ]
        names.sort(key=lambda name: (not name.startswith("train"), "loss" not in name))
        return {name: logged[name] for name in names[:_METRICS]}
