"""The callbacks that the command adds beside the stages'. `packages.bound` gives them a base."""

from typing import Any

from trainprep._lightning.batches import use_host_batches
from trainprep._run.runner import Run
from trainprep._training.packages import Callback
from trainprep.core._random import derive_seed, reseed


class Repeatable(Callback):
    """Seeds each epoch, so that a resumed run goes on as an unbroken one would."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        reseed(derive_seed(self.seed, "epoch", trainer.current_epoch, trainer.global_rank))

    def on_train_batch_end(self, trainer: Any, *args: Any) -> None:
        # Lightning ends at max_steps without validating, which would report older weights' metrics.
        if 0 <= trainer.max_steps <= trainer.global_step:
            trainer.should_stop = True


class OwnBatches(Callback):
    """Gives the stages the batches that a user's LightningModule will get, through its hooks."""

    def __init__(self, run: Run) -> None:
        self.run = run

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if trainer.datamodule is not None:
            self.run.context.data = None
        use_host_batches(trainer, self.run)
