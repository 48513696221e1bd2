"""Optimizers that a LightningModule made before the stages changed its parameters."""

from typing import Any

import torch
from torch import nn

from trainprep._runner import Run
from trainprep.core._errors import TrainprepError, listing, problem
from trainprep.core._walk import Node, Tree

_HINT = "Take the parameters from the network inside configure_optimizers."


def early_optimizer(module: nn.Module) -> torch.optim.Optimizer | None:
    """The optimizer that the module holds as an attribute, for stages to keep in step."""
    held = [value for value in vars(module).values() if isinstance(value, torch.optim.Optimizer)]
    return held[0] if len(held) == 1 else None


def check_optimizers(trainer: Any, run: Run, before: list[Node]) -> None:
    """`before` has the network's parameters as they were before the stages."""
    groups = (group for optimizer in trainer.optimizers for group in optimizer.param_groups)
    held = {id(parameter) for group in groups for parameter in group["params"]}
    gone = held - {id(node.value) for node in Tree(trainer.lightning_module).parameters}
    if stale := [node.path for node in before if id(node.value) in gone]:
        text = f"holds parameters that stages removed: {listing(stale)}."
        raise TrainprepError(problem("the optimizer", text, _HINT))
    assert run.model is not None
    known = held | {id(node.value) for node in before}
    added = (node for node in Tree(run.model).parameters if id(node.value) not in known)
    if held and (idle := [node.path for node in added if node.value.requires_grad]):
        message = f"no optimizer holds the new {listing(idle)}, which will not train. {_HINT}"
        run.warn(run.recipe.steps[0], "optimizer", message)
