"""The LightningModules that hold a plain network, at `net`. `packages.bound` gives them a base."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from trainprep._recipe.calls import TWO_TASKS
from trainprep._recipe.training import BatchLayout
from trainprep._run.batches import split_batch
from trainprep._training.feeding import Loaders
from trainprep._training.packages import LightningModule
from trainprep.core._batch import Batch
from trainprep.core._errors import RecipeError, TrainprepError, problem
from trainprep.core._finite import widest_float
from trainprep.tasks import Task


def _first(net: nn.Module, batch: Batch) -> Any:
    try:
        return batch.run(net)
    except RecipeError:
        raise
    except TrainprepError as error:  # a cut refuses its arguments
        hint = "After a cut with `feed`, the batches must hold the fed values; see `batch.inputs`."
        raise RecipeError(problem("data", "does not fit the model.", str(error), hint)) from error


class Host(LightningModule):
    """Holds the network while the stages run, and trains nothing."""

    def __init__(self, task: Task | None) -> None:
        super().__init__()
        self.net: nn.Module | None = None
        self.task = task
        # DDP refuses a module that has nothing to train, as a wholly frozen network is.
        self.anchor = nn.Parameter(torch.zeros(()))

    def training_step(self, *args: Any, **kwargs: Any) -> None:
        """Never called, but `Trainer.fit` requires one."""

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        """Take a checkpoint of `mode=fit`, which has no anchor."""
        return super().load_state_dict({"anchor": self.anchor, **state_dict}, *args, **kwargs)


class TaskModule(LightningModule):
    """Trains the network for a task."""

    def __init__(self, task: Task, layout: BatchLayout) -> None:
        super().__init__()
        self.net: nn.Module | None = None
        self.task, self.layout = task, layout
        self._has_run = False
        self.metric_names: list[str] = []
        #: The (loader, batch) indices of an evaluation's batches that another rank has counted.
        self.repeated_batches: set[tuple[int, int]] = set()
        #: The last finite loss.
        self._step_loss: Tensor | float = torch.nan

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        assert self.net is not None
        return self.net(*args, **kwargs)

    def on_fit_start(self) -> None:
        if hasattr(self.net, "training_step"):  # from a function, so it did not show earlier
            raise RecipeError(problem("task", *TWO_TASKS))

    on_test_start = on_fit_start

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        return self._step(batch, "train")

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        return self._step(batch, "val", (dataloader_idx, batch_idx) in self.repeated_batches)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        return self._step(batch, "test", (dataloader_idx, batch_idx) in self.repeated_batches)

    def _step(self, raw: Any, split: str, is_repeated: bool = False) -> Tensor:
        assert self.net is not None
        batch = split_batch(raw, self.layout)
        if isinstance(source := getattr(self.trainer, "datamodule", None), Loaders):
            batch = replace(batch, on_host=split_batch(source.on_host, self.layout))
        # A first batch that fails is the recipe's mistake. A later one keeps its traceback.
        output = self.net(*batch.args, **batch.kwargs) if self._has_run else _first(self.net, batch)
        self._has_run = True
        loss = self.task.loss(output, batch)
        with torch.no_grad():
            values = {"loss": loss.detach(), **self.task.metrics(output, batch)}
            weight = 0 if is_repeated else self.task.batch_weight(output, batch)
        self.metric_names = list(values)
        # Lightning sums in this dtype, and would round the ranks' mean of whole numbers down.
        dtype = widest_float(self.device)
        size: Any = torch.zeros((), dtype=dtype, device=self.device) + weight
        if split == "train":
            # A batch that a scaler or a guard drops must not spoil the epoch's means.
            is_finite = loss.detach().isfinite().all()
            size = is_finite * size
            self._step_loss = torch.where(is_finite, loss.detach(), self._step_loss)
        # A mean over no labels may be NaN. A torchmetrics Metric does its own sums.
        values = {
            name: value if isinstance(value, nn.Module) else torch.where(size > 0, value, 0.0)
            for name, value in values.items()
        }
        self.log_dict(
            {f"{split}_{name}": value for name, value in values.items()},
            on_step=False,
            on_epoch=True,
            prog_bar=True,
            sync_dist=True,
            batch_size=size,
        )
        if split == "train":
            # For the bar, Lightning waits for the device at every step, even if there is no bar.
            shown = self.trainer.progress_bar_callback is not None
            self.log(
                "step_loss", self._step_loss, prog_bar=shown, logger=bool(self.trainer.loggers)
            )
        return loss
