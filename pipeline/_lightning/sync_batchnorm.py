"""The Trainer's `sync_batchnorm=True`, without losing what a layer is."""

import sys
from typing import Any

from torch import nn

from trainprep._compat.lightning import batchnorm_sync
from trainprep._compat.torch import BatchNormBase
from trainprep._run.runner import Run
from trainprep.core._errors import counted, listing
from trainprep.core._modes import is_pinned
from trainprep.core._walk import Node, Tree


class SyncInPlace:
    """Converts layers in place. Lightning would swap in new ones, without pins or hooks."""

    def __init__(self) -> None:
        self._converted: list[tuple[nn.Module, type[nn.Module]]] = []

    def apply(self, model: nn.Module) -> nn.Module:
        for layer in (node.value for node in _gathering_alone(model)):
            if synchronised := _synchronised_class(type(layer)):
                self._converted.append((layer, type(layer)))
                layer.__class__ = synchronised
                vars(layer)["process_group"] = None
        return model

    def revert(self, model: nn.Module) -> nn.Module:
        while self._converted:
            layer, cls = self._converted.pop()
            layer.__class__ = cls
            del layer.process_group
        return model


def _gathering_alone(model: nn.Module) -> list[Node]:
    """The BatchNorms that keep statistics of one rank. Frozen and dropped ones gather none."""
    tree = Tree(model)
    return [
        node
        for node in tree.modules
        if isinstance(node.value, BatchNormBase) and not isinstance(node.value, nn.SyncBatchNorm)
        if node.registered and not is_pinned(node.value)
        if not any(each.dropped for each in (node, *tree.children(node)))
    ]


def _synchronised_class(cls: type[nn.Module]) -> Any:
    """The class that computes the same across ranks, if one is known."""
    if cls.forward is BatchNormBase.forward:
        adds = cls.train is not nn.Module.train or set(dir(cls)) - set(dir(nn.SyncBatchNorm))
        # Only where it is needed, as a class that is made here cannot be pickled.
        return type(cls.__name__, (cls, nn.SyncBatchNorm), {}) if adds else nn.SyncBatchNorm
    timm = sys.modules.get("timm.layers.norm_act")
    return timm.SyncBatchNormAct if timm and cls.forward is timm.BatchNormAct2d.forward else None


def warn_of_unconverted(trainer: Any, run: Run) -> None:
    if not isinstance(batchnorm_sync(trainer.strategy), SyncInPlace):
        return
    if left := [node.path for node in _gathering_alone(trainer.lightning_module)]:
        message = (
            f"sync_batchnorm left out {counted(len(left), 'layer')} whose own forward "
            f"SyncBatchNorm would lose: {listing(left)}. Each rank keeps its own statistics there. "
            "To share them, derive the class from nn.SyncBatchNorm."
        )
        run.warn(run.recipe.steps[0], "sync_batchnorm", message)
