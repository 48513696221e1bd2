"""The recipe's `task`, which also gives verify its loss."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import CrossEntropyLoss, NLLLoss

from trainprep._recipe.calls import may_be_lightning, parameters_of
from trainprep._recipe.targets import instantiate, locate
from trainprep._run.runner import Run
from trainprep.core._batch import Batch
from trainprep.core._errors import RecipeError, problem
from trainprep.tasks import CausalLM, Task


class LossTask(Task):
    """A task from a plain `loss(prediction, target)`."""

    def __init__(self, criterion: Callable[[Tensor, Any], Tensor]) -> None:
        super().__init__()
        self.criterion = criterion

    def loss(self, output: Any, batch: Batch) -> Tensor:
        return self.criterion(self.prediction(output), self.target(batch))

    def batch_weight(self, output: Any, batch: Batch) -> Tensor | float:
        """As torch's losses divide: by the labels that are not ignored, each with its weight."""
        target, criterion = self.target(batch), self.criterion
        options = getattr(criterion, "keywords", None) or getattr(criterion, "__dict__", {})
        if target.is_floating_point():
            return len(target) if options.get("reduction") == "batchmean" else target.numel()
        counts: Tensor = target != options.get("ignore_index", -100)
        if isinstance(criterion, (CrossEntropyLoss, NLLLoss)) and criterion.weight is not None:
            return (criterion.weight[target.long() * counts] * counts).sum()
        return counts.sum()


def task_loss(task: Task, output: Any, batch: Batch) -> Tensor | None:
    """The loss for a probe. An example batch from `inputs` has no target, and so no loss."""
    if batch.target is None and batch.key != "data" and not isinstance(task, CausalLM):
        return None
    if tensors := batch.tensors():  # a probe runs before Lightning has moved the task
        task.to(tensors[0].device)
    return task.loss(output, batch)


def make_task(run: Run) -> Task | None:
    """The recipe's task, unless that is a LightningModule, which needs the network first.

    It also sets `run.context.loss`. Call it inside `run.recipe.imports()`.
    """
    keys = run.recipe.settings.task
    if keys is None or may_be_lightning({"_target_": keys.target}):
        return None
    config = {"_target_": keys.target, **keys.arguments}
    target = locate(keys.target, "task._target_")
    needs = [p for p in parameters_of(target).values() if p.default is p.empty]
    if not isinstance(target, type) and len([p for p in needs if p.name not in config]) >= 2:
        config["_partial_"] = True  # a loss function, not a factory
    made = instantiate(config, "task")
    if not callable(made):
        text = f"gave a {type(made).__name__}, not a trainprep.tasks.Task, loss or LightningModule."
        raise RecipeError(problem("task._target_", text))
    task = made if isinstance(made, Task) else LossTask(made)
    run.context.loss = partial(task_loss, task)
    return task
