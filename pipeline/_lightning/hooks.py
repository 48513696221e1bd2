"""The Trainer's hooks, passed on to a session."""

from collections.abc import Callable
from typing import Any

import pytorch_lightning as pl

from trainprep._compat.lightning import edit_checkpoints, stop_intercepting
from trainprep._lightning import checkpoints, files, optimizer_state, secrets, shard_folders, spawn
from trainprep._lightning.session import Session
from trainprep._lightning.timed import Moments
from trainprep._lightning.watch import STATES, FitWatch, start_watches
from trainprep._lightning.window import Window
from trainprep._run.runner import Run
from trainprep._storage.claim import Claim
from trainprep.core._errors import TrainprepError


class StageCallback(pl.Callback):
    """Stands for some stages of a session. The first one in a Trainer opens the window for all."""

    def __init__(self, session: Session, stages: list[str]) -> None:
        self.session, self.stages = session, stages
        self._window: Window | None = None
        self._watches: list[FitWatch] = []
        self._restored: dict[str, Any] = {}

    @property
    def state_key(self) -> str:
        return f"trainprep[{self.session.root}:{','.join(self.stages)}:{self.session.digest}]"

    def __repr__(self) -> str:
        return f"{type(self).__name__}(stages={self.stages}, root={self.session.root!r})"

    @property
    def _moments(self) -> list[Moments]:
        return [] if self._window is None else self._window.moments

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        ours = [each for each in trainer.callbacks if isinstance(each, StageCallback)]
        if self is not ours[0]:
            return
        stages: dict[Session, set[str]] = {}
        for each in ours:
            stages.setdefault(each.session, set()).update(each.stages)
        for session, label in zip(stages, files.labels_for([s.root for s in stages]), strict=True):
            session.label = label
        shard_folders.manage(trainer.strategy)
        self._window = Window(trainer, stages)
        guarded = secrets.Secrets(list(stages))
        edit_checkpoints(trainer.strategy, guarded.edit)
        for logger in trainer.loggers:
            stop_intercepting(logger, "log_hyperparams")
            guarded.guard(logger)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if self._window is not None:
            self._window.start_fit()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._window is not None:
            self._watches = start_watches(trainer, self._window.sessions, self._restored)
        for moments in self._moments:
            moments.start_training()

    def on_train_batch_start(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        for moments in self._moments:
            moments.advance()

    def on_train_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        for watch in self._watches:
            watch.end_batch()
        if self._window is not None and self._window.shard_steps is not None:
            self._window.shard_steps.end_batch()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._window is not None and self._window.shard_steps is not None:
            self._window.shard_steps.end_evaluation()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        for watch in self._watches:
            watch.end_fit()
        for moments in self._moments:
            moments.end()

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        self.session.before_step(trainer, optimizer)
        for moments in self._moments:
            moments.before_step(optimizer)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoints.write([self.session], checkpoint)
        optimizer_state.write_names(trainer, checkpoint)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        secrets.restore(checkpoint, self.session.recipe.environment)
        self._restored = checkpoint.get(STATES, {})

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._close_watches()  # their patches lie over the window's
        if self._window is not None and isinstance(exception, TrainprepError):
            self._window.abort()
            self._window = None
        self._close_window()
        self.session.write_files(trainer)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._close_window()
        self.session.write_files(trainer)
        spawn.hand_over(trainer, self.session)

    def _close_watches(self) -> None:
        while self._watches:
            self._watches.pop().close()

    def _close_window(self) -> None:
        self._close_watches()
        self.session.training_run, self._restored = None, {}
        window, self._window = self._window, None
        if window is not None:
            window.close()


def stage_callbacks(
    run: Run, root: str, claim: Claim | None = None, before_sharding: Callable[[], object] = tuple
) -> list[StageCallback]:
    """One callback for each stage of `run`. Stages that have passed are not run again.

    A model that the run has yet to construct is attached to the LightningModule at `root`.
    """
    session = Session(run.recipe, root, given=run)
    session.claim, session.before_sharding = claim, before_sharding
    return [StageCallback(session, [step.name]) for step in run.recipe.steps]
