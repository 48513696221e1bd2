"""Pinned modes: layers that stay in eval mode, whoever calls `train()`."""

from collections.abc import Callable
from typing import Any

from torch import nn


class PinnedTrain:
    """Stands in for one module's `train`. Pickled models hold it, under this name.

    The module's own class is told to go to eval mode, while children that are not pinned
    themselves still follow the mode that was asked for.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.replaced: Callable[[bool], Any] | None = module.__dict__.get("train")

    def __call__(self, mode: bool = True) -> nn.Module:
        if not isinstance(mode, bool):
            raise ValueError("training mode is expected to be boolean")
        module = self.module
        if self.replaced is None:
            type(module).train(module, False)
        else:
            self.replaced(False)
        if mode:
            for child in module.children():
                child.train(True)
        module.training = False
        return module


def is_pinned(module: nn.Module) -> bool:
    return isinstance(module.__dict__.get("train"), PinnedTrain)


def pin(module: nn.Module) -> None:
    """Put this one module in eval mode for good. Its children keep their modes."""
    if not is_pinned(module):
        module.__dict__["train"] = PinnedTrain(module)
    set_mode(module, False)


def unpin(module: nn.Module) -> None:
    """Let this one module follow `train()` again. Its present mode stays."""
    if is_pinned(module) and (replaced := module.__dict__.pop("train").replaced) is not None:
        module.__dict__["train"] = replaced


def set_mode(module: nn.Module, training: bool) -> None:
    """Set one module's mode as its own `train` would, and leave its children's modes alone."""
    if module.training == training:
        return
    if type(module).train is not nn.Module.train:  # it may merge weights, or clear a cache
        below = [(each, each.training) for each in module.modules()]
        module.train(training)
        for each, mode in below:
            each.training = mode
    module.training = training
