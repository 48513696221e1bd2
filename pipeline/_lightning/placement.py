"""Where a LightningModule's forward can run, while Lightning has yet to move all of it.

The stages come before the move to the device, and a forward may count on it: it may name that
device, or meet a tensor that a hook puts there. The placements are ever closer to training's.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from trainprep._compat.lightning import reporting_device
from trainprep._compat.torch import has_values
from trainprep._run.placements import Placement
from trainprep._run.runner import Run
from trainprep.core._trace.probe import placement
from trainprep.core._walk import Tree


def placements(trainer: Any, run: Run) -> list[Placement]:
    module, device = trainer.lightning_module, trainer.strategy.root_device
    stays = device.type == "cpu" or run.context.sharded  # too large for one device
    ways = [] if stays else [_on_device, _wholly_on_device]
    return [partial(_in_place, module), *(partial(way, module, run, device) for way in ways)]


@contextmanager
def _in_place(module: Any) -> Iterator[None]:
    """From `setup` on, Lightning's `self.device` names a device that the weights are not yet on."""
    modules = [node.value for node in Tree(module, tensors=False).modules]
    with reporting_device(modules, placement(module)[0] or module.device):
        yield


@contextmanager
def _on_device(module: Any, run: Run, device: torch.device) -> Iterator[None]:
    run.context.settle()
    modules = [node.value for node in Tree(module, tensors=False).modules]
    with reporting_device(modules, device), ExitStack() as undo:
        # A network that the command builds joins its module only after the stages.
        for part in (module, run.network):
            if (home := placement(part)[0]) not in (None, device):
                undo.callback(part.to, home)
                part.to(device)
        yield


@contextmanager
def _wholly_on_device(module: Any, run: Run, device: torch.device) -> Iterator[None]:
    """Also the tensors that `to` leaves behind, which a later hook may be about to move."""
    with _on_device(module, run, device), ExitStack() as undo:
        for node in Tree(module).tensors:
            tensor = node.value
            if has_values(tensor) and tensor.is_leaf and tensor.device != device:
                undo.callback(_move, tensor, tensor.device)
                _move(tensor, device)
        yield


def _move(tensor: torch.Tensor, device: torch.device) -> None:
    tensor.data = tensor.data.to(device)
