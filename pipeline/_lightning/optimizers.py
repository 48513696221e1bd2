"""Optimizers that a LightningModule made before the stages changed its parameters."""

from typing import Any

import torch
from torch import nn

from trainprep._run.runner import Run
from trainprep.core._errors import TrainprepError, listing, problem
from trainprep.core._walk import Node, Tree

_HINT = "Take the parameters from the network inside configure_optimizers."


def early_optimizer(module: nn.Module) -> torch.optim.Optimizer | None:
    """The optimizer that the module holds as an attribute, for stages to keep in step."""
    held = [value for value in vars(module).values() if isinstance(value, torch.optim.Optimizer)]
    return held[0] if len(held) == 1 else None


def check_optimizers(trainer: Any, run: Run, before: list[Node]) -> None:
    """Refuse optimizers that hold removed parameters. `before` are those before the stages."""
    groups = (group for optimizer in trainer.optimizers for group in optimizer.param_groups)
    held = {id(parameter) for group in groups for parameter in group["params"]}
    gone = held - {id(node.value) for node in Tree(trainer.lightning_module).parameters}
    if stale := [node.path for node in before if id(node.value) in gone]:
        text = f"holds parameters that stages removed: {listing(stale)}."
        raise TrainprepError(problem("the optimizer", text, _HINT))
    if held and (idle := [n.path for n in added(run.network, before) if id(n.value) not in held]):
        message = f"no optimizer holds the new {listing(idle)}, which will not train. {_HINT}"
        run.warn(run.recipe.steps[0], "optimizer", message)


def added(network: nn.Module, before: list[Node]) -> list[Node]:
    """The trainable parameters that stages have added."""
    known = {id(node.value) for node in before}
    return [
        n for n in Tree(network).parameters if n.value.requires_grad and id(n.value) not in known
    ]


def check_references(module: nn.Module, run: Run, before: list[Node]) -> None:
    """Warn of layers that left the network, and that the module holds under another name."""
    gone = {id(n.value) for n in before} - {id(n.value) for n in Tree(run.network).parameters}
    if stale := [node.path for node in Tree(module).parameters if id(node.value) in gone]:
        message = (
            f"{type(module).__name__} still holds {listing(stale)}, which stages took out of the "
            "network. Reach its layers through the network, and keep no second name for them."
        )
        run.warn(run.recipe.steps[0], "stale_layer", message)


def held_by(optimizers: list[torch.optim.Optimizer]) -> set[int]:
    """The ids of their parameters."""
    return {id(p) for each in optimizers for group in each.param_groups for p in group["params"]}


def check_gradients(optimizer: torch.optim.Optimizer, run: Run, new: list[Node]) -> None:
    """Warn if a step reaches none of the `new` parameters. No probe sees what a step calls."""
    held = held_by([optimizer])
    own = [node for node in new if id(node.value) in held]
    if own and all(node.value.grad is None for node in own):
        message = (
            f"the first step gave no gradient to the new {listing([n.path for n in own])}. "
            "Stages changed the module at `root` (without one, the LightningModule): call that one."
        )
        run.warn(run.recipe.steps[0], "unused_layer", message)
