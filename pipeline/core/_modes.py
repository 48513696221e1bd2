"""Pinned modes: layers that stay in eval mode, whoever calls `train()`."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from trainprep._compat.torch import BatchNormBase, child_table
from trainprep.core._walk import Tree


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


class PinningAddModule:
    """Stands in for `add_module` of a pinned BatchNorm's parent. Pickles hold it, under this name.

    That is how `convert_sync_batchnorm` swaps in its new layers, which take over the pins.
    """

    def __init__(self, parent: nn.Module) -> None:
        # A cycle would keep the whole model in memory until the garbage collector runs.
        self._parent = weakref.ref(parent)

    @property
    def parent(self) -> nn.Module:
        if (parent := self._parent()) is None:
            raise ReferenceError("add_module on a shallow copy of a module that no longer exists")
        return parent

    def __getstate__(self) -> dict[str, nn.Module]:
        return {"parent": self.parent}

    def __setstate__(self, state: dict[str, nn.Module]) -> None:
        self._parent = weakref.ref(state["parent"])

    def __call__(self, name: str, module: nn.Module | None) -> None:
        old = child_table(self.parent).get(name)
        type(self.parent).add_module(self.parent, name, module)
        if isinstance(module, BatchNormBase) and old is not None and is_pinned(old):
            pin(module)


def guard_pins(tree: Tree) -> None:
    """Give a `PinningAddModule` to the parents of pinned BatchNorms, and to no other module."""
    norms = (n for n in tree.modules if isinstance(n.value, BatchNormBase) and is_pinned(n.value))
    parents = {owner for node in norms for owner, _ in node.links}
    for node in tree.modules:
        attributes = vars(node.value)
        if node in parents:
            attributes.setdefault("add_module", PinningAddModule(node.value))
        elif isinstance(attributes.get("add_module"), PinningAddModule):
            del attributes["add_module"]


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
